"""Dividing an export into scans, and placing their slices in space and time."""

import shutil

import numpy as np
import pytest
from pydicom import uid

from medseg_networks.io.dicom.pixels import read_series
from tests import dicom
from tests.helpers import assert_user_error
from tests.io.dicom_checks import AFFINE, CINE_VOXELS, VOXELS, assert_reads, discover_directory, read_only_scan


def list_slice_values(directory):
    """Return each scan's first depth, slice spacing and slice values."""
    inventory = discover_directory(directory)
    assert not inventory.failed
    volumes = map(read_series, inventory.scans)
    return sorted((volume.affine[2, 3], volume.affine[2, 2], volume.voxels[0, 0].tolist()) for volume in volumes)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_pacs_export(tmp_path, zipped):
    root = tmp_path / "export"
    ct = {"modality": "CT", "affine": AFFINE}
    spread = dicom.make_slices(VOXELS, **ct)
    dicom.write_files(root / "S1/A", spread[:3])
    dicom.write_files(root / "S1/B", spread[3:])
    index = dicom.make_slices(VOXELS[:, :, :1], np.eye(4), "CT", SeriesInstanceUID="1.2.3")
    dicom.write_files(root / "S1/A", dicom.make_slices(VOXELS // 2, **ct, SeriesInstanceUID="1.2.3") + index, seed=1)
    others = [
        *dicom.make_slices(VOXELS[:, :, :1], **ct, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
        *dicom.make_slices(VOXELS[:, :, :1], **ct),
        *dicom.make_slices(VOXELS, AFFINE, "MR"),
        dicom.make_image(VOXELS[:, :, 0], "CT", SOPClassUID=uid.SecondaryCaptureImageStorage),
        report := dicom.make_image(VOXELS[:, :, 0], "CT", SOPClassUID=uid.XRayRadiationDoseSRStorage, Modality="SR"),
        listing := dicom.make_image(
            VOXELS[:, :, 0], "CT", SOPClassUID=uid.MediaStorageDirectoryStorage, DirectoryRecordSequence=[]
        ),
    ]
    del report[0x00280000:], listing[0x00080020:]
    dicom.write_files(root, others)
    (root / "viewer.exe").write_bytes(b"MZ" * 100)
    if zipped:
        shutil.make_archive(tmp_path / "zip/export", "zip", root)
    inventory = discover_directory(tmp_path / ("zip" if zipped else "export"), "CT")
    volumes = sorted((read_series(scan).voxels for scan in inventory.scans), key=np.max)
    np.testing.assert_array_equal(volumes, [VOXELS // 2, VOXELS])
    assert not inventory.failed
    assert sorted(reason.reason for reason in inventory.skipped) == [
        "it holds no image",
        "it is MR, and this bundle is for CT",
        "it is a scout",
        "it is a screenshot, such as a dose report",
        "it is a single slice, and its study has a stack; --series selects it",
    ]


@pytest.mark.parametrize(
    "form", ["one series", "a series a slice", "enhanced", "an enhanced file a slice", "a directory a phase"]
)
def test_a_cine_is_grouped_by_phase_and_position(tmp_path, form):
    files = dicom.make_cine(CINE_VOXELS, AFFINE, series_per_slice=form == "a series a slice")
    if form == "a directory a phase":
        for phase in range(3):
            dicom.write_files(tmp_path / str(phase), files[5 * phase : 5 * phase + 5])
    else:
        joined = {"enhanced": [files[::-1]], "an enhanced file a slice": [files[k::5] for k in range(5)]}
        dicom.write_files(tmp_path, [*map(dicom.make_enhanced_file, joined[form])] if form in joined else files)
    dicom.write_files(tmp_path / "long axis", dicom.make_cine(CINE_VOXELS[:, :, :1], np.eye(4)))
    dicom.write_files(tmp_path / "survey", dicom.make_slices(VOXELS, np.eye(4)))
    assert assert_reads(tmp_path, CINE_VOXELS).frames == 3
    assert discover_directory(tmp_path).scans[0].heartbeat


def test_phases_whose_times_were_removed_follow_their_numbers(tmp_path):
    files = dicom.make_cine(CINE_VOXELS, AFFINE)
    for number, file in enumerate(files):
        file.TriggerTime = None
        file.InstanceNumber = number
        file.save_as(tmp_path / str(99 - number), enforce_file_format=True)
    assert "no times" in assert_reads(tmp_path, CINE_VOXELS).notes[0]
    assert not discover_directory(tmp_path).scans[0].heartbeat


def test_a_cine_that_lacks_an_image_is_rejected(tmp_path):
    dicom.write_files(tmp_path, dicom.make_cine(CINE_VOXELS, AFFINE)[:-1])
    assert "from 2 to 3 images each" in discover_directory(tmp_path).failed[0].reason


def test_the_phases_of_a_ct_are_no_heartbeat(tmp_path):
    shared = {"modality": "CT", "SeriesInstanceUID": "1.2.3"}
    dicom.write_files(
        tmp_path,
        [f for n in range(3) for f in dicom.make_slices(CINE_VOXELS[..., n], AFFINE, **shared, AcquisitionNumber=n)],
    )
    assert_reads(tmp_path, CINE_VOXELS)
    assert not discover_directory(tmp_path).scans[0].heartbeat


@pytest.mark.parametrize(
    ("attribute", "values", "is_heartbeat"),
    [
        ("TriggerTime", [0, 400, 800], True),
        ("TriggerTime", [0, 60_000, 120_000], False),
        ("AcquisitionTime", ["101500", "101500.4", "101500.8"], True),
        ("AcquisitionTime", ["101500", "101510", "101520"], False),
        ("InversionTime", [100, 180, 260], False),
    ],
)
def test_triggered_phases_are_a_heartbeat_only_within_one_cycle(tmp_path, attribute, values, is_heartbeat):
    files = dicom.make_cine(CINE_VOXELS, AFFINE)
    for index, file in enumerate(files):
        setattr(file, attribute, values[index // 5])
    dicom.write_files(tmp_path, files)
    assert_reads(tmp_path, CINE_VOXELS)
    assert discover_directory(tmp_path).scans[0].heartbeat == is_heartbeat


@pytest.mark.parametrize("cardiac_phase_count", [None, 3])
def test_temporal_positions_alone_are_no_heartbeat_and_displace_no_still_series(tmp_path, cardiac_phase_count):
    for phase in range(3):
        attributes = {"TemporalPositionIdentifier": phase + 1, "CardiacNumberOfImages": cardiac_phase_count}
        dicom.write_files(tmp_path, dicom.make_stack([0, 5, 10], "MR", **attributes), seed=phase)
    dicom.write_files(tmp_path / "t2", dicom.make_slices(VOXELS, AFFINE))
    scans = [(len(scan.phases), scan.heartbeat) for scan in discover_directory(tmp_path).scans]
    assert scans == ([(3, True)] if cardiac_phase_count else [(3, False), (1, False)])


@pytest.mark.parametrize("second_depths", [[2.5, 7.5, 12.5, 17.5], [10, 15, 20, 25, 30], [5, 10, 15]])
@pytest.mark.parametrize("marker", ["number", "time", "a number for each slice"])
def test_overlapping_acquisitions_of_one_series_are_separate_scans(tmp_path, second_depths, marker):
    acquisitions = [dicom.make_stack([0, 5, 10, 15]), dicom.make_stack(second_depths, first_value=100)]
    for number, files in enumerate(acquisitions):
        for index, file in enumerate(files):
            if marker == "time":
                file.AcquisitionTime = f"101{number}0{index}"
            else:
                file.AcquisitionNumber = 10 * number + index * (marker != "number")
    dicom.write_files(tmp_path, [*acquisitions[0], *acquisitions[1]])
    second = (second_depths[0], 5, [100 + index for index in range(len(second_depths))])
    assert list_slice_values(tmp_path) == [(0, 5, [0, 1, 2, 3]), second]
    assert len({scan.identity for scan in discover_directory(tmp_path).scans}) == 2


@pytest.mark.parametrize(("modality", "numbers"), [("CT", [1, 1, 1, 2, 2, 2]), ("MR", [1, 2, 1, 2, 1, 2])])
def test_consecutive_acquisitions_and_interleaved_mr_slices_are_one_volume(tmp_path, modality, numbers):
    files = dicom.make_stack(range(0, 30, 5), modality, SliceThickness=5)
    dicom.write_files(
        tmp_path, [dicom.copy_with_values(file, AcquisitionNumber=n) for file, n in zip(files, numbers, strict=True)]
    )
    assert list_slice_values(tmp_path) == [(0, 5, [0, 1, 2, 3, 4, 5])]


def make_uneven_stack(seed):
    """Return the files and depths of two or three contiguous blocks, each with its own slice thickness."""
    random = np.random.default_rng(seed)
    blocks = random.choice([1, 1.25, 2.5, 3, 5, 7], random.integers(2, 4), replace=False)
    thicknesses = np.repeat(blocks, random.integers(6, 10, len(blocks)))
    depths = np.cumsum(thicknesses) - thicknesses / 2
    files = dicom.make_stack(depths)
    for file, thickness in zip(files, thicknesses, strict=True):
        file.SliceThickness = thickness
    return files, depths


@pytest.mark.parametrize("seed", range(8))
def test_after_a_change_of_thickness_every_slice_is_at_its_true_position(tmp_path, seed):
    files, depths = make_uneven_stack(seed)
    dicom.write_files(tmp_path, files, seed)
    volume = read_only_scan(tmp_path)
    planes = ((depths - volume.affine[2, 3]) / volume.affine[2, 2]).round().astype(int)
    assert volume.voxels[0, 0, planes].tolist() == list(range(len(depths)))
    assert (planes[0], planes[-1]) == (0, volume.voxels.shape[2] - 1)
    assert "resampled" in volume.notes[0]


@pytest.mark.parametrize("is_numbered", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_a_slice_that_is_missing_from_an_uneven_stack_is_named(tmp_path, seed, is_numbered):
    files, depths = make_uneven_stack(seed)
    missing = [2, len(files) - 3][seed % 2]
    kept = [index for index in range(len(files)) if index != missing]
    dicom.write_files(tmp_path, [files[index] for index in kept], seed, kept if is_numbered else None)
    (failure,) = discover_directory(tmp_path).failed
    assert f"between those at {depths[missing - 1]:.1f} and {depths[missing + 1]:.1f} mm" in failure.reason


@pytest.mark.parametrize(
    ("depths", "numbers", "is_complete"),
    [
        ([0, 5, 10, 15, 25, 35, 45], range(7), True),
        ([0, 5, 10, 15, 25, 35, 45], [0, 1, 2, 3, 5, 7, 9], False),
        ([0, 5, 9, 15, 20, 27, 32], range(7), True),
        ([0, 5, 10, 20, 25, 30], range(6), False),
        ([0, 5, 10, 20, 35, 40, 45, 50], None, False),
        ([0, 5, 10, 200, 205, 210], range(6), False),
    ],
)
def test_a_change_of_spacing_is_distinguished_from_missing_slices(tmp_path, depths, numbers, is_complete):
    dicom.write_files(tmp_path, dicom.make_stack(depths, SliceThickness=5), numbers=numbers)
    inventory = discover_directory(tmp_path)
    assert (len(inventory.scans), len(inventory.failed)) == (is_complete, not is_complete)


@pytest.mark.parametrize("modality", ["CT", "MR"])
@pytest.mark.parametrize(
    "keywords",
    [["SeriesInstanceUID"], ["FrameOfReferenceUID"], ["SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"]],
)
def test_slices_with_a_uid_each_are_joined_by_series_number(tmp_path, modality, keywords):
    for number in (1, 2):
        files = dicom.make_stack(
            [0, 5, 10], modality, 10 * number, SeriesNumber=number, SeriesInstanceUID=f"1.{number}"
        )
        for file in files:
            file.update({keyword: uid.generate_uid() for keyword in keywords})
        dicom.write_files(tmp_path, files, seed=number)
    assert list_slice_values(tmp_path) == [(0, 5, [10, 11, 12]), (0, 5, [20, 21, 22])]


def test_unrelated_single_slices_are_not_joined(tmp_path):
    files = dicom.make_stack([0, 5, 10], PatientID="")
    for index, file in enumerate(files):
        file.update({"SeriesInstanceUID": uid.generate_uid(), "StudyInstanceUID": uid.generate_uid()})
        file.ImagePositionPatient[0] = 7 * index**2
    dicom.write_files(tmp_path, files)
    assert [scan.shape[2] for scan in discover_directory(tmp_path).scans] == [1, 1, 1]


@pytest.mark.parametrize(
    ("series", "expected"),
    [(2, ["2"]), ("2, 12", ["2", "12"]), ("VENOUS", ["12"]), (["art*5mm", 7], ["2", "7"]), ("1.12", ["12"]), (5, [])],
)
def test_series_are_selected_by_number_description_or_uid(tmp_path, series, expected):
    for number, description, depths in [(2, "Arterial 5mm", [0, 5]), (7, "Bolus", [0]), (12, "Venous 2", [0, 2])]:
        attributes = {"SeriesNumber": number, "SeriesDescription": description, "SeriesInstanceUID": f"1.{number}"}
        dicom.write_files(tmp_path, dicom.make_stack(depths, **attributes), seed=number)
    inventory = discover_directory(tmp_path, series=series)
    assert sorted((scan.first.series_number for scan in inventory.scans), key=int) == expected
    assert [skipped.reason for skipped in inventory.skipped] == ["it is not selected by --series"] * (3 - len(expected))


@pytest.mark.parametrize("options", [{"series": True}, {"series": []}, {"name_by": "patient"}])
def test_invalid_options_are_rejected(tmp_path, options):
    with assert_user_error(f"{next(iter(options))} must be"):
        discover_directory(tmp_path, **options)
