import gzip

import nibabel as nib
import numpy as np
import pytest

from medseg_networks.io.masks import write_mask
from medseg_networks.io.nifti import read_volume
from tests.helpers import assert_user_error, make_oblique_affine, read_voxels, save_nifti

RAMP = np.arange(60, dtype=np.int16).reshape(5, 4, 3)
GEOMETRY = ["dim", "pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"]
GEOMETRY += ["quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"]


@pytest.mark.parametrize("seed", range(24))
def test_a_mask_keeps_the_geometry_of_any_header(tmp_path, seed):
    random = np.random.default_rng(seed)
    kind = nib.Nifti2Image if seed % 4 == 0 else nib.Nifti1Image
    header = kind.header_class(endianness=random.choice(["<", ">"]))
    header.set_data_dtype(random.choice(["u2", "i2", "f4", "f8"]))
    image = kind((RAMP * 1.5).reshape(RAMP.shape + (1,) * (seed % 3)), None, header)
    image.header.set_qform(
        make_oblique_affine(random.uniform(0.5, 9, 3), random.uniform(0, 360, 2)), int(random.integers(3))
    )
    image.header.set_sform(make_oblique_affine() + np.triu(random.normal(0, 0.1, (4, 4)), 1), int(random.integers(3)))
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename(source := tmp_path / "scan.nii.gz")

    voxels = read_volume(source).voxels
    np.testing.assert_allclose(voxels, RAMP * 1.5, atol=0.01)
    write_mask(tmp_path / "mask.nii.gz", (voxels > 40).astype(np.uint8), source)

    before = nib.load(source)
    after = nib.load(tmp_path / "mask.nii.gz")
    assert after.get_data_dtype() == np.uint8
    np.testing.assert_array_equal(read_voxels(tmp_path / "mask.nii.gz"), before.get_fdata() > 40)
    for field in GEOMETRY:
        np.testing.assert_array_equal(after.header[field], before.header[field], field)


def test_free_text_does_not_reach_the_mask(tmp_path):
    image = nib.Nifti1Image(RAMP, np.eye(4))
    image.header["descrip"] = image.header["db_name"] = image.header["aux_file"] = b"private note"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"private note"))
    image.to_filename(tmp_path / "scan.nii")
    write_mask(tmp_path / "mask.nii.gz", RAMP, tmp_path / "scan.nii")
    assert b"private" not in gzip.decompress((tmp_path / "mask.nii.gz").read_bytes())
    np.testing.assert_array_equal(read_voxels(tmp_path / "mask.nii.gz"), RAMP)


def test_the_acdc_download_has_its_spacing_in_pixdim(tmp_path):
    image = nib.Nifti1Image(RAMP, np.diag([-1.0, -1, 1, 1]))
    image.header.set_zooms((1.5625, 1.5625, 10))
    image.to_filename(tmp_path / "scan.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "scan.nii").affine, np.diag([-1.5625, -1.5625, 10, 1]))


@pytest.mark.parametrize(("unit", "per_mm"), [("meter", 0.001), ("micron", 1000), ("unknown", 1)])
def test_units_become_millimetres(tmp_path, unit, per_mm):
    image = nib.Nifti1Image(RAMP, np.diag([per_mm] * 3 + [1]) @ make_oblique_affine())
    image.header.set_xyzt_units(unit)
    image.to_filename(tmp_path / "scan.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "scan.nii").affine, make_oblique_affine(), atol=1e-4)


def test_mirrored_qform_and_sform_are_reported(tmp_path):
    image = nib.Nifti1Image(RAMP, np.diag([2.0, 2, 5, 1]))
    image.header.set_qform(np.diag([-2.0, 2, 5, 1]), 1)
    image.to_filename(tmp_path / "scan.nii")
    assert read_volume(tmp_path / "scan.nii").affine[0, 0] == 2
    assert "mirror images" in read_volume(tmp_path / "scan.nii").notes[0]


def write_oversized_header(path):
    header = nib.Nifti1Header()
    header.set_data_shape((3000, 3000, 3000))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(100)))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot be read"),
        (lambda path: path.write_bytes(b""), "cannot be read"),
        (lambda path: path.write_text("not a scan"), "cannot be read"),
        (
            lambda path: path.write_bytes(save_nifti(path, np.random.rand(30, 30, 9)).read_bytes()[:9000]),
            "cannot be read",
        ),
        (lambda path: save_nifti(path, np.stack([RAMP] * 3, 3)), "3 frames"),
        (lambda path: save_nifti(path, RAMP.astype(np.complex64)), "complex"),
        (write_oversized_header, "limit"),
    ],
)
def test_unreadable_files_are_rejected_by_name(tmp_path, write, message):
    write(tmp_path / "scan.nii.gz")
    with assert_user_error(f"scan.nii.gz: .*{message}"):
        read_volume(tmp_path / "scan.nii.gz")


def test_a_flipped_bit_in_the_compressed_voxels_is_rejected(tmp_path):
    path = save_nifti(
        tmp_path / "scan.nii.gz", np.random.default_rng(0).integers(256, size=(90, 90, 9), dtype=np.uint8)
    )
    damaged = bytearray(path.read_bytes())
    damaged[50_000] ^= 1
    path.write_bytes(damaged)
    with assert_user_error("cannot be read"):
        read_volume(path)


def test_a_mask_replaces_an_earlier_mask_but_not_a_label_of_the_same_name(tmp_path):
    scan = save_nifti(tmp_path / "a.nii", RAMP)
    path = tmp_path / "a_seg.nii.gz"
    write_mask(path, RAMP, scan)
    write_mask(path, RAMP * 2, scan)
    np.testing.assert_array_equal(read_voxels(path), RAMP * 2)
    save_nifti(path, RAMP)
    with assert_user_error("not a generated mask"):
        write_mask(path, RAMP * 2, scan)
    np.testing.assert_array_equal(read_voxels(path), RAMP)


def test_a_mask_off_the_grid_is_not_written(tmp_path):
    with assert_user_error("not on its grid"):
        write_mask(tmp_path / "mask.nii.gz", RAMP.T, save_nifti(tmp_path / "scan.nii", RAMP))
    assert not (tmp_path / "mask.nii.gz").exists()


@pytest.mark.parametrize("seed", range(8))
def test_gzip_in_several_members_is_read_and_damage_anywhere_is_rejected(tmp_path, seed):
    random = np.random.default_rng(seed)
    voxels = random.integers(4, size=(90, 90, 40), dtype=np.int16)
    plain = save_nifti(tmp_path / "scan.nii", voxels).read_bytes()
    cut = random.integers(100, 600_000)
    content = bytearray(gzip.compress(plain[:cut], 1) + gzip.compress(plain[cut:], 1))
    (path := tmp_path / "scan.nii.gz").write_bytes(content + bytes(seed))
    np.testing.assert_array_equal(read_volume(path).voxels, voxels)
    start = random.integers(1000, len(content) - 50)
    content[start : start + 40] = random.bytes(40)
    path.write_bytes(content)
    with assert_user_error("cannot be read"):
        read_volume(path)
