"""Released bundles, taken from the repository's history, give the masks that release 0.5.0 computed with them."""

import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest

from medseg_networks import segment
from tests.downloads import write_tumour

ROOT = Path(__file__).parents[1]
GOLDEN_MASKS = ROOT / "tests/stored/golden_masks.npz"
RELEASE_COMMITS = {"0.1.0": "46c74bd", "0.2.0": "efa3ca5", "0.3.0": "5b92d70", "0.4.0": "e60aeaf", "0.5.0": "b8ed38b"}
SCAN_PATTERNS = {
    "rlunet_acdc": "acdc/patient019/*frame01.nii.gz",
    "rlunet_synapse": "liver_ct/images/*_001.nii.gz",
    "convwin_synapse": "liver_ct/images/*_001.nii.gz",
    "rlunet_busi": "busi_sample/benign/benign (2).png",
    "convwin_hubmap": "hubmap/tiles_16x/images/*",
}
RELEASED_BUNDLES = [
    *((release, "rlunet_acdc") for release in RELEASE_COMMITS),
    *((release, name) for release in ("0.2.0", "0.5.0") for name in ("rlunet_synapse", "rlunet_brats", "rlunet_busi")),
    ("0.3.0", "convwin_hubmap"),
    ("0.5.0", "convwin_hubmap"),
    ("0.5.0", "convwin_synapse"),
]


def extract_bundle(release, name, directory):
    command = ["git", "archive", f"{RELEASE_COMMITS[release]}:bundles", name]
    result = subprocess.run(command, cwd=ROOT, capture_output=True)
    if result.returncode:
        pytest.skip(f"the history of this checkout lacks release {release}")
    with tarfile.open(fileobj=BytesIO(result.stdout)) as archive:
        archive.extractall(directory, filter="data")
    return directory / name


def compute_mask(release, name, real_data, directory):
    if name in SCAN_PATTERNS:
        scan = min(real_data.glob(SCAN_PATTERNS[name]))
    else:
        scan = write_tumour(directory, "BraTS2021_00001", 2021, seed=1)
    options = {"mpp": 8.0} if name == "convwin_hubmap" else {}
    return segment(extract_bundle(release, name, directory), scan, precision="fp32", **options).mask


@pytest.mark.parametrize(("release", "name"), RELEASED_BUNDLES)
def test_a_released_bundle_gives_its_golden_mask(release, name, real_data, tmp_path):
    expected = np.load(GOLDEN_MASKS)[f"{release} {name}"]
    actual = compute_mask(release, name, real_data, tmp_path)
    assert actual.shape == expected.shape
    # CPUs round differently, which moves a few boundary voxels.
    assert np.count_nonzero(actual != expected) < 0.002 * np.count_nonzero(expected)
