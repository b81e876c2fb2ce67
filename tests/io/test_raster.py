import numpy as np
import pytest
from PIL import Image

from medseg_networks import LoadImageVolumed
from medseg_networks.io.formats import read_label, read_scan
from medseg_networks.io.masks import write_mask
from medseg_networks.io.raster import read_raster
from tests.helpers import assert_user_error, save_nifti

GREY = np.random.default_rng(0).integers(0, 256, (12, 20), dtype=np.uint8)


@pytest.mark.parametrize("suffix", ["png", "TIF"])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P", "I;16"])
def test_every_mode_gives_the_same_greys(tmp_path, mode, suffix):
    image = Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(GREY).convert(mode)
    if mode == "P":
        image = image.remap_palette(range(255, -1, -1))
    image.save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_scan(path).voxels[:, :, 0].T / (257 if mode == "I;16" else 1), GREY)


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA", "P", "I;16"])
def test_white_on_black_is_label_1(tmp_path, mode):
    deep = Image.fromarray((GREY > 99) * np.uint16(65535))
    (deep if mode == "I;16" else Image.fromarray(GREY > 99).convert(mode)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_label(tmp_path / "a.png").voxels[:, :, 0].T, GREY > 99)


@pytest.mark.parametrize("quality", [50, 75, 95])
def test_a_jpeg_mask_is_mapped_and_that_is_said(tmp_path, quality):
    disc = np.hypot(*np.indices((90, 70)) - 33) < 21
    Image.fromarray(disc).convert("RGB").save(tmp_path / "a.jpg", quality=quality)
    label = read_label(tmp_path / "a.jpg")
    np.testing.assert_array_equal(label.voxels[:, :, 0].T, disc)
    assert label.notes == ("white is read as label 1",)


def test_a_mask_fits_a_photo_as_it_is_shown_and_reads_back(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREY).save(photo := tmp_path / "a.jpg", exif=exif, quality=100)
    voxels = read_scan(photo).voxels
    np.testing.assert_allclose(voxels[:, :, 0].T.astype(int), np.rot90(GREY, -1), atol=3)
    for _ in range(2):
        write_mask(tmp_path / "a_seg.png", voxels // 64, photo)
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "a_seg.png")), voxels[:, :, 0].T // 64)
    np.testing.assert_array_equal(read_label(tmp_path / "a_seg.png").voxels, voxels // 64)


def test_unreadable_and_unsupported_files_are_rejected(tmp_path, monkeypatch):
    Image.fromarray(GREY).save(image := tmp_path / "a.png")
    Image.fromarray(GREY // 64 + 99).save(tmp_path / "a_mask.jpg")
    (tmp_path / "cut.png").write_bytes(image.read_bytes()[:100])
    with assert_user_error("cut.png: cannot be read"):
        read_scan(tmp_path / "cut.png")
    with assert_user_error("not white on black, and JPEG has changed"):
        read_label(tmp_path / "a_mask.jpg")
    Image.fromarray(GREY).save(tmp_path / "stack.tif", append_images=[Image.fromarray(GREY)], save_all=True)
    with assert_user_error("has 2 pages"):
        read_raster(tmp_path / "stack.tif")
    with assert_user_error("not a generated mask"):
        write_mask(image, GREY[:, :, None], image)
    with assert_user_error("reads only .nii.gz"):
        LoadImageVolumed("image")({"image": image})
    with assert_user_error("reads only .png"):
        LoadImageVolumed("image", "busi")({"image": save_nifti(tmp_path / "a.nii", GREY[:, :, None])})
    monkeypatch.setattr("medseg_networks.io.volume.MAX_IMAGE_PIXELS", 239)
    with assert_user_error("the limit is 239"):
        read_scan(image)


@pytest.mark.parametrize("suffix", ["gif", "bmp"])
def test_gif_and_bmp_are_read(tmp_path, suffix):
    Image.fromarray(GREY).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_scan(tmp_path / f"a.{suffix}").voxels[:, :, 0].T, GREY)


@pytest.mark.parametrize("name", ["mask.png", "mask.nii.gz"])
def test_label_values_above_255_are_written_unchanged(tmp_path, name):
    mask = np.array([0, 205, 500], np.uint16)[GREY.T % 3][..., None]
    write_mask(tmp_path / name, mask, save_nifti(tmp_path / "a.nii", mask))
    np.testing.assert_array_equal(read_scan(tmp_path / name).voxels, mask)
