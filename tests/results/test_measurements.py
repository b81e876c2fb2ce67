"""The status, size and intensity of structures, and cardiac function."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from nibabel.orientations import apply_orientation, inv_ornt_aff

from medseg_networks.inference.quality import Quality
from medseg_networks.results.cardiac import find_coverage_fault, find_hearts
from medseg_networks.results.segmented import Segmented
from medseg_networks.results.views import rebuild_views
from tests.helpers import ORIENTATIONS, make_oblique_affine
from tests.results.helpers import make_size, read_rows, write_record

LABELS = ["background", "inside", "at border", "absent"]


def to_tensor(voxels, affine, orientation=None):
    if orientation is not None:
        affine = affine @ inv_ornt_aff(orientation, voxels.shape)
        voxels = apply_orientation(voxels, orientation)
    return MetaTensor(torch.tensor(voxels.copy())[None], affine=torch.tensor(affine))


def make_cavity(radii, size=32):
    distances = np.hypot(*(np.indices((size, size)) - size / 2))
    return np.array([distances < radius for radius in radii])


def make_heart_sizes(cavity_ml, right_ml=100.0, frame=1):
    volumes = {"left ventricle": cavity_ml, "right ventricle": right_ml, "myocardium": 100.0}
    return [make_size(structure, volume, frame) for structure, volume in volumes.items()]


def test_rows_equal_numpy_in_every_axis_order():
    random = np.random.default_rng(0)
    affine = make_oblique_affine()
    for index, orientation in enumerate(ORIENTATIONS):
        scan = random.integers(-1000, 3000, (7, 8, 9)).astype(np.int16)
        mask = np.pad(random.integers(0, 3, (5, 6, 7)), 1).astype(np.uint8)
        np.moveaxis(mask, index % 3, 0)[-(index % 2), 3, 3] = 2
        data = {"image": to_tensor(scan, affine, orientation), "pred": to_tensor(mask, affine)}
        inside, at_border, absent, union = Segmented(data, LABELS, {"union": [1, 2]}, "axial").sizes
        assert [row["status"] for row in (inside, at_border, union)] == ["ok", "truncated", "truncated"]
        assert {key: value for key, value in absent.items() if value} == {
            "frame": 1,
            "structure": "absent",
            "status": "not_found",
        }
        assert absent["volume_ml"] is None
        for row, values in ((inside, scan[mask == 1]), (union, scan[mask > 0])):
            expected = (len(values) * 1.4 * 1.4 * 10 / 1000, values.mean(), values.std())
            assert (row["volume_ml"], row["mean_intensity"], row["std_intensity"]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("confidences", "expected"),
    [((0.7, 0.9), []), ((0.69, 0.9), ["low confidence: inside"]), ((0.1, 0.0), ["low confidence: inside, at border"])],
)
def test_structures_with_low_confidence_are_flagged(confidences, expected):
    tensor = to_tensor(np.arange(3, dtype=np.uint8).reshape(3, 1, 1), np.eye(4))
    quality = Quality([{(1,): confidences[0], (2,): confidences[1], (3,): 0.0}])
    assert Segmented({"image": tensor, "pred": tensor, "quality": quality}, LABELS, None, "axial").flags == expected


def test_single_slice_has_an_area_and_is_not_truncated_by_its_thickness():
    mask = np.pad(np.ones((2, 3), np.uint8), 1)[..., None]
    tensor = to_tensor(mask, np.diag([0.5, 2, 7, 1]))
    row = Segmented({"image": tensor, "pred": tensor}, LABELS, None, "acquired").sizes[0]
    assert (row["area_mm2"], row["status"], "volume_ml" in row) == (6.0, "ok", False)


@pytest.mark.parametrize(
    ("radii", "spacing", "expected"),
    [
        ([0, 10, 10, 9, 8, 6, 4, 0], 10, ""),
        ([10, 10, 9, 9, 8, 6, 4], 10, ""),
        ([0, 6, 5, 4, 3, 0], 6, ""),
        ([10, 8, 5], 10, "the left ventricle is in only 3 slices"),
        ([10, 9, 7, 4], 20, "the slices are 20 mm apart"),
        ([0, 10, 10, 10, 9], 10, "the stack ends before the base"),
        ([10, 10, 10, 10, 9, 9], 10, "the stack ends before the apex"),
        ([9, 8, 6, 4, 0], 10, "the stack ends before the base"),
        ([10, 10, 0, 9, 8, 6, 4], 10, "the left ventricle is missing from a slice between its base and its apex"),
        ([0, 17, 14, 10, 8, 4], 10, "the left ventricle extends beyond the field of view"),
    ],
)
def test_coverage_of_a_stack(radii, spacing, expected):
    assert find_coverage_fault(make_cavity(radii), spacing) == expected
    assert find_coverage_fault(make_cavity(radii[::-1]), spacing) == expected


def test_cardiac_function_is_given_only_where_it_is_supported(tmp_path):
    cine = {"frames": 2, "heartbeat": True}
    write_record(tmp_path, "whole", make_heart_sizes(150.0) + make_heart_sizes(60.0, None, 2), **cine)
    write_record(tmp_path, "empty", make_heart_sizes(150.0) + make_heart_sizes(None, frame=2), **cine)
    write_record(tmp_path, "short_ED", make_heart_sizes(90.0), coverage_faults=["the stack ends before the apex"])
    write_record(tmp_path, "short_ES", make_heart_sizes(40.0), coverage_faults=[""])
    rebuild_views(tmp_path)
    (heart,) = read_rows(tmp_path / "cardiac.csv")
    assert (heart["case"], heart["lv_ef_percent"], heart["myocardial_mass_g"]) == ("whole", "60.0", "105.0")
    assert (heart["rv_esv_ml"], heart["rv_ef_percent"]) == ("", "")
    flags = [
        row["flags"].removeprefix("no cardiac function is given, as ") for row in read_rows(tmp_path / "cases.csv")
    ]
    assert flags == ["no left ventricle was found in frame 2", *["the stack ends before the apex"] * 2, ""]


def test_ventricle_that_is_larger_in_systole_has_no_ejection_fraction(tmp_path):
    sizes = make_heart_sizes(150.0, 100.0) + make_heart_sizes(60.0, 103.0, frame=2)
    (heart,) = find_hearts([write_record(tmp_path, "a", sizes, frames=2, heartbeat=True)])
    assert [heart.compute_function()[key] for key in ("lv_ef_percent", "rv_ef_percent")] == [60.0, None]


def test_phases_are_paired_by_directory_where_patients_share_file_names(tmp_path):
    files = {"heart_ED": "P01/heart_ED", "P02/heart_ED": "P02/heart_ED", "heart_ES": "P02/heart_ES"}
    records = [
        write_record(tmp_path, name, make_heart_sizes(99.0), input={"files": [file]}) for name, file in files.items()
    ]
    (heart,) = find_hearts(records)
    assert [phase.record["case"] for phase in heart.phases] == ["P02/heart_ED", "heart_ES"]
