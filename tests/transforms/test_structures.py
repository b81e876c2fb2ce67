"""Selecting structures, and writing a file for each."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.orientations import apply_orientation, inv_ornt_aff

from medseg_networks import predict, segment
from medseg_networks.io.structures import get_file_stems, list_structures
from tests.helpers import assert_user_error, parse_configs, read_voxels, run_cli, save_nifti
from tests.results.helpers import SCAN, VOXELS, read_rows, read_statuses, save_phantom

LABELS = ["background", "left kidney", "right kidney", "Liver"]


@pytest.mark.parametrize("selection", ["liver, kidney_left", ["LEFT-KIDNEY", "Liver"]])
def test_names_match_in_any_spelling(selection):
    assert list_structures(LABELS, {"kidneys": [1, 2]}, selection) == {"left kidney": [1], "Liver": [3]}


@pytest.mark.parametrize("selection", ["kidney", "background", "", [], True])
def test_unknown_structure_is_rejected(selection):
    with assert_user_error("structures must be"):
        list_structures(LABELS, None, selection)


def test_file_stems_are_distinct_and_portable():
    stems = get_file_stems(["Left kidney", "../a", "A", "?"])
    assert list(stems.values()) == ["left_kidney", "a-2", "a-3", "-4"]


def test_selection_limits_mask_rows_and_files(trained, tmp_path):
    scan = save_phantom(tmp_path / "a.nii")
    output = tmp_path / "out"
    complete = segment(trained, scan).mask
    expected = np.where(complete == 2, 0, complete)
    selection = "left_ventricle,right ventricle"
    result = run_cli("predict", trained, scan, "--output", output, "--structures", selection, "--split-structures")
    assert result.returncode == 0
    np.testing.assert_array_equal(read_voxels(output / "a_seg.nii.gz"), expected)
    assert sorted(path.name for path in (output / "a_seg").iterdir()) == [
        "left_ventricle.nii.gz",
        "right_ventricle.nii.gz",
    ]
    np.testing.assert_array_equal(read_voxels(output / "a_seg/left_ventricle.nii.gz"), complete == 3)
    assert [row["structure"] for row in read_rows(output / "volumes.csv")] == ["right ventricle", "left ventricle"]
    selected = segment(trained, scan, structures=selection)
    np.testing.assert_array_equal(selected.mask, expected)
    assert len(selected.sizes) == 2

    predict(trained, tmp_path, output, overwrite=True)  # The input directory contains the structures' files.
    assert [name for name, status in read_statuses(output).items() if status != "skipped"] == ["a"]
    assert not list((output / "a_seg").glob("*"))


def test_record_has_the_values_of_a_renumbered_mask(trained, tmp_path):
    steps = parse_configs(trained, "inference")["postprocessing#transforms"]
    override = {f"postprocessing#transforms#{len(steps) - 1}#values": [0, 1, 2, 500]}
    (record,) = predict(trained, save_phantom(tmp_path / "a.nii"), tmp_path / "out", **override)
    assert record["mask_values"] == np.unique(read_voxels(tmp_path / "out/a_seg.nii.gz")).tolist() == [0, 1, 2, 500]


@pytest.mark.parametrize("frame_count", [1, 2])
def test_probabilities_are_on_the_input_grid_and_are_added_to_a_finished_case(trained, tmp_path, frame_count):
    orientation = np.array([[2, -1], [0, 1], [1, -1]])
    voxels = np.stack([VOXELS, VOXELS[::-1]][:frame_count], axis=3).squeeze()
    affine = SCAN.affine @ inv_ornt_aff(orientation, VOXELS.shape)
    scan = save_nifti(tmp_path / "a.nii", apply_orientation(voxels, orientation), affine)
    output = tmp_path / "out"
    predict(trained, scan, output)
    mask = read_voxels(output / "a_seg.nii.gz")
    assert run_cli("predict", trained, scan, "--output", output, "--save-probabilities").returncode == 0
    names = ("right_ventricle", "myocardium", "left_ventricle")
    images = [nib.load(output / f"a_seg/{name}_probability.nii.gz") for name in names]
    assert len(list((output / "a_seg").iterdir())) == 3
    np.testing.assert_allclose(images[0].affine, affine, atol=1e-4)
    foreground = np.array([image.get_fdata() for image in images])
    assert foreground.max() == pytest.approx(1, abs=0.05)
    most_probable = np.array([1 - foreground.sum(0), *foreground]).argmax(0)
    assert np.count_nonzero(most_probable != mask) < 0.02 * np.count_nonzero(mask)
    np.testing.assert_array_equal(read_voxels(output / "a_seg.nii.gz"), mask)
