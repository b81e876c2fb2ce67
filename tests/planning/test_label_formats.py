"""Whole data sets in each label format, through `check`, `new` and the preprocessing of training."""

import json

import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image
from scipy.ndimage import binary_dilation

from medseg_networks import CheckLabeld, LoadImageVolumed
from medseg_networks.bundle.create import create_bundle
from medseg_networks.planning.planner import plan_training
from medseg_networks.planning.summary import format_summary
from medseg_networks.planning.validation import inspect_dataset
from tests.annotations import (
    CYST,
    IMAGE_SHAPE,
    LESION,
    LIVER,
    ORGANS,
    SHAPE,
    SPLEEN,
    TUMOUR,
    make_box,
    make_coco_file,
    make_ct,
    make_labelme_file,
    make_palette_image,
    save_ct,
    save_image,
    save_json,
    save_mask,
    save_photo,
    save_rt_study,
    save_slicer_file,
)
from tests.helpers import create_files, parse_configs, read_voxels, run_cli
from tests.slides import make_kidney, make_square, write_slide

BOTH_ORGANS = {"liver": 800, "spleen": 144}
BLACK = (0, 0, 0)
RED = (255, 0, 0)
GREEN = (0, 130, 0)  # It has the luma of red.
WHITE = (255, 255, 255)


def count_structures(data, **options):
    """Return the summary, and by case the voxels of each structure, with None for one that is not labelled."""
    summary = inspect_dataset(data, **options)
    assert summary.errors == []
    counts = {}
    for entry in summary.statistics:
        counts[entry.case.name] = {
            name: entry.counts[index] for index, name in summary.labels.items() if index in entry.counts
        }
        counts[entry.case.name] |= {summary.labels[index]: None for index in entry.unlabelled}
        counts[entry.case.name] |= {"ignored": entry.ignored_count} if entry.ignored_count else {}
    return summary, counts


def assert_trained_as_checked(data, bundle, **options):
    """Assert that a new bundle's preprocessing gives the labels that `check` reports, and return those."""
    summary, counts = count_structures(data, **options)
    create_bundle(bundle, data, **options)
    get_entry = parse_configs(bundle, "train").get_parsed_content
    assert get_entry("labels") == summary.definition.labels
    entries = {entry.case.name: entry for entry in summary.statistics}
    for case in get_entry("split").cases("all"):
        sample = get_entry("validate#preprocessing")(dict(case))
        entry = entries.pop(case.name)
        histogram = np.bincount(sample["label"].numpy().ravel(), minlength=256)
        assert {index: histogram[index] for index in entry.counts} == entry.counts
        assert histogram[255] == entry.ignored_count
        assert np.flatnonzero(~np.asarray(sample.get("labelled", [True]))).tolist() == entry.unlabelled
    assert not entries
    return summary, counts


def save_label_maps(data, label_map, dtype=np.uint8, declaration=None):
    for seed in range(2):
        save_ct(data / f"imagesTr/p{seed}_0000.nii.gz", seed)
        save_mask(data / f"labelsTr/p{seed}.nii.gz", label_map, dtype)
    if declaration:
        save_json(data / "dataset.json", declaration)
    return data


def save_mask_images(data, masks, suffix=".png", **options):
    for seed, mask in enumerate(masks):
        save_photo(data / f"images/p{seed}.png", seed)
        save_image(data / f"masks/p{seed}{suffix}", mask, **options)
    return data


def paint_mask(*colors, masks=(LESION, CYST)):
    """Return pixels in the first colour, with the others in the `masks`."""
    return np.array(colors, np.uint8)[np.select(masks[: len(colors) - 1], range(1, len(colors)))]


@pytest.mark.parametrize(
    ("scan", "label"),
    [
        ("{case}/ct.nii.gz", "{case}/segmentations/{structure}.nii.gz"),
        ("{case}/ct.nii.gz", "{case}/{structure}_mask.nii.gz"),
        ("{case}/ct.nii.gz", "{case}/{structure}/mask.nii.gz"),
        ("images/{case}.nii.gz", "labels/{case}/{structure}.nii.gz"),
        ("images/{case}.nii.gz", "labels/{structure}/{case}.nii.gz"),
        ("images/{case}.nii.gz", "{structure}_masks/{case}.nii.gz"),
        ("imagesTr/{case}_0000.nii.gz", "labelsTr/{case}_{structure}.nii.gz"),
        ("{case}.nii.gz", "{case}_seg_{structure}.nii.gz"),
    ],
)
def test_one_file_for_each_structure_and_an_absent_file_is_unlabelled(tmp_path, scan, label):
    for seed, case in enumerate(["p_1", "p_2", "p_12"]):
        save_ct(tmp_path / scan.format(case=case), seed)
        for structure, mask in [("liver", LIVER), ("spleen", SPLEEN)][: 1 + (seed < 2)]:
            save_mask(tmp_path / label.format(case=case, structure=structure), mask)
    summary, counts = count_structures(tmp_path)
    assert counts == {"p_1": BOTH_ORGANS, "p_2": BOTH_ORGANS, "p_12": {"liver": 800, "spleen": None}}
    (warning,) = summary.warnings
    assert warning.startswith("p_12: spleen is not labelled")


def test_cases_that_each_label_another_structure_are_not_merged(tmp_path):
    for seed, (structure, mask) in enumerate([("liver", LIVER), ("liver", LIVER), ("spleen", SPLEEN)]):
        save_ct(tmp_path / f"data/p{seed}/ct.nii.gz", seed)
        save_mask(tmp_path / f"data/p{seed}/segmentations/{structure}.nii.gz", mask)
    _, counts = assert_trained_as_checked(tmp_path / "data", tmp_path / "bundle")
    assert [counts["p0"], counts["p2"]] == [{"liver": 800, "spleen": None}, {"liver": None, "spleen": 144}]
    _, counts = assert_trained_as_checked(tmp_path / "data", tmp_path / "selected", names=["Liver"])
    assert [counts["p0"], counts["p2"]] == [{"Liver": 800}, {"Liver": None}]


def test_numbered_masks_are_structures_only_if_every_case_has_the_same(tmp_path):
    data = tmp_path / "data"
    for seed in range(2):
        save_ct(data / f"p{seed}.nii.gz", seed)
        save_mask(data / f"p{seed}_mask_1.nii.gz", LIVER)
        save_mask(data / f"p{seed}_mask_2.nii.gz", SPLEEN)
    assert count_structures(data)[1]["p0"] == {"mask 1": 800, "mask 2": 144}
    assert assert_trained_as_checked(data, tmp_path / "bundle", names=["liver", "spleen"])[1]["p0"] == BOTH_ORGANS
    assert count_structures(data, names=["organ"])[1]["p0"] == {"organ": 944}
    (data / "p1_mask_2.nii.gz").unlink()
    summary, counts = count_structures(data)
    assert counts == {"p0": {"label 1": 944}, "p1": {"label 1": 800}}
    assert "up to 2 mask files, which are merged" in summary.warnings[0]


def test_slicer_files_with_different_values_have_the_same_labels_in_older_configs_too(tmp_path):
    for seed, values in enumerate([(1, 2), (2, 1)]):
        scan = save_ct(tmp_path / f"data/p{seed}.nii.gz", seed)
        segments = [("liver", LIVER, 0, values[0]), ("spleen", SPLEEN, 0, values[1])]
        label = save_slicer_file(tmp_path / f"data/p{seed}.seg.nrrd", segments, crop=True)
    assert assert_trained_as_checked(tmp_path / "data", tmp_path / "bundle")[1] == {
        "p0": BOTH_ORGANS,
        "p1": BOTH_ORGANS,
    }
    sample = LoadImageVolumed(["image", "label"], labels=["background", *BOTH_ORGANS])({"image": scan, "label": label})
    np.testing.assert_array_equal(CheckLabeld("label", 3)(sample)["label"][0], ORGANS)


def test_a_monai_label_datastore_gives_its_final_labels_with_their_names(tmp_path):
    for seed in range(3):
        save_ct(tmp_path / f"data/p{seed}.nii.gz", seed)
        save_mask(tmp_path / f"data/labels/original/p{seed}.nii.gz", TUMOUR)
    objects = {}
    for case, values in {"p0": (1, 2), "p1": (2, 1)}.items():
        save_mask(tmp_path / f"data/labels/final/{case}.nii.gz", np.select([LIVER, SPLEEN], values))
        info = [{"name": name, "idx": value} for name, value in zip(BOTH_ORGANS, values, strict=True)]
        objects[case] = {"labels": {"final": {"ext": ".nii.gz", "info": {"label_info": info}}}}
    save_json(tmp_path / "data/datastore_v2.json", {"objects": objects})
    summary, counts = assert_trained_as_checked(tmp_path / "data", tmp_path / "bundle")
    assert counts == {"p0": BOTH_ORGANS, "p1": BOTH_ORGANS}
    (warning,) = summary.warnings
    assert "p2.nii.gz: has no final label" in warning


@pytest.mark.slow
def test_rtstruct_labels_name_no_patient(tmp_path):
    for seed, name in enumerate(["Quill_Zelda", "LiWei"]):
        save_rt_study(tmp_path / "data" / name, seed, PatientID=f"id{seed}")
    summary, counts = assert_trained_as_checked(tmp_path / "data", tmp_path / "bundle")
    assert (list(counts.values()), len(summary.patients)) == ([BOTH_ORGANS] * 2, 2)
    save_mask(tmp_path / "data/LiWei/LiWei_old_mask.nii.gz", LIVER)
    create_files(tmp_path / "data", "LiWei/letter.LiWei", "Zelda.dcm")
    result = run_cli("new", tmp_path / "other", "--data", tmp_path / "data")
    text = result.stdout + result.stderr + (tmp_path / "other/configs/train.json").read_text()
    assert "no scan fits this label" in text
    assert not any(name in text for name in ("Zelda", "LiWei"))
    assert "LiWei_old_mask" in run_cli("check", tmp_path / "data", "--name-by", "directory").stdout


def test_the_ignore_label_of_nnunet_is_no_class(tmp_path):
    label_map = np.where(np.arange(SHAPE[2]) >= 8, 3, ORGANS)
    declaration = {"labels": {"background": 0, "liver": 1, "spleen": 2, "ignore": 3}}
    data = save_label_maps(tmp_path / "data", label_map, declaration=declaration)
    _, counts = assert_trained_as_checked(data, tmp_path / "bundle")
    assert counts["p0"] == {"liver": 600, "spleen": 144, "ignored": 32 * 30 * 4}
    assert count_structures(data, names=["liver", "spleen", "ignore"])[1] == counts


def test_a_background_value_makes_a_label_map_scribbles(tmp_path):
    data = save_label_maps(tmp_path / "data", TUMOUR + 2 * SPLEEN)
    _, counts = assert_trained_as_checked(data, tmp_path / "bundle", names=["liver", "background"])
    assert counts["p0"] == {"liver": 48, "ignored": ORGANS.size - 48 - 144}


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        ({"liver": [1, 2, 3], "masses": [2, 3], "tumour": 2}, {"liver": [1, 2, 3], "masses": [2, 3], "tumour": [2]}),
        ({"liver": [1, 2], "tumour": 2, "spleen": 3}, None),
    ],
)
def test_the_regions_of_nnunet_are_trained_as_regions_if_they_are_nested(tmp_path, regions, expected):
    label_map = np.select([TUMOUR, LIVER, SPLEEN], [2, 1, 3])
    data = save_label_maps(tmp_path / "data", label_map, declaration={"labels": {"background": 0, **regions}})
    summary, counts = assert_trained_as_checked(data, tmp_path / "bundle")
    assert list(counts["p0"].values()) == [752, 48, 144]
    assert "region        tumour: in 2 case(s)" in format_summary(summary)
    assert json.loads((tmp_path / "bundle/configs/inference.json").read_text()).get("regions") == expected


def test_values_above_255_come_back_in_predicted_masks(tmp_path):
    data = save_label_maps(tmp_path / "data", np.array([0, 205, 500])[ORGANS], np.uint16)
    assert assert_trained_as_checked(data, tmp_path / "bundle")[1]["p0"] == {"label 205": 800, "label 500": 144}
    get_entry = parse_configs(tmp_path / "bundle", "inference", output_dir=str(tmp_path / "out")).get_parsed_content
    sample = get_entry("preprocessing")({"image": data / "imagesTr/p0_0000.nii.gz", "case": "p0"})
    get_entry("postprocessing")({**sample, "pred": (sample["image"] > 0).byte() * 2})
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/p0_seg.nii.gz"), 500 * (ORGANS > 0))


def test_a_list_declares_the_labelled_structures_and_slices(tmp_path):
    data = save_label_maps(tmp_path / "data", ORGANS)
    rows = [f"imagesTr/p{index}_0000.nii.gz,labelsTr/p{index}.nii.gz" for index in range(2)]
    (data / "a.csv").write_text(f'image,label,Labeled structures,labelled_slices\n{rows[0]},liver,\n{rows[1]},,"4,6-7"')
    _, counts = assert_trained_as_checked(data / "a.csv", tmp_path / "bundle", names=list(BOTH_ORGANS))
    assert counts == {"p0": {"liver": 800, "spleen": None}, "p1": {"liver": 300, "spleen": 108, "ignored": 32 * 30 * 9}}


def test_a_list_has_a_column_for_each_structure(tmp_path):
    for seed in range(2):
        save_ct(tmp_path / f"{seed}.nii", seed)
    save_mask(tmp_path / "a.nii", LIVER)
    save_mask(tmp_path / "b.nii", SPLEEN)
    (tmp_path / "a.csv").write_text("image,liver_mask,spleen_mask\n0.nii,a.nii,b.nii\n1.nii,NA,b.nii")
    assert count_structures(tmp_path / "a.csv")[1] == {"0": BOTH_ORGANS, "1": {"liver": None, "spleen": 144}}


def test_a_few_labelled_slices_are_noticed_and_can_be_declared(tmp_path):
    data = save_label_maps(tmp_path / "data", ORGANS * (np.arange(SHAPE[2]) % 3 == 0))
    assert "--labelled-slices nonempty" in inspect_dataset(data).warnings[0]
    summary, counts = assert_trained_as_checked(data, tmp_path / "bundle", labelled_slices="nonempty")
    assert (counts["p0"], summary.warnings) == ({"label 1": 300, "label 2": 36, "ignored": 32 * 30 * 9}, [])


@pytest.mark.parametrize("suffix", [".mhd", ".tif"])
def test_metaimage_and_tiff_stacks_are_volumes(tmp_path, suffix):
    for seed in range(2):
        for directory, voxels in {"images": make_ct(seed), "labels": ORGANS}.items():
            (path := tmp_path / f"data/{directory}/p{seed}{suffix}").parent.mkdir(parents=True, exist_ok=True)
            if suffix == ".mhd":
                SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels.T), path)
            elif directory == "labels":  # without a spacing
                tifffile.imwrite(path, voxels.T, photometric="minisblack")
            else:
                metadata = {"axes": "ZYX", "spacing": 5, "unit": "mm"}
                tifffile.imwrite(path, voxels.T, imagej=True, resolution=(0.25, 0.25), metadata=metadata)
    summary, counts = assert_trained_as_checked(tmp_path / "data", tmp_path / "bundle")
    assert (counts["p1"], summary.unused) == ({"label 1": 800, "label 2": 144}, [])


MASK_IMAGES = {
    "equal luma": ([paint_mask(BLACK, RED, GREEN), paint_mask(BLACK, RED)], [[200, 400], [0, 400]]),
    "white among greys": ([paint_mask(0, 128, 255), paint_mask(0, 0, 255)], [[400, 200], [0, 200]]),
    "white among colours": ([paint_mask(BLACK, WHITE, RED), paint_mask(BLACK, WHITE)], [[400, 200], [400, 0]]),
    "white background": ([paint_mask(WHITE, RED, GREEN), paint_mask(WHITE, RED)], [[200, 400], [0, 400]]),
    "black in alpha": ([paint_mask((*BLACK, 0), (*BLACK, 255)), paint_mask((*BLACK, 0), (*BLACK, 0))], [[400], [0]]),
    "white in alpha": ([paint_mask((*WHITE, 0), (*WHITE, 255)), paint_mask((*WHITE, 0), (*WHITE, 0))], [[400], [0]]),
    "grey with alpha": ([paint_mask((255, 0), (255, 255))] * 2, [[400], [400]]),
    "translucent colours": (
        [paint_mask((*RED, 0), (*RED, 100), (*GREEN, 100)), paint_mask((*RED, 0), (*RED, 100))],
        [[200, 400], [0, 400]],
    ),
    "one, white and 1 bit": ([paint_mask(0, 1), paint_mask(0, 255), LESION, 65535 * LESION.astype("u2")], [[400]] * 4),
    "palettes in other orders": (
        [make_palette_image(LESION + 2 * CYST, {1: RED, 2: GREEN}), make_palette_image(~CYST, {0: GREEN, 1: BLACK})],
        [[200, 400], [200, 0]],
    ),
    "a palette without colours": ([make_palette_image(LESION + 2 * CYST, {0: BLACK})] * 2, [[400, 200]] * 2),
}


@pytest.mark.parametrize(("masks", "expected"), MASK_IMAGES.values(), ids=MASK_IMAGES)
def test_mask_images_are_decoded_by_one_mapping_for_the_data_set(tmp_path, masks, expected):
    summary, counts = count_structures(save_mask_images(tmp_path, masks))
    assert [[by_name.get(name, 0) for name in summary.labels.values()] for by_name in counts.values()] == expected


def test_colours_are_stored_in_the_bundle(tmp_path):
    data = save_mask_images(tmp_path / "data", MASK_IMAGES["equal luma"][0])
    summary, counts = assert_trained_as_checked(data, tmp_path / "bundle", names=["cyst", "lesion"])
    assert counts["p0"] == {"cyst": 200, "lesion": 400}
    assert "value #ff0000 lesion" in format_summary(summary)


@pytest.mark.parametrize("suffix", [".gif", ".bmp", ".tif", ".jpg"])
def test_white_on_black_is_one_label_in_any_image_format(tmp_path, suffix):
    masks = [Image.fromarray(paint_mask(BLACK, WHITE))] * 2
    assert count_structures(save_mask_images(tmp_path, masks, suffix))[1]["p1"] == {"label 1": 400}


def test_a_void_border_is_ignored_unless_it_is_named(tmp_path):
    indices = np.select([LESION, binary_dilation(LESION, np.ones((5, 5)))], [1, 255])
    data = save_mask_images(tmp_path / "data", [make_palette_image(indices, {1: RED, 255: (224, 224, 192)})] * 2)
    summary, counts = assert_trained_as_checked(data, tmp_path / "bundle")
    assert counts["p0"] == {"label 1": 400, "ignored": 176}
    assert "void border" in summary.warnings[0]
    assert count_structures(data, names=["core", "rim"])[1]["p0"] == {"core": 400, "rim": 176}


@pytest.mark.parametrize("entry", ["", "annotations/instances.json", "LabelMe"])
def test_labelme_and_coco_name_their_classes(tmp_path, entry):
    data = tmp_path / "data"
    corners = {"lesion": [[8, 10], [28, 10], [28, 30], [8, 30]], "cyst": [[36, 34], [56, 34], [56, 44], [36, 44]]}
    for seed in range(2):
        save_photo(data / f"images/p{seed}.png", seed)
        if entry == "LabelMe":
            save_json(data / f"images/p{seed}.json", make_labelme_file((n, "polygon", corners[n]) for n in corners))
    if entry != "LabelMe":
        polygons = {name: [np.ravel(points).tolist()] for name, points in corners.items()}
        save_json(data / "annotations/instances.json", make_coco_file(["p0.png", "p1.png"], polygons))
    path = data / entry if entry.endswith(".json") else data
    summary, counts = assert_trained_as_checked(path, tmp_path / "bundle")
    assert (counts["p1"], summary.warnings, summary.unused) == ({"lesion": 400, "cyst": 200}, [], [])
    assert count_structures(path, names=["cyst"])[1]["p0"] == {"cyst": 200}


def test_the_ignore_class_of_qupath_is_no_label(tmp_path):
    for seed in range(2):
        write_slide(tmp_path / f"data/s{seed}.tif", make_kidney(seed)[0])
        save_json(
            tmp_path / f"data/s{seed}.geojson", [make_square("Tumor", 20, 20, 40), make_square("Ignore*", 70, 9, 30)]
        )
    summary, counts = assert_trained_as_checked(tmp_path / "data", tmp_path / "bundle")
    assert counts["s0"] == {"Tumor": 1600, "ignored": 900}
    assert "Ignore* is no class" in summary.warnings[0]


def test_coloured_masks_of_tiles_keep_their_classes_apart(tmp_path):
    data = save_mask_images(tmp_path / "data", [paint_mask(BLACK, RED, (0, 255, 0))] * 2, ".tif")
    assert assert_trained_as_checked(data, tmp_path / "bundle", mpp=1)[1]["p0"] == {"label 1": 200, "label 2": 400}


def test_specks_change_no_choice_for_tiles_and_are_named(tmp_path):
    specks = make_box((2, 3), (2, 3), shape=IMAGE_SHAPE) | make_box((40, 42), (2, 4), shape=IMAGE_SHAPE)
    clean = inspect_dataset(save_mask_images(tmp_path / "clean", [LESION] * 3), mpp=0.5)
    noisy = inspect_dataset(save_mask_images(tmp_path / "noisy", [LESION | specks, LESION, LESION]), mpp=0.5)
    assert plan_training(noisy, 160, {}).values == plan_training(clean, 160, {}).values
    assert plan_training(noisy, 160, {}).values["min_area"] == 50
    (warning,) = noisy.warnings
    assert "masks/p0.png: has 2 object(s)" in warning


def test_stray_voxels_change_no_choice_for_volumes(tmp_path):
    for name, stray_values in {"clean": (0, 0), "noisy": (1, 2)}.items():
        for seed in range(3):
            label_map = (SPLEEN * (seed > 0)).astype(np.uint8)
            label_map[1, 1, 1], label_map[2, 28, 10] = stray_values
            save_ct(tmp_path / name / f"p{seed}.nii", seed)
            save_mask(tmp_path / name / f"p{seed}_mask.nii", label_map)
    clean, noisy = (plan_training(inspect_dataset(tmp_path / name), 16, {}).values for name in ("clean", "noisy"))
    assert {name: value for name, value in noisy.items() if name != "intensity_range"}.items() <= clean.items()
    assert noisy["intensity_range"] == pytest.approx(clean["intensity_range"], abs=5)


def test_a_mask_among_the_channels_is_noticed_and_no_error_says_that_training_can_go_ahead(tmp_path):
    for seed in range(2):
        save_ct(tmp_path / f"p{seed}/ct.nii", seed)
        save_mask(tmp_path / f"p{seed}/liver.nii", LIVER)
        save_mask(tmp_path / f"p{seed}/body.nii", make_box((0, 30), (0, 30), (0, 12)))
        save_mask(tmp_path / f"p{seed}/seg.nii", ORGANS)
    text = format_summary(inspect_dataset(tmp_path))
    assert "1 warning(s):\n  the channel body looks like a mask" in text
    assert "1 error(s):\n  p0, p1: the channel liver is a copy of the label" in text


def test_every_unused_file_is_accounted_for(tmp_path):
    save_label_maps(tmp_path, ORGANS)
    create_files(tmp_path, "notes.txt", "rois/a.roi", "rois/b.roi", "preview.png", "imagesTs/q.nii.gz")
    (tmp_path / "meta.csv").write_text("image_id;split\np0;test")
    assert "meta.csv: its split is not used" in inspect_dataset(tmp_path).warnings[0]
    assert sorted(inspect_dataset(tmp_path).unused) == [
        "1 file(s), 2D images beside volumes: preview.png",
        "1 file(s), neither scans nor labels (.txt): notes.txt",
        "1 file(s), test scans without labels: imagesTs/q.nii.gz",
        "2 file(s), neither scans nor labels (.roi): rois/a.roi, rois/b.roi",
    ]
