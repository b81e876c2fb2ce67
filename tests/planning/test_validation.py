import json
import shutil

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
from PIL import Image

from medseg_networks.datasets.splits import Split
from medseg_networks.demo.phantoms import make_phantom
from medseg_networks.io.annotations.reader import LabelReader
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.dicom.discovery import discover_series
from medseg_networks.io.formats import iter_files
from medseg_networks.io.masks import write_dicom
from medseg_networks.io.volume import Volume
from medseg_networks.planning.planner import plan_training
from medseg_networks.planning.summary import format_summary
from medseg_networks.planning.validation import inspect_dataset
from tests import dicom
from tests.downloads import make_abdomen, make_tumour
from tests.helpers import ORIENTATIONS, assert_user_error, make_oblique_affine, save_nifti

HEART = ["background", "right ventricle", "myocardium", "left ventricle"]


def plan_settings(data, **options):
    summary = inspect_dataset(data, **options)
    assert not summary.errors
    return plan_training(summary, 160, {}).values


def test_all_problems_are_listed_at_once(tmp_path):
    for number in range(18):
        scan, label = (np.asarray(image.dataobj).astype(np.float32) for image in make_phantom(number % 17))
        scan[0, 0, 0] = np.nan if number == 1 else 0
        label = {2: label[1:], 3: label / 2, 4: label + 4 * (label == 3), 5: 0 * label}.get(number, label)
        save_nifti(tmp_path / f"images/c{number}.nii", {6: 0 * scan, 7: scan - 1000}.get(number, scan))
        save_nifti(tmp_path / f"labels/c{number}.nii", label)
    (tmp_path / "images/c8.nii").write_bytes(b"cut")
    (tmp_path / "labels/c9.nii").rename(tmp_path / "labels/other.nii")
    summary = inspect_dataset(tmp_path)
    errors = [
        "c2.nii: its grid",
        "c3.nii: has the label value 0.5",
        "c6.nii: every voxel",
        "c7.nii: has air",
        "c8.nii: cannot",
    ]
    warnings = ["c1.nii: 1 NaN", "c4.nii: is alone in having label 7", "c5: 1 label(s) are empty"]
    warnings += ["other.nii: no scan fits", "c9.nii: has no label", "c17.nii: is the same scan as c0"]
    for expected, lines in ((errors, summary.errors), (warnings, summary.warnings)):
        assert [sum(part in line for line in lines) for part in expected] == [1] * len(lines)
    held_out = plan_training(summary, 160, {}).values["validation_patients"]
    assert held_out
    assert not {"c0", "c17", "c4"} & {*held_out}


def test_names_come_from_the_user_or_a_dataset_json(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    assert inspect_dataset(data, ["a", "b", "c"]).labels == {1: "a", 2: "b", 3: "c"}
    assert "label value 3; use only 0 to 2" in inspect_dataset(data, ["a", "b"]).errors[0]
    for labels in (
        {"0": "background", "1": "a", "2": "b", "3": "c", "4": "d"},
        {"background": 0, "a": 1, "b": 2, "c": 3, "d": 4},
    ):
        (data / "dataset.json").write_text(json.dumps({"labels": labels}))
        summary = inspect_dataset(data)
        assert (list(summary.labels.values()), summary.errors) == (list("abcd"), [])
        assert "d: occurs in no case" in format_summary(summary)


def test_settings_follow_from_the_data_whatever_its_axis_order(phantoms, download, tmp_path):
    settings = plan_settings(phantoms)
    assert (settings["plane"], "context" in settings, settings["mirror"]) == ("acquired", False, True)
    assert (settings["spacing"], settings["roi_size"]) == (pytest.approx(2, abs=0.2), [112, 96])
    for index, file in enumerate(sorted(phantoms.iterdir())):
        nib.load(file).as_reoriented(ORIENTATIONS[5 * index]).to_filename(tmp_path / file.name)
    assert plan_settings(tmp_path) == settings
    settings = plan_settings(download("brats") / "BraTS2021_00000")
    assert (settings["plane"], settings["context"], settings["validation_patients"]) == ("axial", [1.5], [])
    assert plan_settings(download("hubmap"))["spacing"] == 3


@pytest.mark.parametrize(("width", "spacing"), [(80, 1.6), (4, 1.0)])
def test_a_wide_ct_is_coarsened_only_as_far_as_its_structures_allow(tmp_path, width, spacing):
    label = np.zeros((512, 512, 3), np.uint8)
    label[100 : 100 + width, 100:400] = 1
    scan = np.where(label, 100, -1000).astype(np.int16)
    for name in "ab":
        save_nifti(tmp_path / f"{name}.nii", scan + ord(name) - 97, np.diag([0.8, 0.8, 5, 1]))
        save_nifti(tmp_path / f"{name}_gt.nii", label, np.diag([0.8, 0.8, 5, 1]))
    settings = plan_settings(tmp_path)
    assert settings["spacing"] == pytest.approx(spacing, abs=0.02)
    assert (settings["intensity_range"], settings["mirror"]) == ([0, 200], False)


@pytest.mark.parametrize(
    ("names", "patients"),
    [
        ("liver_1 liver_2 liver_10", 3),
        ("p1_ed p1_es p2_ed", 2),
        ("sub-01_ses-1 sub-01_ses-2 sub-02_ses-1", 2),
        ("Task04_1 Task04_2 Task04_3", 3),
        ("anna bert carl", 3),
    ],
)
def test_patients_are_derived_from_names(tmp_path, names, patients):
    for seed, name in enumerate(names.split()):
        scan, _, label = make_abdomen(seed)
        save_nifti(tmp_path / f"images/{name}.nii", scan)
        save_nifti(tmp_path / f"labels/{name}.nii", label)
    summary = inspect_dataset(tmp_path)
    split = Split(tmp_path, summary.layout, patient_pattern=summary.patient_pattern)
    assert {case["patient"] for case in split.cases("all")} == summary.patients
    assert (len(summary.patients), summary.modality) == (patients, "CT")  # though it has no air


def test_channels_in_one_file_in_colours_and_with_one_missing(tmp_path, download):
    for seed in range(2):
        scans, label = make_tumour(seed)
        save_nifti(tmp_path / f"4d/imagesTr/a{seed}.nii", np.stack(scans, -1))
        save_nifti(tmp_path / f"4d/labelsTr/a{seed}.nii", label)
    (tmp_path / "4d/dataset.json").write_text(json.dumps({"modality": dict(zip("0123", "DCBA", strict=True))}))
    summary = inspect_dataset(tmp_path / "4d")
    assert (summary.errors, summary.sequence_order, summary.layout["channels"]) == ([], list("dcba"), list("dcba"))
    assert inspect_dataset(download("busi")).layout == {
        "channels": [],
        "pictures": True,
        "colour": False,
        "dicom": False,
    }
    data = shutil.copytree(download("brats"), tmp_path / "brats", ignore=shutil.ignore_patterns("BraTS-*", "*02_t2.*"))
    (error,) = inspect_dataset(data).errors
    assert "its case has no t2 files" in error


def test_channels_are_never_ordered_by_guess_nor_two_raters_labels_merged(tmp_path):
    scans, label = make_tumour(0)
    for name in ("p1/a", "p1/b", "p2/c", "p2/d"):
        save_nifti(tmp_path / f"unlike/{name}.nii", scans[ord(name[-1]) - 97])
        save_nifti(tmp_path / f"unlike/{name[:2]}/seg.nii", label)
    assert "do not state which is which" in inspect_dataset(tmp_path / "unlike").errors[0]
    for name, voxels in {"a": scans[0], "a_mask": label, "a_seg": label}.items():
        save_nifti(tmp_path / f"twice/{name}.nii", voxels)
    assert "are labels of one scan" in inspect_dataset(tmp_path / "twice").errors[0]


def test_smoothed_masks_are_an_error(tmp_path):
    for name in ("a.png", "a_mask.png"):
        Image.linear_gradient("L").save(tmp_path / name)
    assert "its masks have 255 values" in inspect_dataset(tmp_path).errors[0]


def read_segs(paths, grid, labels):
    return LabelReader(labels).read_label_map(LabelSource(paths), grid).volume


def write_study(directory, seed, affine, names=HEART, **tags):
    scan, label = (np.asarray(image.dataobj) for image in make_phantom(seed))
    label = label * (np.arange(8) > 1).astype(np.uint8)  # A SEG leaves empty frames out.
    dicom.write_files(directory, dicom.make_slices(scan, affine, **tags))
    series = next(s for s in discover_series(iter_files(directory)).scans)
    renumbered = np.array([names.index(name) for name in HEART], np.uint8)[label]
    return write_dicom(directory, "contours", renumbered, series, "dicom-seg", names, "someone")[0], label


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_is_read_by_its_names_onto_any_axis_order(tmp_path, kind):
    path, label = write_study(
        tmp_path,
        0,
        make_oblique_affine(),
        [HEART[index] for index in (0, 3, 1, 2)],
        PatientSex="",
        SliceThickness=10,
        AccessionNumber="",
    )
    if kind != "BINARY":
        seg = hd.seg.segread(path)
        images = [image for image in map(pydicom.dcmread, sorted(tmp_path.iterdir())) if image.Modality == "MR"]
        pixels = seg.get_pixels_by_source_instance([image.SOPInstanceUID for image in images], combine_segments=True)
        described = [seg.get_segment_description(number) for number in (1, 2, 3)]
        hd.seg.Segmentation(images, pixels, kind, described, hd.UID(), 2, hd.UID(), 1, *"abcd").save_as(path)
    for orientation in ORIENTATIONS[::7]:
        expected = Volume(label, make_oblique_affine(), "scan").reorient_axes(orientation)
        np.testing.assert_array_equal(read_segs([path], expected.grid, HEART).voxels, expected.voxels)
    with assert_user_error("do not lie on the voxels"):
        read_segs([path], Volume(label, make_oblique_affine((1.1, 1.1, 10)), "scan").grid, HEART)
    with assert_user_error("has the structure left ventricle, and none that is named liver"):
        read_segs([path], expected.grid, ["background", "liver"])


def test_one_anonymous_id_for_all_is_no_patient(tmp_path):
    for seed in range(2):
        write_study(tmp_path / f"case{seed}", seed, np.diag([2.0, 2, 10, 1]), PatientID="ANONYMOUS")
    assert len(inspect_dataset(tmp_path).patients) == 2


def test_dicom_with_seg_or_nifti_labels_names_no_patient(tmp_path):
    affine = np.diag([2.0, 2, 10, 1])
    write_study(tmp_path / "Zelda/visit1", 0, affine)
    write_study(tmp_path / "Zelda/visit2", 1, affine, [HEART[index] for index in (0, 3, 1, 2)])
    for seed, (series, label) in enumerate([("b/study/dicom", "b/seg.nii"), ("c", "c/heart_mask.nii")], 2):
        path, mask = write_study(tmp_path / series, seed, affine, PatientID=f"other{seed}")
        path.unlink()
        save_nifti(tmp_path / label, mask * (seed == 2), affine)
    (tmp_path / "Zelda/broken.dcm").write_bytes(b"no")
    assert "has only values; state the order" in inspect_dataset(tmp_path).errors[0]
    summary = inspect_dataset(tmp_path, HEART[1:])
    assert (summary.errors, len(summary.statistics), len(summary.patients)) == ([], 4, 3)
    assert list(summary.labels.values()) == HEART[1:]
    text = (
        format_summary(summary)
        + plan_training(summary, 160, {}).format_table()
        + str([entry.case["case"] for entry in summary.statistics])
    )
    assert ".dcm: cannot be read" in text
    (tmp_path / "a.csv").write_text("image,label\nZelda/visit1,Zelda/visit1/contours_seg.dcm\nc,c/heart_mask.nii\n")
    listed = inspect_dataset(tmp_path / "a.csv", HEART[1:])
    assert (listed.errors, len(listed.patients)) == ([], 2)
    text += str([entry.case["case"] for entry in listed.statistics])
    assert not any(identifier in text.lower() for identifier in dicom.IDENTIFIERS)


@pytest.mark.parametrize(("cases", "satellites", "fraction"), [(30, 0, 0.25), (30, 1, 0), (29, 0, 0)])
def test_small_components_are_removed_only_if_many_labels_have_none(tmp_path, cases, satellites, fraction):
    for number in range(cases):
        label = np.zeros((24, 24, 4), np.uint8)
        label[2:10, 2:10], label[20:22, 20:22] = 1, number < satellites
        save_nifti(tmp_path / f"images/c{number}.nii", 100 * label + np.uint8(number))
        save_nifti(tmp_path / f"labels/c{number}.nii", label)
    assert plan_settings(tmp_path)["min_piece"] == fraction
