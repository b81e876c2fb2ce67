"""The record of what weights were trained on, and its use in ensembles and evaluations."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import Dataset

from medseg_networks import select_held_out_cases
from medseg_networks.bundle.configs.generate import write_configs
from medseg_networks.bundle.train import train_bundle
from medseg_networks.datasets.fingerprints import compute_fingerprint
from medseg_networks.models.checkpoint import read_records, save_ensemble, save_weights
from medseg_networks.training.provenance import collect_training_fingerprints, find_training_cases
from tests.helpers import TINY, assert_user_error, parse_configs, read_voxels, run_cli, save_nifti
from tests.training.conftest import SMALL, mirror_label

pytestmark = pytest.mark.slow

BRIEF = {"epochs": 1, "steps_per_epoch": 1}


def list_trained_indices(phantoms, weights, key="image"):
    suffix = "_gt" if key == "label" else ""
    flags = find_training_cases([{key: phantoms / f"phantom{index}{suffix}.nii.gz"} for index in range(5)], weights)
    return np.flatnonzero(flags).tolist()


def test_training_cases_are_recognised_by_content_and_inherited(train_small, phantoms, tmp_path):
    content = train_small(tmp_path / "first", **BRIEF)
    weights = tmp_path / "first/models/model.pt"
    assert list_trained_indices(phantoms, weights) == list_trained_indices(phantoms, weights, "label") == [2, 3, 4]
    assert b"phantom" not in content

    copy = save_nifti(tmp_path / "renamed.nii", read_voxels(phantoms / "phantom2.nii.gz")[::-1])
    held_out = [{"image": phantoms / f"phantom{index}.nii.gz", "patient": name} for index, name in enumerate("AB")]
    cases = [{"image": copy, "patient": "A"}, *held_out]
    assert select_held_out_cases(cases, weights, "test") == held_out[1:]
    assert select_held_out_cases(cases, weights, "all") == cases

    write_configs(TINY, tmp_path / "second")
    options = {"dataset_dir": phantoms, "start_from": weights, "validation_patients": ["phantom2"]}
    train_bundle(tmp_path / "second", **options, **BRIEF, **SMALL)
    assert list_trained_indices(phantoms, tmp_path / "second/models/model.pt") == [1, 2, 3, 4]
    assert not list(tmp_path.glob("second/runs/*/metrics.json"))


def test_ensemble_without_records_has_no_validation_cases(phantoms, tmp_path):
    save_weights(torch.nn.Linear(2, 2), member := tmp_path / "member.pt")
    save_ensemble([member], ensemble := tmp_path / "ensemble.pt")
    cases = [{"image": phantoms / "phantom0.nii.gz"}]
    assert select_held_out_cases(cases, member, "validation") == select_held_out_cases(cases, ensemble, "test") == cases
    with assert_user_error("do not record which"):
        select_held_out_cases(cases, ensemble, "validation")


def test_label_file_of_several_cases_is_not_recorded(phantoms, tmp_path):
    (label := tmp_path / "coco.json").write_text("{}")
    training, validation = (
        Dataset([{"image": phantoms / f"phantom{index}.nii.gz", "label": label}]) for index in (0, 1)
    )
    assert collect_training_fingerprints(training, validation) == {compute_fingerprint(phantoms / "phantom0.nii.gz")}


def test_train_on_validation_leaves_out_only_test_cases(train_small, phantoms, tmp_path):
    train_small(tmp_path / "bundle", train_on_validation=True, **BRIEF)
    assert list_trained_indices(phantoms, tmp_path / "bundle/models/model.pt") == [1, 2, 3, 4]


@pytest.mark.parametrize("change", ["mirrored label", "label names"])
def test_ensemble_leaves_out_a_fold_with_other_labels(train_small, phantoms, tmp_path, change):
    data = shutil.copytree(phantoms, tmp_path / "data")
    options = {"dataset_dir": data, "folds": 4, **BRIEF}
    train_small(tmp_path / "bundle", fold=0, **options)
    if change == "label names":
        options["labels"] = ["background", "a", "b", "c"]
    else:
        mirror_label(data / "phantom3_gt.nii.gz")
    train_small(tmp_path / "bundle", fold=1, **options)
    assert len(read_records(tmp_path / "bundle/models/model.pt")) == 1


def test_all_folds_resume_and_end_in_one_pooled_report(untrained, trained, phantoms, tmp_path):
    shutil.copytree(trained / "models", untrained / "models")
    overlay = {"folds": 2, "steps_per_epoch": 1, "batch_size": 2, "mirror_axes": [], "start_from": "@weights"}
    (tmp_path / "overlay.json").write_text(json.dumps(overlay))
    weights = untrained / "models/model.pt"
    initial_record = read_records(weights)[0].get("trained_on", [])
    data = tmp_path / "data"
    for path in phantoms.glob("*.nii.gz"):  # new scans, which the initial weights were not trained on
        save_nifti(data / path.name, read_voxels(path)[1:], nib.load(path).affine)
    arguments = ["train", untrained, "--data", data, "--epochs", "1", "--overlay", tmp_path / "overlay.json"]
    assert run_cli(*arguments, "--fold", "0").returncode == 0
    first_fold = untrained / "models/folds/0/model.pt"
    modified = first_fold.stat().st_mtime_ns

    result = run_cli(*arguments, "--fold", "all", "--resume")
    assert result.returncode == 0, result.stderr
    assert first_fold.stat().st_mtime_ns == modified
    (mask_directory,) = (path.parent / "masks" for path in untrained.glob("runs/*/fold_1"))
    metrics = json.loads(mask_directory.with_name("metrics.json").read_text())
    assert sorted(case["case"] for case in metrics["cases"]) == [f"phantom{index}" for index in range(1, 5)]
    assert mask_directory.with_name("report.html").is_file()
    first, second = (set(record["trained_on"]) - set(initial_record) for record in read_records(weights))
    assert (len(first), len(second), first & second) == (4, 4, set())

    parser = parse_configs(untrained, "train evaluate", dataset_dir=str(data), subset="validation")
    with assert_user_error("was trained on the patients of all 1 validation cases"):
        parser.get_parsed_content("scored_cases")
