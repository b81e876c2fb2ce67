from pathlib import Path

import pytest

from medseg_networks import find_images, find_labelled
from medseg_networks.bundle.presets.acdc import RLUNET_ACDC
from medseg_networks.bundle.registry import get_shipped_directory
from tests.helpers import assert_user_error, create_files, parse_configs


def list_names(cases):
    return [case["case"] for case in cases if "image" in case]


def test_sidecars_labels_and_generated_masks_are_not_scans(tmp_path):
    create_files(
        tmp_path, "a.nii.gz", "._a.nii.gz", ".DS_Store", "a_gt.nii.gz", "out/a_seg.nii.gz", "1.2.840.11.NII", "x.cfg"
    )
    assert list_names(find_images(tmp_path, ["*_gt"])) == ["1.2.840.11", "a"]


def test_scans_in_other_formats_are_listed_as_skipped(tmp_path):
    create_files(tmp_path, "a.nii", "b.mgz", "notes.txt")
    assert list(map(str, find_images(tmp_path).skipped)) == [
        f"{tmp_path / 'b.mgz'}: it is not read; unpack or convert it"
    ]


def test_a_file_given_by_name_is_always_taken_and_only_once(tmp_path):
    create_files(tmp_path, "a_gt.nii")
    assert list_names(find_images([tmp_path / "a_gt.nii"] * 2, ["*_gt"])) == ["a_gt"]


def test_scans_with_one_name_keep_their_directories(tmp_path):
    create_files(tmp_path, "a/image.nii.gz", "b/Image.nii.gz")
    assert list_names(find_images(tmp_path)) == ["a/image", "b/Image"]
    create_files(tmp_path, "a/image.nii")
    with assert_user_error("same name"):
        find_images(tmp_path)


def test_linked_directories_are_followed_but_not_in_circles(tmp_path):
    create_files(tmp_path, "elsewhere/a.nii", "data/b.nii")
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert list_names(find_images(tmp_path / "data")) == ["b", "a"]


@pytest.mark.parametrize("find", [find_images, lambda directory: find_labelled(directory, "_gt")])
def test_missing_and_empty_directories(tmp_path, find):
    assert list(find(None)) == []
    with assert_user_error("holds no"):
        find(tmp_path)
    with assert_user_error("no such"):
        find(tmp_path / "missing")


def test_a_label_without_its_scan_is_rejected(tmp_path):
    create_files(tmp_path, "a.nii", "a_gt.nii.gz", "b_gt.nii.gz")
    with assert_user_error("b_gt.nii.gz: has no scan"):
        find_labelled(tmp_path, "_gt")


def test_the_official_acdc_layout_splits_70_10_and_leaves_out_every_test_patient(tmp_path):
    for number in range(1, 151):
        stem = f"{'training' if number <= 100 else 'testing'}/patient{number:03}/patient{number:03}"
        create_files(
            tmp_path, *(f"{stem}_{end}.nii.gz" for end in ("4d", "frame01", "frame01_gt", "frame12", "frame12_gt"))
        )
    config = parse_configs(get_shipped_directory("rlunet_acdc"), "train", dataset_dir=str(tmp_path))
    train, validation = (config.get_parsed_content(f"{part}#dataset#data") for part in ("train", "validate"))
    assert (len(train), len(validation)) == (140, 20)
    patients = {Path(case["image"]).parent.name for case in train}
    assert not patients & {*RLUNET_ACDC.validation_patients, *RLUNET_ACDC.test_patients}
