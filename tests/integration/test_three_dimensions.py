"""Bundles that work on slabs, from `medseg new` and from an overlay with a MONAI 3D network."""

import json

import numpy as np
import pytest

from medseg_networks import segment
from medseg_networks.bundle.workflow import run_workflow
from tests.helpers import parse_configs, read_voxels, run_cli, save_nifti

SEGRESNET = {"_target_": "SegResNet", "in_channels": 1, "out_channels": 2, "blocks_down": [1, 1], "blocks_up": [1]}


def write_spheres(directory, slice_spacing):
    random = np.random.default_rng(0)
    for index in range(4):
        centre = random.uniform(8, 12, (3, 1, 1, 1))
        label = (np.linalg.norm(np.indices((20, 20, 20)) - centre, axis=0) < 5).astype(np.uint8)
        scan = (100 + 200 * label + random.normal(0, 10, label.shape)).astype(np.int16)
        for voxels, subdirectory in ((scan, "images"), (label, "labels")):
            save_nifti(directory / subdirectory / f"p{index}.nii", voxels, np.diag([1.5, 1.5, slice_spacing, 1]))
    return directory


@pytest.mark.parametrize(
    ("slice_spacing", "size", "reason", "dimension_count"),
    [
        (8, "medium", "2D: slices are 8 mm apart", 2),
        (1.5, "small", "2D with neighbours", 2),
        (1.5, "medium", "3D: ", 3),
    ],
)
def test_new_chooses_2d_or_3d_and_says_why(tmp_path, slice_spacing, size, reason, dimension_count):
    result = run_cli("new", tmp_path / "b", "--data", write_spheres(tmp_path / "data", slice_spacing), "--size", size)
    assert reason in result.stdout
    config = parse_configs(tmp_path / "b", "inference")
    assert len(config["roi_size"]) == dimension_count
    assert config["network_def"].get("slice_mixing", False) == (dimension_count == 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "network", [{"network_def#slice_mixing": True}, {"network_def": SEGRESNET}], ids=["mixing", "3d"]
)
def test_an_overlay_trains_and_predicts_on_slabs(tmp_path, network):
    data = write_spheres(tmp_path / "data", 1.5)
    bundle = tmp_path / "bundle"
    assert run_cli("new", bundle, "--data", data).returncode == 0
    overlay = tmp_path / "overlay.json"
    overlay.write_text(json.dumps({"roi_size": [8, 16, 16], "slice_spacing": 2.0, "context": [], **network}))
    run_workflow(bundle, "train", overlay, epochs=1, steps_per_epoch=60, batch_size=4)
    mask = segment(bundle, data / "images/p0.nii", overlay=overlay).mask > 0
    expected = read_voxels(data / "labels/p0.nii") > 0
    assert 2 * (mask & expected).sum() / (mask.sum() + expected.sum()) > 0.8
