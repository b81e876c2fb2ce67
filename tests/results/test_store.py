"""Every input keeps one result, and nothing is replaced unasked."""

import hashlib
import json
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from medseg_networks import BatchResults, SaveImageMaskd, load_weights, predict, save_weights
from medseg_networks.demo.phantoms import make_phantom
from tests import dicom
from tests.helpers import assert_user_error, parse_configs, read_voxels, run_cli, save_nifti
from tests.results.helpers import SCAN, VOXELS, list_masks, read_rows, read_statuses, save_phantom

STORED_STUDY = Path(__file__).parents[1] / "stored/output_0.5.0"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cohort(tmp_path):
    for seed in (1, 2):
        save_phantom(tmp_path / f"cohort/P0{seed}/ct.nii.gz", seed)
    return tmp_path / "cohort"


@pytest.fixture
def written(monkeypatch):
    """The names of the cases whose masks are written."""
    names = []
    save_mask = SaveImageMaskd.__call__
    monkeypatch.setattr(
        SaveImageMaskd, "__call__", lambda self, data: names.append(data["case"]) or save_mask(self, data)
    )
    return names


def edit_mask(path):
    """Correct a mask as an editor does that keeps its header."""
    image = nib.load(path)
    voxels = read_voxels(path).copy()
    voxels[:3, :3, 1] = 1
    nib.Nifti1Image(voxels, image.affine, image.header).to_filename(path)
    return path.read_bytes()


def write_series(directory, seed, **values):
    scan, _ = make_phantom(seed)
    return dicom.write_files(directory, dicom.make_slices(np.asarray(scan.dataobj), scan.affine, **values))


def test_record_describes_model_input_and_sizes(trained, tmp_path, output):
    voxels = VOXELS.astype(np.float32)
    voxels[0, 0, 0] = np.nan
    (record,) = predict(trained, save_nifti(tmp_path / "=a.nii", voxels, SCAN.affine), output)
    assert json.loads((output / "=a_seg.json").read_text()) == record
    assert record["weights_sha256"] == hashlib.sha256((trained / "models/model.pt").read_bytes()).hexdigest()
    assert record["bundle_version"] == json.loads((trained / "configs/metadata.json").read_text())["version"]
    assert record["input"] == {"files": [str(tmp_path / "=a.nii")]}
    assert record["repairs"] == ["1 NaN or infinite voxels are read as the lowest value"]
    assert all(record["seconds"][step] > 0 for step in ("reading", "network", "writing"))
    mask = read_voxels(output / "=a_seg.nii.gz")
    rows = read_rows(output / "volumes.csv")
    assert [(row["case"], row["structure"], row["bundle"]) for row in rows][1] == (
        "'=a",
        "myocardium",
        record["bundle"],
    )
    expected_volumes = np.bincount(mask.ravel())[1:] * np.prod(SCAN.header.get_zooms()) / 1000
    assert [float(row["volume_ml"]) for row in rows] == pytest.approx(expected_volumes, abs=1e-3)
    expected_means = [voxels[mask == label].mean() for label in (1, 2, 3)]
    assert [float(row["mean_intensity"]) for row in rows] == pytest.approx(expected_means, rel=1e-4)
    (case,) = read_rows(output / "cases.csv")
    assert (case["status"], case["mask"], case["shape"]) == (
        "segmented",
        "'=a_seg.nii.gz",
        "{}x{}x{}".format(*mask.shape),
    )


@pytest.mark.parametrize("calls", [["P01", "P02", "."], ["P02", ".", "P01"], [".", "P02", "P01/../P01/ct.nii.gz"]])
def test_each_input_keeps_one_result_in_any_order_of_calls(trained, cohort, output, written, calls):
    for call in calls:
        predict(trained, cohort / call, output)
    assert len(written) == len(list_masks(output)) == 2
    assert len(read_rows(output / "volumes.csv")) == 6
    cases = read_rows(output / "cases.csv")
    assert sorted(Path(case["input"]).parent.name for case in cases) == ["P01", "P02"]
    for case in cases:
        assert read_voxels(output / case["mask"]).shape == read_voxels(case["input"]).shape


def test_names_that_differ_in_letter_case_or_suffix_get_distinct_masks(trained, tmp_path, output):
    for seed, name in enumerate(("ct.nii", "CT.nii", "ct.nii.gz")):
        predict(trained, save_phantom(tmp_path / "in" / name, seed), output)
    assert len({name.casefold() for name in list_masks(output)}) == 3


def test_series_with_blank_uids_keep_their_results(trained, tmp_path, output, written):
    for seed in (1, 2):
        write_series(tmp_path / f"cohort/P0{seed}/DICOM", seed, SeriesInstanceUID="", StudyInstanceUID="")
        predict(trained, tmp_path / f"cohort/P0{seed}", output)
    predict(trained, tmp_path / "cohort", output)
    assert len(written) == len(list_masks(output)) == len(read_rows(output / "cases.csv")) == 2


def test_moved_inputs_are_recognised(trained, cohort, tmp_path, output, written):
    write_series(tmp_path / "export/series", 3)
    predict(trained, [cohort, tmp_path / "export"], output)
    moved = [cohort.rename(tmp_path / "archive"), (tmp_path / "export").rename(tmp_path / "pacs")]
    assert len(predict(trained, moved, output)) == len(written) == 3
    predict(trained, save_phantom(cohort / "P01/ct.nii.gz", seed=4), output)  # A new patient at a former path.
    assert len(list_masks(output)) == len(read_rows(output / "cases.csv")) == 4


def test_concurrent_runs_segment_each_input_once(trained, cohort, output, written, monkeypatch):
    save_phantom(cohort / "P03/ct.nii.gz", seed=3)
    barrier = threading.Barrier(3, timeout=60)
    register_inputs = BatchResults.register_inputs
    monkeypatch.setattr(BatchResults, "register_inputs", lambda *args: (barrier.wait(), register_inputs(*args))[1])
    with ThreadPoolExecutor(3) as executor:
        runs = list(executor.map(lambda call: predict(trained, cohort / call, output), ["P01", "P02", "."]))
    assert [len(records) for records in runs] == [1, 1, 3]
    assert len(written) == len(list_masks(output)) == 3
    assert len(read_rows(output / "volumes.csv")) == 9


def test_rerun_segments_only_changed_inputs_and_missing_masks(trained, tmp_path, written):
    paths = [save_phantom(tmp_path / f"{name}.nii.gz") for name in "abc"]
    output = tmp_path / "out"
    predict(trained, tmp_path, output)
    os.utime(paths[0])
    save_phantom(paths[1], seed=1)
    (output / "c_seg.nii.gz").unlink()
    assert len(predict(trained, tmp_path, output)) == 3
    assert written == list("abcbc")
    assert len(read_rows(output / "volumes.csv")) == 9


def test_other_options_or_weights_replace_a_result_only_with_overwrite(trained, tmp_path, output, written, caplog):
    bundle = shutil.copytree(trained, tmp_path / "bundle")
    scan = save_phantom(tmp_path / "a.nii")
    (record,) = predict(bundle, scan, output)
    with assert_user_error("1 of 1 scans were rejected"):
        predict(bundle, scan, output, overlap=0.5)
    assert "a: its result was made with other options; pass --overwrite" in caplog.text
    network = parse_configs(bundle, "inference").get_parsed_content("network")
    load_weights(network, bundle / "models/model.pt")
    next(network.parameters()).data += 0.01
    save_weights(network, bundle / "models/model.pt")
    with assert_user_error("1 of 1 scans were rejected"):
        predict(bundle, scan, output)
    assert "a: its result was made by other weights" in caplog.text
    assert (written, read_statuses(output)) == (["a"], {"a": "segmented"})
    assert json.loads((output / "a_seg.json").read_text()) == record
    assert predict(bundle, scan, output, overwrite=True)[0]["weights_sha256"] != record["weights_sha256"]


def test_edited_mask_is_kept_and_flagged(trained, tmp_path, output, caplog):
    scan = save_phantom(tmp_path / "a.nii")
    predict(trained, scan, output)
    edited = edit_mask(output / "a_seg.nii.gz")
    predict(trained, scan, output)
    assert "the mask was edited" in read_rows(output / "cases.csv")[0]["flags"]
    with assert_user_error("1 of 1"):
        predict(trained, save_phantom(scan, seed=1), output)
    assert "a_seg.nii.gz has been edited" in caplog.text
    assert "the input has changed" in read_rows(output / "cases.csv")[0]["flags"]
    assert (output / "a_seg.nii.gz").read_bytes() == edited
    (output / "a_seg.json").unlink()  # Release 0.1.0 wrote no records.
    with assert_user_error("1 of 1"):
        predict(trained, scan, output)
    assert (output / "a_seg.nii.gz").read_bytes() == edited
    predict(trained, scan, output, overwrite=True)
    assert read_voxels(output / "a_seg.nii.gz").shape == read_voxels(scan).shape


def test_another_format_is_added_and_is_removed_with_its_scan(trained, tmp_path, output):
    paths = write_series(tmp_path / "in", 1)
    predict(trained, tmp_path / "in", output)
    (record,) = predict(trained, tmp_path / "in", output, output_format="rtstruct")
    assert sorted(path.suffix for path in output.glob(f"{record['case']}*")) == [".dcm", ".gz", ".json"]
    paths[3].unlink()
    with assert_user_error("1 of 1"):
        predict(trained, tmp_path / "in", output)
    assert not list(output.glob(f"{record['case']}*"))
    (case,) = read_rows(output / "cases.csv")
    assert (case["status"], case["series_uid"]) == ("rejected", record["input"]["series_instance_uids"][0])
    assert read_rows(output / "volumes.csv") == []


def test_failure_replaces_the_result_and_is_remembered_until_it_is_fixed(trained, tmp_path, output):
    paths = [save_phantom(tmp_path / f"in/{name}.nii.gz") for name in "ab"]
    predict(trained, paths, output)
    paths[1].write_bytes(b"truncated")
    with assert_user_error("1 of 1 scans were rejected"):
        predict(trained, paths[1], output)
    predict(trained, paths[0], output)
    assert not list(output.glob("b*"))
    assert read_statuses(output) == {"a": "segmented", "b": "rejected"}
    assert {row["case"] for row in read_rows(output / "volumes.csv")} == {"a"}
    assert '"reason":"b.nii.gz: cannot be read' in (output / "report.html").read_text("utf-8")
    paths[1].unlink()
    predict(trained, tmp_path / "in", output)
    assert read_statuses(output) == {"a": "segmented"}


def test_interruption_between_mask_and_record_is_repaired(trained, tmp_path, output, monkeypatch):
    scan = save_phantom(tmp_path / "a.nii")
    predict(trained, scan, output)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(BatchResults, "describe_case", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            predict(trained, save_phantom(scan, seed=1), output)
    (record,) = predict(trained, scan, output)
    assert tuple(record["shape"]) == read_voxels(scan).shape


@pytest.mark.parametrize("name", ["cases.csv", "volumes.csv", "report.html", "a_seg.json"])
def test_unrelated_file_of_the_same_name_is_kept(trained, tmp_path, name, caplog):
    (tmp_path / name).write_text("mine")
    with assert_user_error(f"{name}: exists|1 of 1 scans"):
        predict(trained, save_phantom(tmp_path / "in/a.nii"), tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("is_moved", [False, True])
def test_output_of_release_0_5_0_is_recognised_and_extended(tmp_path, written, is_moved):
    study = shutil.copytree(STORED_STUDY, tmp_path / "study")
    output = study / "output"
    for path in [] if is_moved else output.glob("*_seg.json"):
        path.write_text(path.read_text().replace("/tmp/study", str(study)))
    masks = {path: path.read_bytes() for path in output.glob("*.nii.gz")}
    assert run_cli("report", output).returncode == 0
    assert (output / "report.html").read_text("utf-8").count("data:image/jpeg") == 8
    empty, _, cavity = read_rows(output / "volumes.csv")[:3]
    assert (empty["status"], empty["volume_ml"], cavity["volume_ml"]) == ("not_found", "", "65.547")

    series_path = output / "stack_e20f7412_seg.json"
    series_path.write_text(series_path.read_text().replace('"heartbeat": false', '"heartbeat": true'))
    records = predict("rlunet_acdc", [study / "cohort/P01", study / "cohort/stack"], output)
    assert [record["case"] for record in records] == ["heart", "stack_e20f7412"]
    assert json.loads(series_path.read_text())["heartbeat"] is False
    with assert_user_error("1 of 1"):
        predict("rlunet_acdc", study / "cohort/P01", output, overlap=0.1)
    predict("rlunet_acdc", save_phantom(tmp_path / "P02/heart.nii.gz"), output, check_domain=False)
    assert written == ["P02/heart"]
    assert read_statuses(output) == dict.fromkeys(["P02/heart", "heart", "stack_e20f7412"], "segmented")
    assert {path: path.read_bytes() for path in masks} == masks
    assert not list(output.glob("*backup*"))


@pytest.mark.parametrize("output_format", ["nifti", "dicom-seg", "rtstruct"])
def test_no_name_log_or_report_identifies_the_patient(trained, tmp_path, output, output_format, caplog):
    caplog.set_level(logging.INFO, "medseg_networks")
    root = tmp_path / "export/GROSSMANN_ZELDA_1947-03-28"
    descriptions = {"SeriesDescription": "Zelda's heart", "StudyDescription": "MRN-4471902"}
    write_series(root / "MRN4471902", 100, **descriptions)
    with_gap = dicom.make_slices(VOXELS, SCAN.affine, **descriptions)
    dicom.write_files(root / "zelda gap", with_gap[:3] + with_gap[4:] + dicom.make_slices(VOXELS, SCAN.affine, "CT"))
    truncated = write_series(root / "cut", 100)
    truncated[0].rename(root / "cut/Größmann.dcm").write_bytes(truncated[1].read_bytes()[:200])
    truncated[-1].rename(root / "cut/zelda.dcm").write_bytes(truncated[-2].read_bytes()[:-99])
    save_phantom(root / "zelda.nii.gz")
    (root / "zelda damaged.nii.gz").write_bytes(b"truncated")
    with assert_user_error("of 6 scans were rejected"):
        predict(trained, root, output, output_format=output_format)
    assert set(read_statuses(output).values()) == {"segmented", "rejected", "skipped"}
    files = [file for file in output.rglob("*") if file.is_file()]
    texts = [file.read_text("utf-8") for file in files if file.suffix in (".html", ".csv", ".json")]
    everything = " ".join([caplog.text, *map(str, files), *texts]).lower()
    assert [word for word in dicom.IDENTIFIERS if word in everything] == []


def test_failure_does_not_name_the_output_directory(trained, tmp_path, caplog):
    write_series(tmp_path / "in", 0)
    output = tmp_path / "Zelda/out"
    (record,) = predict(trained, tmp_path / "in", output)
    save_nifti(output / record["outputs"][0], np.ones((4, 4, 4), np.uint8))
    with assert_user_error("1 of 1 scans"):
        predict(trained, tmp_path / "in", output, overwrite=True)
    assert f"{record['outputs'][0]}: exists and is not a generated mask" in caplog.text
    assert "Zelda" not in caplog.text + (output / "report.html").read_text()
