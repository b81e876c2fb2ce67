"""Case names, identities and messages for DICOM exports, which name their paths after the patient."""

import logging
import shutil
import threading
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest

from medseg_networks import LoadImageVolumed, find_images
from medseg_networks.demo.phantoms import make_phantom
from medseg_networks.io.dicom.files import Opener
from medseg_networks.io.dicom.privacy import PrivatePaths, make_pseudonym
from tests import dicom
from tests.helpers import assert_user_error, create_files, run_cli, save_nifti
from tests.io.dicom_checks import AFFINE, VOXELS, discover_directory, read_only_scan

NICKNAME = "Zelly"  # It is in no header, so no matching of names could find it.
BLANK_UIDS = {"SeriesInstanceUID": "", "StudyInstanceUID": "", "FrameOfReferenceUID": "", "PatientID": ""}


def write_export(directory):
    """Write a series, and each kind of input that can fail or be skipped beside it, all named after the patient."""
    scan = make_phantom(100)[0]
    voxels = np.asanyarray(scan.dataobj)
    patient = directory / f"{NICKNAME} G"
    free_text = {"SeriesDescription": NICKNAME, "RescaleType": NICKNAME}
    paths = dicom.write_files(patient / NICKNAME, dicom.make_slices(voxels, scan.affine, **free_text))
    (patient / f"{NICKNAME}.dcm").write_bytes(paths[0].read_bytes()[:400])
    truncated = dicom.write_files(patient / "truncated", dicom.make_slices(voxels, scan.affine))[0]
    (patient / f"truncated/{NICKNAME}").write_bytes(truncated.read_bytes()[:-99])
    truncated.unlink()
    dicom.write_files(patient / "ct", dicom.make_stack([0, 5], **free_text))
    dicom.write_files(
        patient / "other", [dicom.copy_with_values(dicom.make_image(VOXELS[..., 0], "MR"), Modality=NICKNAME.upper())]
    )
    save_nifti(patient / f"{NICKNAME}_ED.nii.gz", voxels, scan.affine)
    save_nifti(directory / f"{NICKNAME}, constant.nii", voxels * 0, scan.affine)
    create_files(patient, f"{NICKNAME}.nrrd", f"{NICKNAME}.zip", f"{NICKNAME}.mgz")


def assert_names_nobody(text):
    assert not [word for word in (NICKNAME.lower(), *dicom.IDENTIFIERS) if word in text.lower()]


@pytest.mark.slow
def test_no_output_or_message_of_predict_names_the_patient(trained, tmp_path):
    write_export(tmp_path / "export")
    result = run_cli("predict", trained, tmp_path / "export", "--output", tmp_path / "out")
    assert "2 segmented, 0 finished earlier, 5 rejected, 3 skipped" in result.stdout + result.stderr
    assert_names_nobody(result.stdout + result.stderr)
    outputs = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    for path in outputs:
        assert_names_nobody(f"{path.relative_to(tmp_path)} {path.read_text(errors='ignore')}")
    assert sorted(path.name[:4] for path in outputs if path.suffix == ".gz") == ["MR3_", "scan"]


def test_the_errors_of_a_training_case_name_nobody(tmp_path):
    directory = tmp_path / NICKNAME
    dicom.write_files(directory / "scan", dicom.make_slices(VOXELS, AFFINE))
    create_files(directory, f"{NICKNAME}.nii")
    with assert_user_error(r"^file_\w{8}\.nii: cannot be read"):
        LoadImageVolumed(["image", "label"])({"image": directory / "scan", "label": directory / f"{NICKNAME}.nii"})


def test_a_file_is_private_if_dicom_is_under_its_input_directory_or_beside_it(tmp_path):
    dicom.write_files(tmp_path / "a/series", dicom.make_slices(VOXELS, AFFINE))
    create_files(tmp_path, "a/x_ED.nii", "a/x_ES.nii", "a/series/y.nii", "b/z.nii")
    cases = {Path(case.image).name: case for case in find_images([tmp_path / "a", tmp_path / "b"]) if not case.identity}
    assert {name for name, case in cases.items() if case.private} == {"x_ED.nii", "x_ES.nii", "y.nii"}
    assert cases["z.nii"].name == "z"
    assert cases["x_ED.nii"].name.removesuffix("_ED") == cases["x_ES.nii"].name.removesuffix("_ES")
    assert find_images(tmp_path / "a/series/y.nii")[0].name == cases["y.nii"].name
    assert find_images(tmp_path / "a/x_ED.nii")[0].name == "x_ED"
    assert find_images(tmp_path / "a/series/y.nii", name_by="directory")[0].name == "y"


@pytest.mark.parametrize(
    ("path", "root", "name_by", "prefix"),
    [
        ("cohort/P03/DICOM", "cohort", "series", "MR3"),
        ("cohort/P03/DICOM", "cohort", "patient-id", "MRN-4471902"),
        ("cohort/P03/DICOM", "cohort", "directory", "P03"),
        ("cohort/P03/DICOM", "cohort/P03/DICOM", "directory", "P03"),
        ("cohort/P03/ST000/SE001", "cohort/P03", "directory", "P03"),
        ("cohort/P03/follow-up/MR", "cohort", "directory", "P03_follow-up"),
    ],
)
def test_naming_schemes(tmp_path, path, root, name_by, prefix):
    dicom.write_files(tmp_path / path, dicom.make_slices(VOXELS, AFFINE))
    (case,) = find_images(tmp_path / root, name_by=name_by)
    assert case.name == f"{prefix}_{case.image.uid_digest}"
    assert case.patient == ("" if name_by == "series" else prefix.partition("_")[0])
    assert case.identity == find_images(tmp_path / path)[0].identity


def test_a_patient_id_cannot_leave_the_output_directory(tmp_path):
    dicom.write_files(tmp_path, dicom.make_slices(VOXELS, AFFINE, PatientID="../../a/b"))
    assert discover_directory(tmp_path, name_by="patient-id").scans[0].name.startswith("-..-a-b_")


@pytest.mark.parametrize("attributes", [BLANK_UIDS, {"SeriesInstanceUID": "1.2.3"}], ids=["blank", "reused"])
def test_series_without_distinct_uids_have_distinct_and_stable_identities(tmp_path, attributes):
    for index in range(3):
        dicom.write_files(
            tmp_path / f"{index}/DICOM", dicom.make_slices(VOXELS[..., index:] + index, AFFINE, **attributes)
        )
    together = discover_directory(tmp_path).scans
    alone = [discover_directory(tmp_path / str(index)).scans[0] for index in range(3)]
    assert [scan.identity for scan in together] == [scan.identity for scan in alone]
    assert len({scan.identity for scan in together}) == len({scan.name for scan in together}) == 3


def test_a_name_follows_from_the_content_when_uids_are_blank(tmp_path):
    dicom.write_files(tmp_path / "a", dicom.make_slices(VOXELS, AFFINE, **BLANK_UIDS))
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    dicom.write_files(tmp_path / "b", dicom.make_slices(VOXELS + 1, AFFINE, **BLANK_UIDS))
    original, copy, other = (discover_directory(tmp_path / name).scans[0].name for name in ("a", "copy", "b"))
    assert original == copy != other


@pytest.mark.parametrize("has_uid_per_slice", [False, True])
def test_a_series_keeps_its_identity_when_it_loses_a_slice(tmp_path, has_uid_per_slice):
    files = dicom.make_slices(VOXELS, AFFINE)
    for index, file in enumerate(files):
        file.SeriesInstanceUID = f"1.{1 + index * has_uid_per_slice}"
    paths = dicom.write_files(tmp_path, files)
    (scan,) = discover_directory(tmp_path).scans
    paths[2].unlink()
    assert [failure.identity for failure in discover_directory(tmp_path).failed] == [scan.identity]


def test_redaction_replaces_whole_paths_and_nothing_else(tmp_path):
    create_files(tmp_path, "export/Lee, Amy (2)/a: b.nii", "export2/c.nii")
    existing = tmp_path / "export/Lee, Amy (2)/a: b.nii"
    absent = tmp_path / "export/Li Wei/t1.nii"
    public = tmp_path / "export2/c.nii"
    message = PrivatePaths([tmp_path / "export"]).redact(f"{existing}: differs from {public} and {absent}; fix it")
    assert message == f"{make_pseudonym(existing)}: differs from {public} and {make_pseudonym(absent)}; fix it"


def test_pydicom_is_silent_only_in_the_reading_thread_and_only_while_it_reads(tmp_path, caplog):
    def set_invalid_value():
        pydicom.Dataset().PatientSex = "not a code"

    files = dicom.make_slices(VOXELS, AFFINE)
    for path in dicom.write_files(tmp_path, files):
        path.write_bytes(path.read_bytes().replace(b"ISO_IR 192", b"ISO_IR 999"))
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.WARNING):
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        read_only_scan(tmp_path)
        assert (caught, caplog.records, warnings.filters) == ([], [], filters)
        with Opener():
            (thread := threading.Thread(target=set_invalid_value)).start()
            thread.join()
        set_invalid_value()
    assert len(caught) == len(caplog.records) == 2
