"""TIFF files of every bit depth and colour space, as 2D images, slides and stacks."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from skimage.color import rgb2lab

from medseg_networks import find_images
from medseg_networks.io.formats import RASTER, TIFF_STACK, get_format, read_label, read_scan
from medseg_networks.io.masks import write_mask
from medseg_networks.io.raster import read_raster
from medseg_networks.io.slides.opening import open_slide
from tests.helpers import assert_user_error

RANDOM = np.random.default_rng(0)
COLORMAP = RANDOM.integers(40, 256, (256, 3), np.uint8)
INDICES = RANDOM.integers(0, 256, (5, 7), np.uint8).repeat(8, 0).repeat(8, 1)
RGB = COLORMAP[INDICES]
STACK = RANDOM.integers(0, 4000, (6, 12, 20), np.uint16)  # pages, rows, columns


def scale_bits(pixels, bits, dtype=np.uint16):
    return (pixels / 255 * (2**bits - 1)).round().astype(dtype)


COLOR_FORMATS = {
    "10 bits in 16": (scale_bits(RGB, 10), {}),
    "12 bits in 16": (scale_bits(RGB, 12), {}),
    "12 significant bits": (scale_bits(RGB, 12), {"ome": True, "metadata": {"SignificantBits": 12}}),
    "16 bits that claim 12": (scale_bits(RGB, 16), {"ome": True, "metadata": {"SignificantBits": 12}}),
    "12 bits packed": (scale_bits(RGB, 12), {"bitspersample": 12}),
    "8 bits in 16": (RGB.astype(np.uint16), {}),
    "32 bits": (scale_bits(RGB, 32, np.uint32), {}),
    "float to 1": (RGB / np.float32(255), {}),
    "float to 255": (RGB.astype(np.float64), {}),
    "palette": (INDICES, {"photometric": "palette", "colormap": COLORMAP.T * np.uint16(257)}),
    "CMYK": (np.dstack([255 - RGB, 0 * INDICES]), {"photometric": "separated"}),
    "YCbCr": (np.asarray(Image.fromarray(RGB).convert("YCbCr")), {"photometric": "ycbcr", "subsampling": (1, 1)}),
    "CIELAB": ((rgb2lab(RGB) * [2.55, 1, 1]).round().astype(int).astype(np.uint8), {"photometric": "cielab"}),
    "JPEG": (RGB, {"compression": "jpeg", "compressionargs": {"level": 100}, "subsampling": (1, 1)}),
    "an unspecified extra sample": (np.dstack([RGB, 0 * INDICES]), {"extrasamples": ["unspecified"]}),
}


@pytest.mark.parametrize("name", COLOR_FORMATS)
def test_every_color_format_gives_the_same_rgb_as_an_image_and_as_a_slide(tmp_path, name):
    stored, options = COLOR_FORMATS[name]
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **{"photometric": "rgb", **options})
    image = read_raster(path, colour=True).voxels[:, :, 0].swapaxes(0, 1)
    np.testing.assert_allclose(image.astype(int), RGB, atol={"YCbCr": 3, "JPEG": 3, "CIELAB": 6}.get(name, 0))
    np.testing.assert_array_equal(open_slide(path).levels[0].read(slice(3, 40), slice(5, 50)), image[3:40, 5:50])


def test_a_png_with_12_bit_colors_is_scaled(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(scale_bits(RGB, 12)))
    np.testing.assert_array_equal(read_raster(tmp_path / "a.png", colour=True).voxels[:, :, 0].swapaxes(0, 1), RGB)


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize(("bits", "dtype"), [(1, "?"), (2, "u1"), (4, "u1"), (8, "u1"), (12, "u2"), (16, "u2")])
def test_grey_images_of_every_depth_are_read_as_displayed(tmp_path, bits, dtype, photometric):
    values = scale_bits(INDICES, bits, int)
    stored = values if photometric == "minisblack" else 2**bits - 1 - values
    tifffile.imwrite(tmp_path / "a.tif", stored.astype(dtype), photometric=photometric, bitspersample=bits)
    expected = values if bits > 8 else values * 255 // (2**bits - 1)
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").voxels[:, :, 0].T, expected)


@pytest.mark.parametrize("dtype", ["i2", "u4", "f2", "f8"])
def test_signed_and_floating_point_grey_values_are_kept(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", values := (INDICES - 99.0 * (dtype != "u4")).astype(dtype))
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").voxels[:, :, 0].T, values)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_tag_is_applied_as_pillow_applies_it(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", INDICES, extratags=[(274, "H", 1, orientation)])
    reference = Image.fromarray(INDICES)
    reference.getexif()[274] = orientation
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").voxels[:, :, 0].T, ImageOps.exif_transpose(reference))


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (2, 4), "metadata": {"axes": "ZYX", "spacing": 3, "unit": "mm"}},
        {"imagej": True, "resolution": (20, 40), "truncate": True, "metadata": {"spacing": 0.3, "unit": "cm"}},
        {"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeX": 500, "PhysicalSizeY": 250, "PhysicalSizeZ": 3000}},
    ],
)
def test_a_stack_has_its_spacing_and_so_has_its_mask(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, **options)
    volume = read_scan(path)
    np.testing.assert_array_equal(volume.voxels, STACK.T)
    np.testing.assert_allclose(volume.affine, np.diag([-0.5, -0.25, 3, 1]))
    assert (volume.measured, volume.oriented) == (True, False)
    write_mask(tmp_path / "mask.nii.gz", mask := (STACK.T > 999).astype(np.uint8), path)
    np.testing.assert_array_equal(read_label(tmp_path / "mask.nii.gz").align_to(volume), mask)


@pytest.mark.parametrize("writer", ["at once", "page by page", "Pillow"])
def test_a_stack_without_metadata_has_no_spacing(tmp_path, writer):
    path = tmp_path / "a.tiff"
    if writer == "Pillow":
        Image.fromarray(STACK[0]).save(path, save_all=True, append_images=map(Image.fromarray, STACK[1:]))
    else:
        for part in [STACK] if writer == "at once" else STACK:
            tifffile.imwrite(path, part, append=True, compression="zlib")
    volume = read_scan(path)
    np.testing.assert_array_equal(volume.voxels, STACK.T)
    assert not volume.measured


@pytest.mark.parametrize(("axes", "channels"), [("TZYX", 1), ("ZCYX", 2)])
def test_a_hyperstack_has_its_frames_or_channels_last(tmp_path, axes, channels):
    stored = np.stack([STACK, STACK // 2], axes.index("T" if channels == 1 else "C"))
    tifffile.imwrite(tmp_path / "a.tif", stored, imagej=True, metadata={"axes": axes})
    volume = read_scan(tmp_path / "a.tif", channels, cine=True)
    np.testing.assert_array_equal(volume.voxels, np.stack([STACK.T, STACK.T // 2], 3))


def test_stacks_are_distinguished_from_2d_images(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", STACK)
    tifffile.imwrite(tmp_path / "composite.tif", RGB.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    assert [get_format(tmp_path / name) for name in ("stack.tif", "composite.tif")] == [TIFF_STACK, RASTER]
    assert [case.name for case in find_images(tmp_path)] == ["stack"]
    images = find_images(tmp_path, layout="busi")
    assert [case.name for case in images] == ["composite"]
    assert "several pages" in images.skipped[0].reason
    np.testing.assert_array_equal(read_raster(tmp_path / "composite.tif", True).voxels[:, :, 0].swapaxes(0, 1), RGB)


def test_a_truncated_stack_is_rejected(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, imagej=True, metadata={"axes": "ZYX"})
    content = path.read_bytes()
    for length in np.linspace(10, len(content) - 40, 20).astype(int):
        path.write_bytes(content[:length])
        with assert_user_error("truncated"):
            read_scan(path)
