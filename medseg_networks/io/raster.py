"""Reading 2D images as volumes of one slice, and writing their masks as PNG."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngInfo
from scipy.ndimage import binary_erosion

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io import colors, tiff
from medseg_networks.io.volume import MAX_IMAGE_PIXELS, Volume, check_image_size, from_image

SUFFIXES = (".png", ".jpg", ".jpeg", *tiff.SUFFIXES, ".gif", ".bmp")
MAX_PIXELS = MAX_IMAGE_PIXELS
COLOURS = np.array(
    [
        *[(0, 114, 178), (230, 159, 0), (0, 158, 115), (255, 150, 200)],
        *[(215, 40, 40), (70, 235, 235), (215, 250, 60), (170, 40, 220)],
        *[(140, 90, 40), (180, 180, 255), (40, 220, 40), (255, 235, 190)],
        *[(40, 40, 200), (150, 20, 90), (110, 130, 20), (255, 110, 70)],
    ],
    np.uint8,
)
PALETTE = np.vstack([np.zeros((1, 3), np.uint8), np.resize(COLOURS, (255, 3))])
DEEP_GREY_MODES = ("I", "I;16", "I;16B", "F")
JPEG_NOISE = 48
ORIENTATION_TAG = 274
TIFF_MAGIC_NUMBERS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    """Open a PNG, JPEG, TIFF, GIF or BMP file of one page with Pillow. Its size is checked before it is decoded."""
    try:
        with Image.open(path, formats=("PNG", "JPEG", "TIFF", "GIF", "BMP")) as image:
            check_image_size(path, image.size)
            if image.format != "MPO" and (page_count := getattr(image, "n_frames", 1)) > 1:
                raise MedsegError(f"{path}: has {page_count} pages; save each as a separate image")
            yield image
    except MedsegError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise MedsegError(f"{path}: cannot be read as a 2D image ({format_error(error)}); export it again") from error


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return `pixels` as they are displayed, given the EXIF or TIFF `orientation`, 1 to 8."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _read_with_pillow(path: Path) -> tuple[np.ndarray, colors.PixelFormat]:
    with open_image(path) as image:
        if image.format == "PNG" and image.mode != "I;16" and ";16" in str(image.tile[0][3]):
            import imagecodecs  # Pillow keeps only the high byte of 16-bit colours.

            with tiff.translate_decode_errors(path):
                pixels = imagecodecs.png_decode(path.read_bytes())
            pixels = _apply_orientation(pixels, image.getexif().get(ORIENTATION_TAG, 1))
        else:
            displayed = ImageOps.exif_transpose(image)
            mode = image.mode if image.mode in DEEP_GREY_MODES else "RGBA" if image.has_transparency_data else "RGB"
            pixels = np.atleast_3d(np.asarray(displayed if displayed.mode == mode else displayed.convert(mode)))
    space = colors.RGB if pixels.shape[2] > 2 else colors.GREY
    color_count = colors.CHANNEL_COUNTS[space]
    white_level = 255 if pixels.dtype == np.uint8 else colors.infer_white_level(pixels[..., :color_count])
    return pixels, colors.PixelFormat(space, white_level, pixels.shape[2] > color_count)


def _read_with_tifffile(path: Path) -> tuple[np.ndarray, colors.PixelFormat]:
    with tiff.open_complete_tiff(path) as file:
        series = file.series[0]
        page = series.keyframe
        size = (page.imagewidth, page.imagelength)
        check_image_size(path, size)
        check_image_size(path, page.chunks[:2])
        channel_count = prod(series.shape) // prod(size)
        page_count = sum(len(other.pages) for other in file.series if other.keyframe.shape == page.shape)
        if page_count > 1 and not (series.axes == "CYX" and page_count == 3):
            raise MedsegError(f"{path}: has {page_count} pages; save each as a separate image")
        space = tiff.get_color_space(page, channel_count)
        if space is None or series.dtype.kind not in "buif":
            raise MedsegError(f"{path}: has {channel_count} channel(s) of {series.dtype}; save it as grey or RGB")
        if space == colors.YCBCR and page.is_subsampled:  # tifffile cannot upsample the chroma; libtiff can.
            return _read_with_pillow(path)
        stored = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [0, 1])
        pixels = _apply_orientation(stored.reshape(*size[::-1], -1), page.tags.valueof(ORIENTATION_TAG, 1))
        return pixels, tiff.read_pixel_format(series, space, channel_count, lambda: pixels)


def _read_pixels(path: Path) -> tuple[np.ndarray, colors.PixelFormat]:
    """Return the stored values (height, width, channels) in their displayed orientation, and their format."""
    with tiff.translate_decode_errors(path), path.open("rb") as file:
        is_tiff = file.read(4) in TIFF_MAGIC_NUMBERS
    return _read_with_tifffile(path) if is_tiff else _read_with_pillow(path)


def read_raster(path: Path, colour: bool = False) -> Volume:
    """Read a 2D image as a viewer displays it.

    Args:
        path: the image's file.
        colour: whether to return uint8 RGB (width, height, 1, 3) instead of grey values (width, height, 1). Grey
            values of more than 8 bits are kept.
    """
    pixels, pixel_format = _read_pixels(path)
    if not colour and pixels.itemsize > 1 and pixel_format.space in (colors.GREY, colors.INVERTED_GREY):
        grey = pixels[..., 0].astype(np.float32)
        return from_image(grey if pixel_format.space == colors.GREY else pixel_format.white_level - grey, path)
    rgb = pixel_format.convert_to_rgb(pixels)[..., :3]
    return from_image(np.array(rgb if colour else Image.fromarray(rgb).convert("L")), path)


def read_colours(path: Path) -> tuple[np.ndarray, tuple[float, float]]:
    """Return uint8 (height, width, RGB or RGBA) as displayed, and the horizontal and vertical dots per inch or 0."""
    pixels, pixel_format = _read_pixels(path)
    resolution = (0, 0)
    if not path.name.lower().endswith(tiff.SUFFIXES):
        with open_image(path) as image:
            resolution = image.info.get("dpi", resolution)
    return pixel_format.convert_to_rgb(pixels), (float(resolution[0]), float(resolution[1]))


def read_raster_label(path: Path) -> Volume:
    """Read a mask's palette indices, or else its grey values. White on black is label 1."""
    with open_image(path) as image:
        displayed = ImageOps.exif_transpose(image)
        is_lossy = image.format in ("JPEG", "MPO")
        values = np.asarray(displayed if displayed.mode in ("P", *DEEP_GREY_MODES) else displayed.convert("L"))
    white = 65535 if values.dtype.itemsize == 2 else 255
    if is_lossy:
        # Compression causes ringing at edges, but leaves no whole area grey.
        is_grey = (values > JPEG_NOISE) & (values < white - JPEG_NOISE)
        if binary_erosion(is_grey, np.ones((3, 3))).any() or 0 < values.max() < white - JPEG_NOISE:
            raise MedsegError(f"{path}: is not white on black, and JPEG has changed its values; save the mask as PNG")
    elif not ((values == white) | (values == 0)).all():
        return from_image(values.astype(np.uint8 if values.dtype == np.uint8 else np.float32), path)
    return from_image((values > white // 2).astype(np.uint8), path, ("white is read as label 1",))


def read_signature(path: Path) -> str:
    """Return the PNG text "Software", in which a generated mask has its signature."""
    with open_image(path) as image:
        return str(image.info.get("Software"))


def write_raster_mask(path: Path, mask: np.ndarray, signature: str) -> None:
    """Write `mask` (width, height, 1) as a PNG of label values: with a palette, or in 16 bits if any exceeds 255."""
    has_palette = mask.itemsize == 1 or mask.max() <= 255
    image = Image.fromarray(mask[:, :, 0].T.astype(np.uint8 if has_palette else np.uint16))
    if has_palette:
        image.putpalette(PALETTE.tobytes())
    text = PngInfo()
    text.add_text("Software", signature)
    image.save(path, "PNG", pnginfo=text)
