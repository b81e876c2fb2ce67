"""Finding, dividing and reading the official downloads."""

import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from medseg_networks import LoadImageVolumed, find_images, find_labelled
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.io.masks import write_mask
from medseg_networks.transforms.regions import ToRegionsBatchd, convert_regions_to_labels, get_region_labels
from tests.downloads import SEQUENCES, make_abdomen, make_tumour, write_tumour
from tests.helpers import ORIENTATIONS, assert_user_error, create_files, parse_configs, save_nifti


def list_subsets(bundle, directory, names="train", key="case", **options):
    found = parse_configs(
        get_shipped_directory(bundle), names, dataset_dir=directory and str(directory), **options
    ).get_parsed_content("split")
    return [[case[key] for case in found.cases(subset)] for subset in ("training", "validation", "test")]


def preprocess_cases(bundle, directory, **options):
    """Return each case by name, preprocessed for validation."""
    config = parse_configs(get_shipped_directory(bundle), "train", dataset_dir=str(directory), **options)
    transform = config.get_parsed_content("validate#preprocessing")
    return {case["case"]: transform(case) for case in config.get_parsed_content("split").cases("all")}


def test_btcv_has_the_papers_18_and_12_cases(tmp_path):
    for number in (*range(1, 11), *range(21, 41)):
        create_files(tmp_path, f"Training/img/img{number:04}.nii.gz", f"Training/label/label{number:04}.nii.gz")
    create_files(tmp_path, "Testing/img/img0061.nii.gz", "RegData/label/0001/label0002-0001.nii.gz")
    training, validation, test = list_subsets("rlunet_synapse", tmp_path, "train paper")
    assert [int(name[3:]) for name in training] == [5, 6, 7, 9, 10, 21, 23, 24, 26, 27, 28, 30, 31, 33, 34, 37, 39, 40]
    assert (validation, len(test)) == ([], 12)
    assert [len(part) for part in list_subsets("convwin_synapse", tmp_path)] == [16, 2, 12]


def test_btcv_and_transunets_files_give_the_same_arrays(download):
    raw = preprocess_cases("rlunet_synapse", download("btcv"))
    prepared = preprocess_cases("rlunet_synapse", download("transunet"))
    assert sorted(prepared) == ["case0001", "case0005", "case0010"]
    for name, case in prepared.items():
        counterpart = raw[name.replace("case", "img")]
        np.testing.assert_array_equal(counterpart["label"][0], make_abdomen(int(name[4:]))[2][::-1].transpose(2, 0, 1))
        np.testing.assert_array_equal(case["label"], counterpart["label"])
        np.testing.assert_allclose(case["image"], counterpart["image"], atol=1e-3)


def test_slices_stack_by_their_number(tmp_path):
    create_files(tmp_path, "case0005_slice1000.npz", "case0005_slice999.npz")
    (case,) = find_images(tmp_path, layout="btcv")
    assert [name[-8:] for name in case["image"]] == ["e999.npz", "1000.npz"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": np.full((4, 4), 80.0), "label": np.ones((4, 4))}, "not windowed"),
        ({"data": np.ones((4, 4))}, "no readable image"),
        ({"image": np.array([None]), "label": np.ones((4, 4))}, "no readable image"),
        ({"image": np.ones((2, 4, 4)), "label": np.ones((2, 4, 4))}, "not of the shape"),
    ],
)
def test_other_npz_files_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "case0005_slice000.npz", **arrays)
    with assert_user_error(message):
        preprocess_cases("rlunet_synapse", tmp_path)


def test_btcv_labels_that_may_be_renumbered_already_need_a_stated_scheme(tmp_path):
    scan, _, organs = make_abdomen(5)
    save_nifti(tmp_path / "img/img0005.nii.gz", scan)
    save_nifti(tmp_path / "label/label0005.nii.gz", organs)
    with assert_user_error("more than one numbering; set label_scheme to bundle or btcv"):
        preprocess_cases("rlunet_synapse", tmp_path)
    label = preprocess_cases("rlunet_synapse", tmp_path, label_scheme="bundle")["img0005"]["label"]
    np.testing.assert_array_equal(label[0], organs.transpose(2, 0, 1))


def test_13_labels_of_another_data_set_are_not_taken_for_btcvs(tmp_path):
    scan, raw, _ = make_abdomen(5)
    save_nifti(tmp_path / "amos.nii.gz", scan)
    save_nifti(tmp_path / "amos_gt.nii.gz", raw)
    with assert_user_error("label value 9, 10, 11, 12, 13"):
        preprocess_cases("rlunet_synapse", tmp_path)


@pytest.mark.parametrize("scale", [lambda hu: (hu + 125) / 400, lambda hu: hu + 1024, lambda hu: (hu - 50) / 100])
def test_a_ct_that_is_not_in_hounsfield_units_is_rejected(tmp_path, scale):
    scan, _, organs = make_abdomen(5)
    save_nifti(tmp_path / "a.nii.gz", scale(scan).astype(np.float32))
    save_nifti(tmp_path / "a_gt.nii.gz", organs)
    with assert_user_error("not a CT in Hounsfield units"):
        preprocess_cases("rlunet_synapse", tmp_path)


def test_both_brats_schemes_give_the_same_channels_and_labels(tmp_path):
    write_tumour(tmp_path, "BraTS2021_00007", 2021, seed=7)
    directory = write_tumour(tmp_path, "BraTS-GLI-00007-000", 2023, seed=7)
    flair = directory / f"{directory.name}-t2f.nii.gz"
    nib.load(flair).as_reoriented(ORIENTATIONS[29]).to_filename(directory / f"{directory.name}-T2F.nii")
    flair.unlink()
    scans, label = make_tumour(7)
    cases = preprocess_cases("rlunet_brats", tmp_path)
    assert len(cases) == 2
    for case in cases.values():
        np.testing.assert_array_equal(case["image"], np.stack(scans)[:, ::-1, ::-1].transpose(0, 3, 1, 2))
        np.testing.assert_array_equal(case["label"][0], label[::-1, ::-1].transpose(2, 0, 1))


def test_brats_faults_are_rejected(tmp_path):
    directory = write_tumour(tmp_path, "BraTS-GLI-00001-100", 2023, seed=1)
    file = f"{directory.name}-%s.nii.gz"
    grid = np.diag([-1.5, -1.5, 1.5, 1])
    scans, label = make_tumour(1)
    save_nifti(
        directory / (file % "seg"), np.where(label == 3, 4, label).astype(np.uint8), grid
    )  # 2024's resection cavity
    with assert_user_error("label value 4"):
        preprocess_cases("rlunet_brats", tmp_path)
    save_nifti(directory / (file % "t2w"), scans[2] * 0, grid)
    with assert_user_error("every voxel of channel 3"):
        preprocess_cases("rlunet_brats", tmp_path)
    save_nifti(directory / (file % "t2w"), scans[2][1:], grid)
    with assert_user_error("t2w.nii.gz: its grid"):
        preprocess_cases("rlunet_brats", tmp_path)
    (directory / (file % "t2w")).unlink()
    with assert_user_error("has no t2 files"):
        preprocess_cases("rlunet_brats", tmp_path)


def test_a_4d_file_needs_its_order_stated_and_gets_a_3d_mask(tmp_path):
    scans, label = make_tumour(1)
    case = {"image": save_nifti(tmp_path / "stack.nii.gz", np.stack([scans[i] for i in (3, 0, 1, 2)], 3))}
    with assert_user_error("set sequence_order"):
        LoadImageVolumed("image", "brats")(case)
    loaded = LoadImageVolumed("image", "brats", ["flair", "t1", "t1ce", "t2"])(case)
    np.testing.assert_array_equal(loaded["image"], np.stack(scans))
    write_mask(tmp_path / "mask.nii.gz", label, case["image"])
    assert nib.load(tmp_path / "mask.nii.gz").shape == label.shape


def test_results_and_other_files_among_brats_cases_are_neither_labels_nor_scans(tmp_path):
    directory = write_tumour(tmp_path, "BraTS-GLI-00001-000", 2023, seed=1)
    for parent in (directory, tmp_path / "out"):
        write_mask(
            parent / f"{directory.name}_seg.nii.gz", make_tumour(1)[1], directory / f"{directory.name}-t1n.nii.gz"
        )
    create_files(directory, "brain_mask.nii.gz")
    (case,) = find_labelled(tmp_path, "_gt", layout="brats")
    assert case["label"].endswith("-seg.nii.gz")
    for inputs in (tmp_path, sorted(directory.iterdir())):
        discovery = find_images(inputs, ["*-seg"], "brats")
        (scan,) = discovery
        assert dict(scan) == {"image": case["image"], "case": directory.name}
        assert "brain_mask.nii.gz: it is not named as a sequence" in str([*map(str, discovery.skipped)])
        assert not discovery.failed


def test_the_oddly_named_label_of_brats_2020(tmp_path):
    directory = write_tumour(tmp_path, "BraTS20_Training_355", 2021, seed=1)
    nib.load(label := directory / f"{directory.name}_seg.nii.gz").to_filename(directory / "W39_1998.09.19_Segm.nii")
    label.unlink()
    assert preprocess_cases("rlunet_brats", tmp_path)[directory.name]["label"].max() == 3


def test_brats_splits_8_1_1_by_patient_and_alike_in_any_part(tmp_path):
    names = [f"BraTS-GLI-{number:05}-{visit:03}" for number in range(400) for visit in range(2)]
    for directory, some in (("whole", names), ("part", names[::7])):
        create_files(
            tmp_path / directory, *(f"{name}/{name}{end}.nii.gz" for name in some for end in SEQUENCES[2023][3:])
        )
    whole, part = (list_subsets("rlunet_brats", tmp_path / directory, key="patient") for directory in ("whole", "part"))
    assert [len(subset) / 800 for subset in whole] == pytest.approx([0.8, 0.1, 0.1], abs=0.04)
    assert sum(len(set(subset)) for subset in whole) == 400
    assert all(set(some) < set(subset) for some, subset in zip(part, whole, strict=True))


def test_regions_and_the_label_map_are_each_others_inverse():
    regions = SHIPPED["rlunet_brats"].regions
    labels = torch.randint(4, (3, 1, 9, 9), dtype=torch.uint8)
    channels = ToRegionsBatchd("label", regions)({"label": labels})["label"]
    assert torch.equal(channels.bool(), torch.cat([labels > 0, (labels == 1) | (labels == 3), labels == 3], 1))
    assert torch.equal(convert_regions_to_labels(channels - 0.5, get_region_labels(regions)), labels[:, 0])
    for invalid in ({"a": [1], "b": [1, 2]}, {"a": [1], "b": [2]}, {"a": [1, 2]}):
        with assert_user_error("the one before it less one label"):
            get_region_labels(invalid)


def test_busi_masks_are_merged_and_never_taken_for_scans(download):
    cases = preprocess_cases("rlunet_busi", download("busi"), groups=None)
    areas = [int(cases[name]["label"].sum()) for name in ("normal (1)", "benign (1)", "benign (4)")]
    assert areas == [0, 697, 2 * 697]
    config = parse_configs(get_shipped_directory("rlunet_busi"), "inference", dataset_dir=str(download("busi")))
    assert {case["case"] for case in config.get_parsed_content("dataset").data} == set(cases)


def test_the_busi_split_keeps_near_duplicates_together(real_data, tmp_path):
    if not (table := real_data / "busi_split.csv").exists():
        pytest.skip(f"{table} is missing")
    duplicate_groups = {
        row["image"].removesuffix(".png"): row["group"] for row in csv.DictReader(table.read_text().splitlines())
    }
    create_files(tmp_path, *(f"{name}{ending}.png" for name in duplicate_groups for ending in ("", "_mask")))
    assert [len(subset) for subset in list_subsets("rlunet_busi", tmp_path)] == [453, 66, 128]
    subsets = [
        {duplicate_groups[name] for name in subset} for subset in list_subsets("rlunet_busi", tmp_path, groups=None)
    ]
    assert sum(map(len, subsets)) == len(set(duplicate_groups.values())) < 600


def test_a_patient_listed_twice_is_never_both_validated_and_tested(download):
    subsets = list_subsets("rlunet_acdc", download("acdc"), key="patient", validation_patients="patient002")
    assert subsets[1:] == [["patient002"], []]


def test_evaluating_a_part_without_test_cases_says_what_it_has(phantoms):
    with assert_user_error("no test cases, only 5 training cases; set --subset"):
        parse_configs(
            get_shipped_directory("rlunet_acdc"), "train evaluate", dataset_dir=str(phantoms)
        ).get_parsed_content("scored_cases")


def make_entry(number):
    return {"image": f"./img/img{number:04}.nii.gz", "label": f"label\\label{number:04}.nii.gz"}


@pytest.fixture
def write_list(download, tmp_path):
    directory = shutil.copytree(download("btcv") / "Abdomen/RawData/Training", tmp_path / "data")

    def write_content(content, encoding="utf-8"):
        (directory / "dataset.json").write_text(json.dumps(content), encoding)
        return {"split_file": str(directory / "dataset.json")}

    return write_content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_overrides_the_split(write_list, tmp_path, encoding):
    options = write_list(
        {"training": [make_entry(1)], "validation": [make_entry(5)], "test": [make_entry(10), "./a.nii.gz"]}, encoding
    )
    for directory in (None, tmp_path / "data"):
        assert list_subsets("rlunet_synapse", directory, **options) == [["img0001"], ["img0005"], ["img0010"]]


def test_a_list_may_give_sequences_in_any_order(tmp_path):
    name = write_tumour(tmp_path, "BraTS2021_00001", 2021, seed=1).name
    *images, label = (f"{name}/{name}{ending}.nii.gz" for ending in SEQUENCES[2021])
    (tmp_path / "list.json").write_text(json.dumps({"training": [{"image": images[::-1], "label": label}]}))
    by_list = preprocess_cases("rlunet_brats", tmp_path, split_file=str(tmp_path / "list.json"))
    np.testing.assert_array_equal(by_list[name]["image"], preprocess_cases("rlunet_brats", tmp_path)[name]["image"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"training": [make_entry(1)], "test": [make_entry(1)]}, "under training and again under test"),
        ({"training": [make_entry(2)]}, "img0002.nii.gz, which does not exist"),
        ({"training": [{"image": "img/img0001.nii.gz"}]}, "not a list of cases"),
        (["img/img0001.nii.gz"], "not a list of cases"),
        ({"numTraining": 1}, "lists no labelled cases"),
        ({"fold0": [make_entry(1)]}, "lists cases under fold0"),
        ({"training": [make_entry(1)], "labels": {"1": "Liver"}}, "Liver as label 1, where this bundle has 5"),
    ],
)
def test_a_faulty_list_is_rejected(write_list, content, message):
    with assert_user_error(message):
        list_subsets("rlunet_acdc" if "Liver" not in message else "rlunet_synapse", None, **write_list(content))
