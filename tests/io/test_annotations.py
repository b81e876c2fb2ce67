"""Reading each label format onto a scan's grid."""

import base64
from io import BytesIO

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from medseg_networks.io.annotations.drawing import subtract_runs
from medseg_networks.io.annotations.names import normalize_name
from medseg_networks.io.annotations.reader import LabelReader, find_common_grid
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.dicom.discovery import discover_series
from medseg_networks.io.masks import write_dicom
from medseg_networks.io.runs import from_bands, to_label_map
from medseg_networks.io.slides.masks import read_slide_label
from medseg_networks.io.volume import Grid, Volume
from tests import dicom
from tests.annotations import (
    AFFINE,
    CYST,
    IMAGE_SHAPE,
    LESION,
    LIVER,
    ORGANS,
    SHAPE,
    SPLEEN,
    TUMOUR,
    make_box,
    make_box_contours,
    make_coco_file,
    make_labelme_file,
    save_json,
    save_mask,
    save_rtstruct,
    save_slicer_file,
)
from tests.helpers import ORIENTATIONS, assert_user_error, make_oblique_affine
from tests.slides import make_square

LABELS = ["background", "liver", "spleen"]
IMAGE_LABELS = ["background", "lesion", "cyst"]
GRID = Grid(SHAPE, AFFINE, "the scan")
OBLIQUE = make_oblique_affine()


def read_label(path, labels=LABELS, grid=GRID, case=(), **options):
    return LabelReader(labels, **options).read_label_map(LabelSource.from_case({"label": path, **dict(case)}), grid)


def read_image_label(path, labels=IMAGE_LABELS, **case):
    return read_label(path, labels, None, case).volume.voxels[:, :, 0].T


def assert_read_in_any_axis_order(path, expected):
    for orientation in ORIENTATIONS[::5]:
        scan = Volume(expected, OBLIQUE, "the scan").reorient_axes(orientation)
        np.testing.assert_array_equal(read_label(path, grid=scan.grid).volume.voxels, scan.voxels)


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("kidney_left", "Left Kidney", True),
        ("leftKidney", "kidney-left", True),
        ("vertebrae_L1", "vertebrae_T1", False),
        ("rib 1 2", "rib 2 1", False),
        ("CD3+", "CD3-", False),
    ],
)
def test_names_match_whatever_their_case_and_word_order(first, second, is_equal):
    assert (normalize_name(first) == normalize_name(second)) == is_equal


@pytest.mark.parametrize("crop", [False, True])
def test_slicer_segments_are_read_by_name_and_extent(tmp_path, crop):
    segments = [("Spleen", SPLEEN, 0, 1), ("liver", LIVER, 0, 2)]
    assert_read_in_any_axis_order(save_slicer_file(tmp_path / "a.seg.nrrd", segments, OBLIQUE, crop), ORGANS)


@pytest.mark.parametrize("layer_count", [2, 3, 4])
def test_the_smaller_segment_takes_precedence_across_layers(tmp_path, layer_count):
    masks = {"tumour": TUMOUR, "liver": LIVER, "spleen": SPLEEN, "nécrose": make_box((9, 11), (13, 15), (5, 6))}
    segments = [(name, masks[name], layer, 1) for layer, name in enumerate(list(masks)[:layer_count])]
    path = save_slicer_file(tmp_path / "a.seg.nrrd", segments)
    counts = np.bincount(read_label(path, ["background", *masks]).volume.voxels.ravel())[1:].tolist()
    assert counts == {2: [48, 752], 3: [48, 752, 144], 4: [44, 752, 144, 4]}[layer_count]
    assert np.count_nonzero(read_label(path).volume.voxels == 1) == 800  # An unselected tumour does not hide the liver.


def test_an_absent_segment_is_unlabelled_and_an_empty_one_is_absent(tmp_path):
    absent = save_slicer_file(tmp_path / "a.seg.nrrd", [("liver", LIVER, 0, 1)])
    assert read_label(absent).labelled.tolist() == [True, True, False]
    assert read_label(absent, missing_structures="background").labelled.all()
    one_voxel = np.zeros((1, 1, 1), bool)
    empty = save_slicer_file(
        tmp_path / "b.seg.nrrd", [("liver", one_voxel, 0, 1), ("spleen", one_voxel, 0, 2)], np.eye(4)
    )
    assert read_label(empty).labelled.all()
    assert not read_label(empty).volume.voxels.any()


def test_placeholder_names_are_read_by_value_and_other_names_are_rejected(tmp_path):
    path = save_slicer_file(
        tmp_path / "a.seg.nrrd", [("Segment_1", LIVER, 0, 1), ("Segment_2", SPLEEN, 0, 2)], crop=True
    )
    np.testing.assert_array_equal(read_label(path).volume.voxels, ORGANS)
    save_slicer_file(path, [("kidney", LIVER, 0, 1), ("aorta", SPLEEN, 0, 2)])
    np.testing.assert_array_equal(read_label(path, ["background", "label 1", "label 2"]).volume.voxels, ORGANS)
    with assert_user_error("has the structure kidney, and none that is named liver or spleen"):
        read_label(path)


@pytest.mark.parametrize(
    "change",
    [
        np.diag([0.5, 0.5, 1, 1]),
        nib.affines.from_matvec(np.eye(3), [0.5, 0, 0]),
        nib.affines.from_matvec(np.eye(3), [20, 0, 0]),
    ],
)
def test_a_slicer_file_on_another_grid_is_rejected(tmp_path, change):
    with assert_user_error("do not lie on the voxels of the scan"):
        read_label(save_slicer_file(tmp_path / "a.seg.nrrd", [("liver", LIVER, 0, 1)], AFFINE @ change))


def test_two_cropped_files_have_a_common_grid(tmp_path):
    masks = {"liver": LIVER, "spleen": SPLEEN}
    paths = [save_slicer_file(tmp_path / f"{name}.nrrd", [(name, masks[name], 0, 1)], crop=True) for name in masks]
    grid = find_common_grid([LabelSource([path]) for path in paths])
    np.testing.assert_array_equal(read_label(paths, grid=grid).volume.voxels, ORGANS[6:26, 10:20, 2:10])


def test_a_background_segment_makes_the_label_scribbles(tmp_path):
    path = save_slicer_file(tmp_path / "a.seg.nrrd", [("liver", TUMOUR, 0, 1), ("Background", SPLEEN, 0, 2)])
    np.testing.assert_array_equal(read_label(path).volume.voxels, np.select([TUMOUR, SPLEEN], [1, 0], 255))


def test_rtstruct_contours_have_holes_and_points_are_no_structures(tmp_path):
    liver = make_box_contours((6, 16), (10, 20), range(2, 10)) + make_box_contours((8, 12), (12, 16), range(4, 7))
    contours = {"Liver": liver, "isocentre": [[(1, 1, 1)]], "spleen": []}
    path = save_rtstruct(tmp_path / "RS.dcm", contours, OBLIQUE)
    assert LabelSource([path]).list_names() == ["Liver"]
    assert_read_in_any_axis_order(path, (LIVER & ~TUMOUR).astype(np.uint8))
    for x_range, z_index in [((6, 16), 2.5), ((6, 16), 12), ((60, 70), 2)]:
        with assert_user_error("do not lie on the voxels"):
            read_label(save_rtstruct(path, {"liver": make_box_contours(x_range, (10, 20), [z_index])}))


@pytest.mark.parametrize("output_format", ["rtstruct", "dicom-seg"])
@pytest.mark.parametrize("depths", [[0, 2, 4, 6, 8, 10], [0, 2.5, 5, 7.5, 11.25, 16.25, 21.25, 26.25]])
def test_a_random_mask_reads_back_at_even_and_uneven_slice_positions(tmp_path, output_format, depths):
    files = dicom.make_stack(depths, RescaleSlope=1, RescaleIntercept=0)
    for file, thickness in zip(files, [2] * 6 if len(depths) == 6 else [2.5] * 4 + [5] * 4, strict=True):
        file.SliceThickness = thickness
    (series,) = discover_series(dicom.write_files(tmp_path / "scan", files)).scans
    _, slice_indices = np.unique([copies[0].position[2] for copies in series.phases[0]], return_inverse=True)
    mask = np.random.default_rng(0).integers(0, 3, (6, 4, len(depths)), np.uint8)[:, :, slice_indices]
    (path,) = write_dicom(tmp_path, "a", mask, series, output_format, LABELS, "model")
    label_map = LabelReader(LABELS).read_label_map(LabelSource([path]), Grid(series.shape, series.affine, "a"), series)
    np.testing.assert_array_equal(label_map.volume.voxels, mask)


def test_a_directory_has_one_file_for_each_structure_and_unselected_files_are_not_read(tmp_path):
    save_mask(tmp_path / "Liver.nii.gz", 255 * LIVER)
    save_mask(tmp_path / "ignore.nii.gz", TUMOUR)
    (tmp_path / "colon.nii.gz").write_bytes(b"damaged")
    label_map = read_label(tmp_path)
    np.testing.assert_array_equal(label_map.volume.voxels, np.select([TUMOUR, LIVER], [255, 1]))
    assert label_map.labelled.tolist() == [True, True, False]
    save_mask(tmp_path / "spleen.nii.gz", ORGANS)
    with assert_user_error("is the mask of the structure spleen, but has the values 1 and 2"):
        read_label(tmp_path)


def test_a_single_file_that_is_named_after_a_structure_labels_only_that(tmp_path):
    label_map = read_label(save_mask(tmp_path / "spleen.nii.gz", SPLEEN))
    np.testing.assert_array_equal(label_map.volume.voxels, 2 * SPLEEN)
    assert label_map.labelled.tolist() == [True, False, True]


def test_the_label_table_in_a_nifti_header_names_the_values(tmp_path):
    image = nib.Nifti1Image(np.select([TUMOUR, LIVER, SPLEEN], [9, 5, 1]).astype(np.uint8), AFFINE)
    entries = "".join(
        f'<Label Key="{key}"><![CDATA[{name}]]></Label>' for key, name in {1: "spleen", 5: "liver", 9: "vein"}.items()
    )
    table = f'<?xml version="1.0"?> <CaretExtension><LabelTable>{entries}</LabelTable></CaretExtension>'
    image.header.extensions.append(nib.nifti1.Nifti1Extension(0, table.encode()))
    image.to_filename(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(read_label(tmp_path / "a.nii.gz").volume.voxels, ORGANS * ~TUMOUR)


@pytest.mark.parametrize("declared", [["Spleen"], ["2"]])
def test_only_the_declared_structures_are_labelled(tmp_path, declared):
    label_map = read_label(path := save_mask(tmp_path / "a.nii", ORGANS), case={"labelled_structures": declared})
    np.testing.assert_array_equal(label_map.volume.voxels, 2 * SPLEEN)
    assert label_map.labelled.tolist() == [True, False, True]
    with assert_user_error("must be among liver, spleen, got splen"):
        read_label(path, case={"labelled_structures": ["splen"]})


@pytest.mark.parametrize(("axis", "slices"), [(2, "4; 6 - 7"), (2, "nonempty"), (0, "nonempty"), (1, "nonempty")])
def test_slices_that_are_not_labelled_are_ignored(tmp_path, axis, slices):
    indices = [[7, 9, 21], [12, 14, 15], [4, 6, 7]][axis]
    is_labelled = np.isin(np.indices(SHAPE)[axis], indices)
    label_map = read_label(save_mask(tmp_path / "a.nii", ORGANS * is_labelled), case={"labelled_slices": slices})
    np.testing.assert_array_equal(label_map.volume.voxels, np.where(is_labelled, ORGANS, 255))


@pytest.mark.parametrize(
    ("slices", "message"), [("12", "between 0 and 11"), ("04-Jun", "indices such as"), ("0", "but slice 2 is not")]
)
def test_invalid_slices_are_rejected(tmp_path, slices, message):
    with assert_user_error(message):
        read_label(save_mask(tmp_path / "a.nii", ORGANS), case={"labelled_slices": slices})


def test_labelme_shapes_are_rasterized_at_pixel_centres(tmp_path):
    lesion = ("lesion", "polygon", [[8, 10], [28, 10], [28, 30], [8, 30]])
    shapes = [lesion, ("Cyst", "rectangle", [[56, 44], [36, 34]]), ("ruler", "line", [[0, 0], [9, 9]])]
    path = save_json(tmp_path / "a.json", make_labelme_file(shapes))
    np.testing.assert_array_equal(read_image_label(path), LESION + 2 * CYST)

    shapes = [lesion, ("_background_", "circle", [[18, 20], [18, 25]]), ("__ignore__", "mask", [[36, 34], [55, 43]])]
    content = make_labelme_file(shapes)
    Image.fromarray(np.ones((10, 20), np.uint8)).save(bitmap := BytesIO(), "PNG")
    content["shapes"][2]["mask"] = base64.b64encode(bitmap.getvalue()).decode()
    rows, columns = np.indices(IMAGE_SHAPE) + 0.5
    expected = (LESION & (np.hypot(columns - 18, rows - 20) > 5)) + 255 * CYST
    np.testing.assert_array_equal(read_image_label(save_json(tmp_path / "b.json", content)), expected)
    with assert_user_error("has polygons of the class lesion; classify them as cyst"):
        read_image_label(path, ["background", "cyst"])


def test_coco_polygons_and_both_run_length_encodings_are_read(tmp_path):
    noise = np.random.default_rng(0).random(IMAGE_SHAPE) < 0.1
    compressed = coco_mask.encode(np.asfortranarray(noise, np.uint8))
    changes = np.flatnonzero(np.diff(noise.T.ravel(), prepend=False))
    for index, counts in enumerate([compressed["counts"].decode(), np.diff([0, *changes, noise.size]).tolist()]):
        segmentations = {"lesion": [[8, 10, 28, 10, 28, 30, 8, 30]], "cyst": {"size": IMAGE_SHAPE, "counts": counts}}
        path = save_json(tmp_path / f"{index}.json", make_coco_file(["x\\a.png", "y/a.png"], segmentations))
        np.testing.assert_array_equal(read_image_label(path, image="data/x/a.png"), np.select([noise, LESION], [2, 1]))
    with assert_user_error("has 2 entries for the image"):
        read_image_label(path, image="z/a.png")


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], "has only a bounding box"),
        ({"size": IMAGE_SHAPE, "counts": [5, 5]}, "do not add up"),
        ({"size": [4, 4], "counts": [8, 8]}, "has the size"),
        ([[1, 2, 3]], "is not GeoJSON, LabelMe or COCO"),
    ],
)
def test_invalid_coco_annotations_are_rejected(tmp_path, segmentation, message):
    with assert_user_error(message):
        read_image_label(
            save_json(tmp_path / "a.json", make_coco_file(["a.png"], {"cyst": segmentation})), image="a.png"
        )


def test_only_the_classified_annotations_of_a_qupath_export_are_labels(tmp_path):
    cell = make_square("Tumor: Positive", 40, 2, 3)
    cell["properties"]["objectType"] = "cell"
    point = {**make_square("Tumor", 0, 0, 1), "geometry": {"type": "MultiPoint", "coordinates": [[1, 1]]}}
    features = [make_square("Stroma", 0, 0, 40), make_square("Tumor", 8, 10, 20), make_square("Ignore*", 50, 30, 10)]
    features += [make_square("Region*", 0, 0, 48), make_square("", 0, 0, 45), cell, point]
    path = save_json(tmp_path / "a.geojson", {"type": "FeatureCollection", "features": features})
    label = read_slide_label(path, tmp_path / "a.svs", IMAGE_SHAPE, LabelReader(["background", "tumor", "stroma"]))
    assert np.bincount(label.rasterize(IMAGE_SHAPE).ravel())[[1, 2, 255]].tolist() == [400, 1200, 100]
    assert len(label.notes) == 5


@pytest.mark.parametrize("seed", range(5))
def test_runs_are_subtracted_as_masks_are(seed):
    first, second = np.random.default_rng(seed).random((2, 9, 7)) < 0.2 + 0.15 * seed
    runs = [from_bands(mask.shape, [mask.astype(np.uint8)])[1] for mask in (first, second)]
    np.testing.assert_array_equal(to_label_map([subtract_runs(*runs)], first.shape), first & ~second)
