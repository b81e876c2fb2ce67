import nibabel as nib
import numpy as np
import SimpleITK

from medseg_networks.datasets.fingerprints import compute_fingerprint
from tests.helpers import ORIENTATIONS, save_nifti

VOXELS = np.random.default_rng(0).integers(-1000, 1000, (9, 7, 5), np.int16)


def test_fingerprint_is_invariant_to_name_format_dtype_and_orientation(tmp_path):
    original = save_nifti(tmp_path / "original.nii.gz", VOXELS)
    copies = [save_nifti(tmp_path / "float.nii", VOXELS.astype(np.float32)), tmp_path / "converted.nrrd"]
    SimpleITK.WriteImage(SimpleITK.ReadImage(original), copies[-1])
    for index, orientation in enumerate(ORIENTATIONS):
        copies.append(tmp_path / f"{index}.nii")
        nib.load(original).as_reoriented(orientation).to_filename(copies[-1])
    assert {compute_fingerprint(path) for path in copies} == {compute_fingerprint(original)}


def test_masks_of_equal_volume_have_different_fingerprints(tmp_path):
    random = np.random.default_rng(0)
    masks = [random.permuted((VOXELS > 0).astype(np.uint8)) for _ in range(20)]
    assert len({compute_fingerprint(save_nifti(tmp_path / "mask.nii", mask)) for mask in masks}) == 20


def test_empty_mask_has_no_fingerprint(tmp_path):
    assert compute_fingerprint(save_nifti(tmp_path / "mask.nii", np.zeros_like(VOXELS))) == ""


def test_other_files_are_identified_by_their_bytes(tmp_path):
    for name, content in {"a.svs": "1", "b.svs": "1", "c.svs": "2"}.items():
        (tmp_path / name).write_text(content)
    first, copy, other = (compute_fingerprint(tmp_path / f"{name}.svs") for name in "abc")
    assert first == copy != other
