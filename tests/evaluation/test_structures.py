"""Structures are matched by name or by a map, in the forms that tools write, and partial labels count partly."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from medseg_networks import Scoring
from medseg_networks.bundle.evaluate import evaluate_directories
from medseg_networks.datasets.case import Case
from medseg_networks.evaluation.pairs import Pair
from medseg_networks.evaluation.surfaces import compute_hd95, compute_surface_dice
from medseg_networks.io.masks import SIGNATURE
from medseg_networks.io.raster import write_raster_mask
from tests.helpers import assert_user_error, run_cli, save_nifti

# TotalSegmentator's name and value, and BTCV's value, for each structure.
ORGANS = {
    "spleen": (1, 1),
    "kidney_right": (2, 2),
    "kidney_left": (3, 3),
    "liver": (5, 6),
    "aorta": (52, 8),
    "colon": (20, 13),
}
SCORED = {"aorta": 0.8, "left kidney": 0.8, "right kidney": 0.8, "liver": 0.8, "spleen": 0.8}


def make_rows(values, length=6):
    """Return a label map in which row i has `length` voxels of `values[i]`."""
    voxels = np.zeros((8, 8, 3), np.uint8 if max(values) < 256 else np.uint16)
    voxels[: len(values), :length, 1] = np.array(values)[:, None]
    return voxels


def write_label_table(path, voxels, names):
    entries = "".join(f'<Label Key="{value}" Red="1"><![CDATA[{name}]]></Label>\n' for value, name in names.items())
    image = nib.load(save_nifti(path, voxels))
    xml = (
        f'<?xml version="1.0" encoding="UTF-8"?> <CaretExtension><LabelTable>{entries}</LabelTable></CaretExtension>\n '
    )
    image = nib.Nifti1Image(voxels, image.affine)
    image.header.extensions.append(nib.nifti1.Nifti1Extension(0, xml.encode()))
    image.to_filename(path)
    return path


def write_total_segmentator(path, form, length=4):
    voxels = make_rows([value for value, _ in ORGANS.values()], length)
    if form == "multi-label":
        return write_label_table(
            path.with_suffix(".nii.gz"), voxels, {value: name for name, (value, _) in ORGANS.items()}
        )
    for name, (value, _) in ORGANS.items():
        save_nifti(path / f"{name}.nii.gz", (voxels == value).astype(np.uint8))
    return path


def write_segmentation(path, voxels, names):
    image = sitk.GetImageFromArray(voxels.T)
    for index, (value, name) in enumerate(names.items()):
        for key, text in {"Name": name, "LabelValue": str(value), "Layer": "0"}.items():
            image.SetMetaData(f"Segment{index}_{key}", text)
    sitk.WriteImage(image, path)
    return path


def get_dice(metrics):
    return {name: pytest.approx(row["dice"]["mean"]) for name, row in metrics["summary"]["structures"].items()}


@pytest.fixture
def btcv(tmp_path):
    for number in ("0001", "0002"):
        save_nifti(tmp_path / f"btcv/label/label{number}.nii.gz", make_rows([value for _, value in ORGANS.values()]))
    return tmp_path / "btcv"


@pytest.mark.parametrize(
    ("form", "template"),
    [("multi-label", "{}"), ("multi-label", "{}/segmentations"), ("files", "{}"), ("files", "{}/segmentations")],
)
def test_scores_total_segmentator_against_btcv_by_name(btcv, tmp_path, form, template):
    for name in ("img0001", "img0002"):
        write_total_segmentator(tmp_path / "masks" / template.format(name), form)
    metrics = evaluate_directories(tmp_path / "masks", btcv, tmp_path / "out")
    assert get_dice(metrics) == SCORED
    assert metrics["summary"]["cases"] == 2
    assert metrics["structures_without_prediction"] == ["gallbladder", "pancreas", "stomach"]


@pytest.mark.parametrize("form", ["multi-label", "files"])
def test_scores_one_total_segmentator_result_as_prediction_and_as_label(btcv, tmp_path, form):
    path = write_total_segmentator(tmp_path / "result", form)
    assert get_dice(evaluate_directories(path, btcv / "label/label0001.nii.gz", tmp_path / "first")) == SCORED
    mask = save_nifti(tmp_path / "mask.nii.gz", make_rows([7, 4, 3, 5, 1, 2]))
    metrics = evaluate_directories(mask, path, tmp_path / "second", "rlunet_synapse")
    assert SCORED | dict.fromkeys(("gallbladder", "pancreas", "stomach")) == get_dice(metrics)
    assert metrics["cases"][0]["structures"]["gallbladder"]["status"] == "unlabelled"


@pytest.mark.parametrize("has_scans", [False, True])
def test_scores_two_directories_with_a_file_for_each_structure(tmp_path, has_scans):
    for name in ("p1", "p2"):
        write_total_segmentator(tmp_path / "masks" / name, "files")
        write_total_segmentator(tmp_path / "data" / name / "segmentations", "files", length=6)
        if has_scans:
            save_nifti(tmp_path / "data" / name / "ct.nii.gz", make_rows([100, 200]).astype(np.int16))
    (tmp_path / "data/p2/segmentations/liver.nii.gz").unlink()
    (tmp_path / "masks/p2/spleen.nii.gz").unlink()
    metrics = evaluate_directories(tmp_path / "masks", tmp_path / "data", tmp_path / "out")
    assert dict.fromkeys(ORGANS, 0.8) | {"spleen": 0.4} == get_dice(metrics)
    assert metrics["summary"]["patients"] == 2
    assert (metrics["summary"]["mean"]["unlabelled"], metrics["summary"]["mean"]["missed"]) == (1, 1)


def test_requires_a_map_if_only_one_side_has_names(tmp_path):
    path = write_total_segmentator(tmp_path / "result", "multi-label")
    label = save_nifti(tmp_path / "label.nii.gz", make_rows([9, 300, 300, 5, 7]))
    with assert_user_error("predictions name their structures .* --label-map"):
        evaluate_directories(path, label, tmp_path / "out")
    maps = ("--label-map", "9=Spleen, 300=kidneys", "--prediction-map", "kidney_left=kidneys,kidney_right=kidneys")
    assert run_cli("evaluate", path, label, "--output", tmp_path / "out", *maps).returncode == 0
    assert get_dice(json.loads((tmp_path / "out/metrics.json").read_bytes())) == {"Spleen": 0.8, "kidneys": 0.8}
    by_value = get_dice(evaluate_directories(path, label, tmp_path / "values", "none"))
    assert (by_value["label 5"], by_value["label 300"]) == (0.8, 0)


@pytest.mark.parametrize("content", [{"5": "liver", "52": "aorta"}, {"labels": {"liver": 5, "aorta": 52}}])
def test_maps_unnamed_predictions_from_a_file(btcv, tmp_path, content):
    save_nifti(tmp_path / "masks/img0001.nii.gz", make_rows([value for value, _ in ORGANS.values()], 4))
    (tmp_path / "map.json").write_text(json.dumps(content))
    options = {"prediction_map": str(tmp_path / "map.json")}
    assert get_dice(evaluate_directories(tmp_path / "masks", btcv, tmp_path / "a", **options)) == {
        "aorta": 0.8,
        "liver": 0.8,
    }
    selected = evaluate_directories(tmp_path / "masks", btcv, tmp_path / "b", structures=["Liver", "spleen"], **options)
    assert get_dice(selected) == {"liver": 0.8, "spleen": 0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction_map": "5"}, "--prediction-map must be distinct entries"),
        ({"label_map": "5=a,5=b"}, "--label-map must be distinct entries"),
        ({"label_map": "missing.json"}, "missing.json: is no map for --label-map"),
        ({"prediction_map": "5=hepar"}, "have the structures hepar, and none of aorta"),
        ({"structures": ["lung"]}, "--structures must be among aorta.*got lung"),
    ],
)
def test_rejects_invalid_maps_and_structures(btcv, tmp_path, options, message):
    save_nifti(tmp_path / "masks/img0001.nii.gz", make_rows([5]))
    with assert_user_error(message):
        evaluate_directories(tmp_path / "masks", btcv, tmp_path / "out", **options)


def test_rejects_unnamed_masks_that_have_no_value_in_common(evaluate_bars):
    with assert_user_error("no structure is in both a label and its prediction"):
        evaluate_bars({"a": make_rows([5, 6])}, {"a": make_rows([1, 2])})


def test_matches_slicer_segments_whose_values_differ(tmp_path):
    first = write_segmentation(tmp_path / "p1.seg.nrrd", make_rows([1, 1, 2]), {1: "liver", 2: "spleen"})
    second = write_segmentation(tmp_path / "p3.seg.nrrd", make_rows([2, 2, 1])[:4], {2: "liver", 1: "spleen"})
    metrics = evaluate_directories(first, second, tmp_path / "out")
    assert get_dice(metrics) == {"liver": 1, "spleen": 1}
    assert metrics["summary"]["mean"]["hd95"]["mean"] == 0


def test_skips_the_ignore_label_and_scores_the_regions_of_dataset_json(tmp_path):
    label = make_rows([1, 2])
    label[:, 3:] = 3
    save_nifti(tmp_path / "data/imagesTr/p1_0000.nii.gz", make_rows([100, 200]).astype(np.int16))
    save_nifti(tmp_path / "data/labelsTr/p1.nii.gz", label)
    declaration = {"background": 0, "liver": [1, 2], "tumour": 2, "ignore": 3}
    (tmp_path / "data/dataset.json").write_text(json.dumps({"labels": declaration, "regions_class_order": [1, 2]}))
    save_nifti(tmp_path / "masks/p1.nii.gz", make_rows([1, 2], 8))
    metrics = evaluate_directories(tmp_path / "masks", tmp_path / "data", tmp_path / "out")
    assert get_dice(metrics) == {"liver": 1, "tumour": 1}
    assert metrics["cases"][0]["structures"]["liver"]["predicted_voxels"] == 6
    assert metrics["summary"]["mean"]["hd95"]["mean"] == 0


def test_a_boundary_with_ignored_voxels_is_no_surface():
    ignored = np.ones((14, 14, 9), bool)
    ignored[:, :, 3:6] = False
    first, second = np.zeros((2, *ignored.shape), bool)
    first[3:11, 3:11] = second[5:9, 5:9] = True
    first &= ~ignored
    second &= ~ignored
    assert compute_surface_dice(first, second, np.eye(3), 1) > 0.2
    assert compute_surface_dice(first, second, np.eye(3), 1, ignored) == 0
    assert compute_hd95(first, second, np.eye(3), ignored) == compute_hd95(first[..., 4], second[..., 4], np.eye(2))
    assert np.isnan(compute_hd95(first, second, np.eye(3), ~first))


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize("bundle", ["", "rlunet_acdc"])
def test_takes_a_list_with_its_patients_and_labelled_structures(tmp_path, suffix, bundle):
    rows = []
    for name, labelled in (("a", ""), ("b", "1")):
        save_nifti(tmp_path / f"data/{name}.nii.gz", make_rows([100, 200]).astype(np.int16))
        save_nifti(tmp_path / f"data/drawn{len(rows)}.nii.gz", make_rows([1] if labelled else [1, 2]))
        save_nifti(tmp_path / f"masks/{name}_seg.nii.gz", make_rows([1, 2], 4))
        rows.append(
            {
                "image": f"{name}.nii.gz",
                "label": f"drawn{len(rows)}.nii.gz",
                "patient": "P",
                "labelled_structures": labelled,
            }
        )
    text = "\n".join(",".join(line) for line in [rows[0], *(row.values() for row in rows)])
    (tmp_path / f"data/list.{suffix}").write_text(text if suffix == "csv" else json.dumps({"test": rows}))
    metrics = evaluate_directories(tmp_path / "masks", tmp_path / f"data/list.{suffix}", tmp_path / "out", bundle)
    assert list(get_dice(metrics).values())[:2] == [0.8, 0.8]
    assert (metrics["summary"]["cases"], metrics["summary"]["patients"]) == (2, 1)


def save_image(path, pixels):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)
    return path


def test_decodes_colour_labels_by_a_map_or_a_scheme(tmp_path):
    indices = make_rows([1, 2])[:, :, 1]
    label = save_image(tmp_path / "labels/a.png", np.array([(0, 0, 0), (255, 0, 0), (0, 130, 0)])[indices])
    mask = save_image(tmp_path / "masks/a.png", indices)
    with assert_user_error("no structure is in both"):
        evaluate_directories(mask, label, tmp_path / "out")
    maps = {"label_map": "#ff0000=lesion,#008200=cyst", "prediction_map": "1=lesion,2=cyst"}
    assert get_dice(evaluate_directories(mask, label, tmp_path / "out", **maps)) == {"lesion": 1, "cyst": 1}

    write_raster_mask(mask, indices.T[..., None], SIGNATURE)  # Its palette has other colours.
    schemes = {"data": {"values": {"#ff0000": 1, "#008200": 2}}}
    scoring = Scoring(["background", "lesion", "cyst"], label_schemes=schemes, label_scheme="data")
    for prediction in (mask, label):
        scores = scoring.score_pair(Pair(Case("a", label=str(label)), str(prediction))).scores
        assert [score.dice for score in scores.values()] == [1, 1]


def test_ignores_a_void_border_under_a_white_prediction(tmp_path):
    label = save_image(tmp_path / "labels/a.png", make_rows([1, 1, 255])[:, :, 1])
    mask = save_image(tmp_path / "masks/a.png", make_rows([255, 255, 255])[:, :, 1])
    assert get_dice(evaluate_directories(mask, label, tmp_path / "out")) == {"label 1": 1}


def test_ignores_the_ignored_regions_of_a_slide(tmp_path):
    def write_squares(path, squares):
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [[[x, 0], [x + 9, 0], [x + 9, 9], [x, 9], [x, 0]]]},
                "properties": {"classification": {"name": name}},
            }
            for x, name in squares.items()
        ]
        path.write_text(json.dumps(features))
        return path

    label = write_squares(tmp_path / "label.json", {0: "glomerulus", 20: "Ignore*"})
    mask = write_squares(tmp_path / "mask.geojson", {0: "glomerulus", 20: "glomerulus"})
    (case,) = evaluate_directories(mask, label, tmp_path / "out", "convwin_hubmap")["cases"]
    assert (case["mean_dice"], case["structures"]["glomerulus"]["invented_objects"]) == (1, 0)
