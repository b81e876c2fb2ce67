"""Every shipped bundle, from a generated download to its scores, as users start it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from monai.bundle import run

from medseg_networks.bundle.evaluate import evaluate_directories
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.io.formats import read_label
from tests.downloads import OF_BUNDLE, make_tumour, write_tumour
from tests.helpers import get_config_paths, read_voxels

pytestmark = pytest.mark.slow


def build_quick_overlay(spec):
    """Small windows and few steps, which suffice for the generated scans."""
    overlay = {"roi_size": [64, 64], "epochs": 1, "steps_per_epoch": 150, "batch_size": 8, "zoom_out": [1, 1]}
    overlay |= {"spacing": 2.5} if spec.name == "rlunet_acdc" else {"rotation_degrees": 5}
    if len(spec.roi_size) == 3:
        overlay |= {"roi_size": [2, 64, 64], "batch_size": 4, "slice_spacing": None}
    if spec.modality == "CT":  # The eight organs differ only in brightness, which simulated washout removes.
        overlay |= {"steps_per_epoch": 300, "washout_share": 0}
    return overlay


@pytest.mark.parametrize("name", SHIPPED)
def test_train_evaluate_and_infer(name, download, tmp_path, request):
    spec = SHIPPED[name]
    if spec.network_options["stem"] == "mobilenet":
        request.getfixturevalue("mobilenet_file")
    bundle = tmp_path / name
    data = download(OF_BUNDLE[name])
    shutil.copytree(get_shipped_directory(name) / "configs", bundle / "configs")
    (tmp_path / "quick.yaml").write_text(json.dumps(build_quick_overlay(spec)))
    for run_id, names in {"training": "train", "evaluation": "train evaluate", "inference": "inference"}.items():
        files = [*get_config_paths(bundle, names), str(tmp_path / "quick.yaml")]
        # What `python -m monai.bundle run` calls.
        run(
            run_id, config_file=files, bundle_root=str(bundle), dataset_dir=str(data), output_dir=str(tmp_path / run_id)
        )

    metrics = json.loads((tmp_path / "evaluation/metrics.json").read_text())
    record = json.loads((tmp_path / "training/run.json").read_text())
    assert list(metrics["summary"]["structures"]) == list(spec.regions or spec.labels[1:])
    assert all(row["dice"]["mean"] > 0.7 for row in metrics["summary"]["structures"].values())
    assert list(metrics["groups"]) == list(spec.groups or ())
    seen = {case["patient"] for case in record["training"] + record["validation"]}
    assert record["validation"]
    assert not seen & {case["patient"] for case in metrics["cases"]}

    # Inference and `medseg evaluate`, which has to recognise the data set, give the same scores.
    separate_metrics = evaluate_directories(tmp_path / "inference", data, tmp_path / "scores")
    assert not separate_metrics["labels_without_prediction"]
    assert all(case in separate_metrics["cases"] for case in metrics["cases"])


def test_transunets_files_train_and_score_in_voxels(download, tmp_path):
    bundle = shutil.copytree(get_shipped_directory("rlunet_synapse"), tmp_path / "bundle")
    data = download("transunet")
    run_workflow(bundle, "train", dataset_dir=data, epochs=1, steps_per_epoch=2, batch_size=2)
    run_workflow(bundle, "train", bundle / "configs/evaluate.json", dataset_dir=data, protocol="transunet")
    metrics = json.loads((bundle / "eval/metrics.json").read_text())
    assert (metrics["protocol"], metrics["distance_unit"]) == ("transunet", "voxels")
    assert [case["case"] for case in metrics["cases"]] == ["case0001"]
    label = read_label(data / "test_vol_h5/case0001.npy.h5")
    assert read_voxels(bundle / "eval/masks/case0001_seg.nii.gz").shape == label.voxels.shape


def test_brats_masks_can_be_written_with_the_older_numbers(tmp_path):
    case = write_tumour(tmp_path, "BraTS2021_00001", 2021, seed=1)
    masks = []
    for values in (None, [10, 11, 12, 14]):
        run_workflow(
            get_shipped_directory("rlunet_brats"),
            "inference",
            dataset_dir=case,
            output_dir=tmp_path,
            mask_values=values,
            check_domain=False,
            overwrite=True,
        )
        masks.append(read_voxels(tmp_path / "BraTS2021_00001_seg.nii.gz"))
    assert masks[0].shape == make_tumour(1)[1].shape
    np.testing.assert_array_equal(np.array([10, 11, 12, 14])[masks[0]], masks[1])


def test_a_bundle_of_release_0_1_still_trains_segments_and_is_scored(phantoms, tmp_path):
    bundle = shutil.copytree(Path(__file__).parents[1] / "stored/bundle_0.1.0", tmp_path / "bundle")
    split = {"validation_patients": ["phantom1"], "test_patients": ["phantom0"]}
    run_workflow(bundle, "train", dataset_dir=phantoms, epochs=1, steps_per_epoch=2, batch_size=2, **split)
    run_workflow(bundle, "inference", dataset_dir=phantoms)
    metrics = evaluate_directories(bundle / "eval", phantoms, tmp_path / "scores", str(bundle))
    assert metrics["summary"]["cases"] == 5
    assert "myocardium" in metrics["summary"]["structures"]
