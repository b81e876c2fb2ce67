"""The shipped cardiac weights on real scans. The test patients only verify the stated score."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from medseg_networks import predict
from medseg_networks.bundle.evaluate import evaluate_directories
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.workflow import run_workflow
from tests.helpers import compute_mean_dice, parse_configs, read_voxels

BUNDLE = get_shipped_directory("rlunet_acdc")
STATED_SCORES = json.loads((BUNDLE / "configs/metadata.json").read_text())["eval_metrics"]


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def split(acdc):
    return parse_configs(BUNDLE, "train", dataset_dir=str(acdc)).get_parsed_content("split")


@pytest.fixture(scope="module")
def cases(split):
    found = [{"image": case["image"], "label": case["label"]} for case in split.cases("validation")]
    assert len(found) == 20
    return found


def score_predictions(cases, directory, **options):
    run_workflow(BUNDLE, "inference", dataset_dir=[case["image"] for case in cases], output_dir=directory, **options)
    masks = [directory / Path(case["image"]).name.replace(".nii", "_seg.nii") for case in cases]
    return np.mean(
        [compute_mean_dice(read_voxels(m), read_voxels(case["label"])) for m, case in zip(masks, cases, strict=True)]
    )


def test_predict_gives_the_stated_score_on_the_test_patients(acdc, split, tmp_path):
    scans = [case["image"] for case in split.cases("test")]
    predict("rlunet_acdc", scans, tmp_path / "masks")
    summary = evaluate_directories(tmp_path / "masks", acdc, tmp_path / "scores")["summary"]
    dice = np.mean([row["dice"]["mean"] for row in summary["structures"].values()])
    assert summary["cases"] == 40
    assert dice >= 0.912
    assert dice == pytest.approx(STATED_SCORES["test_mean_dice"], abs=0.002)


def test_the_fast_path_scores_as_float32_does(cases, tmp_path):
    fast = score_predictions(cases, tmp_path / "fast")
    exact = score_predictions(cases, tmp_path / "exact", precision="fp32")
    assert fast == pytest.approx(exact, abs=0.001)
    assert fast == pytest.approx(STATED_SCORES["validation_mean_dice"], abs=0.002)


def test_scans_as_the_official_download_stores_them(cases, tmp_path):
    """Raw intensities with a bright tail, a unit sform with the spacing in pixdim, and another in-plane orientation."""
    random = np.random.default_rng(0)
    changed = []
    for case in cases:
        scan = read_voxels(case["image"])
        label = read_voxels(case["label"])
        raw = scan * 3.0 * np.where(scan == 255, random.uniform(1, 3, scan.shape), 1)
        changed.append({key: tmp_path / Path(path).name for key, path in case.items()})
        for key, voxels in (("image", raw.astype(np.int16)), ("label", label)):
            image = nib.Nifti1Image(voxels.transpose(1, 0, 2), np.diag([-1.0, -1, 1, 1]))
            image.header.set_zooms(nib.load(case["image"]).header.get_zooms())
            image.to_filename(changed[-1][key])
    assert score_predictions(changed, tmp_path / "out") >= 0.9
