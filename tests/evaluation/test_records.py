"""Evaluating the output of `medseg predict`: its records, its DICOM inputs, and the cases that it was trained on."""

import json
import shutil

import nibabel as nib
import pytest

from medseg_networks import predict
from medseg_networks.bundle.evaluate import evaluate_directories
from medseg_networks.bundle.workflow import run_workflow
from tests import dicom
from tests.helpers import run_cli, save_nifti

pytestmark = pytest.mark.slow


def list_phantoms(phantoms):
    """Return each phantom's scan and label."""
    labels = sorted(phantoms.rglob("*_gt.nii.gz"))
    return [(label.with_name(label.name.replace("_gt", "")), label) for label in labels]


def test_finds_masks_of_equal_names_by_their_records(trained, phantoms, tmp_path):
    for patient, (scan, label) in zip(("P02", "P01"), list_phantoms(phantoms), strict=False):
        (tmp_path / "cohort" / patient).mkdir(parents=True)
        shutil.copy(scan, tmp_path / "cohort" / patient / "mr.nii.gz")
        shutil.copy(label, tmp_path / "cohort" / patient / "mr_gt.nii.gz")
        predict(trained, tmp_path / "cohort" / patient, tmp_path / "masks")
    report = (tmp_path / "masks/report.html").read_bytes()
    metrics = evaluate_directories(tmp_path / "masks", tmp_path / "cohort", tmp_path / "masks")
    assert (tmp_path / "masks/report.html").read_bytes() == report
    scores = {case["case"]: case["mean_dice"] for case in metrics["cases"]}
    assert scores.keys() == {"P01/mr", "P02/mr"}
    assert min(scores.values()) > 0.8

    for file in (tmp_path / "cohort").glob("*/mr.nii.gz"):
        file.unlink()
    without_scans = evaluate_directories(tmp_path / "masks", tmp_path / "cohort", tmp_path / "out")
    assert {case["case"]: case["mean_dice"] for case in without_scans["cases"]} == scores


@pytest.mark.parametrize("bundle", ["", "rlunet_acdc"])
def test_names_no_patient_of_a_dicom_export(trained, phantoms, tmp_path, caplog, bundle):
    data = tmp_path / "Thornquist study"
    for name, (scan, label) in zip(("LiWei", "AmyLee"), list_phantoms(phantoms), strict=False):
        image = nib.load(scan)
        dicom.write_files(
            data / name, dicom.make_slices(image.get_fdata().clip(0).astype("int16"), image.affine, PatientID=name)
        )
        shutil.copy(label, data / f"{name}_gt.nii.gz")
    predict(trained, data, tmp_path / "masks")
    arguments = ("evaluate", tmp_path / "masks", data, *(("--bundle", bundle) if bundle else ()), "--output")
    scored = run_cli(*arguments, tmp_path / "out")
    metrics = json.loads((tmp_path / "out/metrics.json").read_bytes())
    assert metrics["summary"]["cases"] == 2
    assert metrics["summary"]["mean"]["dice"]["mean"] > 0.8

    save_nifti(data / "LiWei_gt.nii.gz", nib.load(label).get_fdata()[:5])
    rejected = run_cli(*arguments, tmp_path / "out")
    assert "1 of 2 cases were rejected" in rejected.stderr
    outputs = [file.read_text("utf-8") for file in (tmp_path / "out").iterdir()]
    text = " ".join([scored.stdout, scored.stderr, rejected.stdout, rejected.stderr, caplog.text, *outputs])
    assert "its grid" in text
    assert not any(name in text for name in ("LiWei", "AmyLee", "Thornquist"))


def test_marks_the_cases_that_the_weights_were_trained_on(trained, phantoms, tmp_path, capsys):
    predict(trained, phantoms, tmp_path / "masks")
    evaluate_directories(tmp_path / "masks", phantoms, tmp_path / "command", str(trained))
    run_workflow(
        trained, "train evaluate", logs=False, dataset_dir=phantoms, output_dir=tmp_path / "config", subset="all"
    )
    for name in ("command", "config"):
        metrics = json.loads((tmp_path / name / "metrics.json").read_bytes())
        held_out = {case["patient"] for case in metrics["cases"] if not case["trained_on"]}
        assert held_out == {"phantom0", "phantom1"}
        assert metrics["groups"]["not trained on"]["patients"] == 2
    assert capsys.readouterr().out.count("of the scored cases are not held out") == 2
