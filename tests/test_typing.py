"""What a user's type checker sees of the package."""

import re
from pathlib import Path

import medseg_networks
from tests.helpers import run_python

PROGRAM = """\
import medseg_networks
from medseg_networks import Nonesuch
medseg_networks.segment("rlunet_acdc", "scan.nii").volumes
"""


def test_mypy_sees_the_type_of_each_public_name_and_rejects_an_unknown_one(tmp_path):
    reveals = "".join(f"reveal_type(medseg_networks.{name})\n" for name in medseg_networks.__all__)
    (tmp_path / "program.py").write_text(PROGRAM + reveals)
    # Without site-packages, torch and NumPy are not analysed, which takes most of mypy's time.
    options = ["--no-site-packages", "--follow-imports=silent", "--config-file=", "--cache-dir", tmp_path / "cache"]
    output = run_python("-m", "mypy", *options, tmp_path / "program.py", cwd=Path(__file__).parents[1]).stdout
    assert re.findall("error: (.*?)  ", output) == [
        'Module "medseg_networks" has no attribute "Nonesuch"',
        '"Segmentation" has no attribute "volumes"',
    ]
    revealed_types = re.findall('Revealed type is "(.*)"', output)
    assert len(revealed_types) == len(medseg_networks.__all__)
    assert "Any" not in revealed_types
