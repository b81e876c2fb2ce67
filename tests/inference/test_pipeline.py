"""From file to file, through a bundle's inference.json."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.orientations import apply_orientation

from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.demo.phantoms import make_phantom
from tests.helpers import (
    ORIENTATIONS,
    assert_user_error,
    compute_mean_dice,
    make_oblique_affine,
    read_voxels,
    save_nifti,
)

SCAN, TRUTH = make_phantom(100)
VOXELS = np.asanyarray(SCAN.dataobj)


@pytest.fixture
def segment(trained, tmp_path):
    def run():
        run_workflow(trained, "inference", dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
        return tmp_path / "out"

    return run


@pytest.mark.slow
def test_all_48_storage_orders_of_an_oblique_scan_give_one_mask(tmp_path, segment):
    image = nib.Nifti1Image(VOXELS, make_oblique_affine(SCAN.header.get_zooms()))
    for index, orientation in enumerate(ORIENTATIONS):
        stored = image.as_reoriented(orientation)
        save_nifti(tmp_path / f"in/{index}.nii", np.asanyarray(stored.dataobj), stored.affine)
    out = segment()
    first = read_voxels(out / "0_seg.nii.gz")
    assert compute_mean_dice(first, TRUTH.dataobj) > 0.8
    for index, orientation in enumerate(ORIENTATIONS):
        mask = nib.load(out / f"{index}_seg.nii.gz")
        assert mask.get_data_dtype() == np.uint8
        np.testing.assert_array_equal(mask.dataobj, apply_orientation(first, orientation))
        np.testing.assert_array_equal(mask.affine, nib.load(tmp_path / f"in/{index}.nii").affine)


def test_the_way_a_scan_was_saved_does_not_change_its_mask(tmp_path, segment):
    with_nan = VOXELS.astype(np.float32)
    with_nan[0, 0, 0] = np.nan
    forms = {"u2": VOXELS.astype(np.uint16), "f8": VOXELS / 1000, "4d": VOXELS[..., None], "nan": with_nan}
    for name, voxels in {"plain": VOXELS, **forms}.items():
        save_nifti(tmp_path / f"in/{name}.nii.gz", voxels, SCAN.affine)
    out = segment()
    for name in forms:
        assert (
            compute_mean_dice(read_voxels(out / f"{name}_seg.nii.gz").squeeze(), read_voxels(out / "plain_seg.nii.gz"))
            > 0.995
        )


def test_a_single_slice(tmp_path, segment):
    save_nifti(tmp_path / "in/slice.nii", VOXELS[:, :, 4], SCAN.affine)
    assert compute_mean_dice(read_voxels(segment() / "slice_seg.nii.gz"), TRUTH.dataobj[:, :, 4]) > 0.8


def test_rejected_scans_do_not_stop_the_others(tmp_path, segment, capsys):
    save_nifti(tmp_path / "in/b/image.nii", VOXELS, SCAN.affine)
    save_nifti(tmp_path / "in/c/image.nii", VOXELS * 0, SCAN.affine)
    save_nifti(tmp_path / "in/d/image.nii", np.random.default_rng(0).random((300, 300, 2)), np.diag([40, 40, 50, 1]))
    save_nifti(tmp_path / "in/e/image.nii", VOXELS, SCAN.affine)
    (tmp_path / "in/a.nii").write_text("not a scan")
    with assert_user_error("3 of 5 scans were rejected"):
        segment()
    written = [str(file.relative_to(tmp_path / "out")) for file in sorted((tmp_path / "out").rglob("*.gz"))]
    assert written == ["b/image_seg.nii.gz", "e/image_seg.nii.gz"]
    assert "c/image.nii: every voxel has the same value" in capsys.readouterr().err


def test_no_mask_without_weights_and_no_success_without_scans(tmp_path, untrained, trained, phantoms):
    with assert_user_error("model.pt: no such weights"):
        run_workflow(untrained, "inference", dataset_dir=phantoms, output_dir=tmp_path / "out")
    assert not list(tmp_path.glob("out/*.*"))
    with assert_user_error("give --dataset_dir"):
        run_workflow(trained, "inference")


@pytest.mark.parametrize("option", [{"spacing": 1.0}, {"intensity_range": [0, 50]}, {"roi_size": [128, 128]}])
def test_no_mask_with_other_settings_than_those_of_training(tmp_path, trained, phantoms, option):
    with assert_user_error(f"{next(iter(option))} is .*, but the weights were trained with"):
        run_workflow(trained, "inference", dataset_dir=phantoms, output_dir=tmp_path / "out", **option)
    assert not list(tmp_path.glob("out/*.*"))
