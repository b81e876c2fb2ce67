"""Installation: the dependencies resolve to wheels, and the wheel works in a clean environment."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from medseg_networks import segment
from medseg_networks.bundle.registry import SHIPPED
from tests.helpers import read_voxels

CHECKOUT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")
PYTHON_VERSION = (CHECKOUT / ".python-version").read_text().strip()


def run_checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("platform", "python_version", "resolution"),
    [
        ("x86_64-manylinux_2_28", PYTHON_VERSION, "highest"),
        ("aarch64-manylinux_2_28", PYTHON_VERSION, "highest"),
        ("aarch64-apple-darwin", PYTHON_VERSION, "highest"),
        ("x86_64-pc-windows-msvc", PYTHON_VERSION, "highest"),
        ("x86_64-manylinux_2_28", "3.12", "lowest-direct"),
    ],
)
def test_the_dependencies_resolve_to_wheels_alone(platform, python_version, resolution, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    target = ("--python-platform", platform, "--python-version", python_version, "--resolution", resolution)
    result = run_checked(*UV, "pip", "compile", CHECKOUT / "pyproject.toml", "--only-binary", ":all:", *target)
    assert re.search("^torch==", result.stdout, re.MULTILINE)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Has the package, built from the last commit as `pip install git+URL` builds it, and no test dependency."""
    directory = tmp_path_factory.mktemp("clean")
    run_checked(*UV, "venv", "--python", sys.executable, directory)
    run_checked(*UV, "pip", "install", "--python", directory, f"git+{CHECKOUT.as_uri()}")
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def medseg(environment, offline, tmp_path):
    variables = offline | {"PYTHONDONTWRITEBYTECODE": ""}
    return lambda *arguments: run_checked(environment / "bin/medseg", *arguments, cwd=tmp_path, env=variables)


def test_the_installed_bundles_segment_offline(medseg, environment, phantoms, tmp_path):
    directories = [Path(directory) for directory in re.findall("directory: (.*)", medseg("list").stdout)]
    assert [directory.name for directory in directories if directory.is_relative_to(environment)] == list(SHIPPED)
    assert all((directory / "models/model.pt").is_file() for directory in directories)
    assert (directories[0].parents[1] / "apps/label/main.py").is_file()
    scan = phantoms / "phantom0.nii.gz"
    medseg("predict", "rlunet_acdc", scan, "--output", "out", "--check-domain", "False")
    expected = segment("rlunet_acdc", scan, check_domain=False).mask
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/phantom0_seg.nii.gz"), expected)


def test_the_demo_learns_and_draws_offline(medseg, tmp_path):
    result = medseg("demo")
    assert "leaked" not in result.stderr
    assert float(re.search(r"mean (\d\.\d+)", result.stdout)[1]) > 0.9
    red, green, _ = Image.open(tmp_path / "demo_output/overlay.png").split()
    assert red.tobytes() != green.tobytes()
