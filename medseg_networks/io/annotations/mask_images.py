"""Decoding 2D mask images.

A pixel is decoded to a value (a grey level or a palette index) or to a colour code. Which of the two applies, and
which label it stands for, is decided for a whole data set; see `survey.py`.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from medseg_networks.io.raster import DEEP_GREY_MODES, open_image, read_raster_label

WHITE = 255
WHITE_VALUES = (WHITE, 65535)
COLOR_OFFSET = 2**24  # The code of a grey is its level, and that of any other colour is this plus 0xRRGGBB.
COLOR_TEXT = re.compile(r"#[0-9a-f]{6}", re.IGNORECASE)


@dataclass(frozen=True)
class MaskImage:
    """The two decodings of a mask, each (height, width).

    Attributes:
        values: palette indices, or else grey levels.
        colors: colour codes. Transparent pixels are black.
        has_palette: whether `values` are palette indices.
    """

    values: np.ndarray
    colors: np.ndarray
    has_palette: bool = False


def encode_colors(pixels: np.ndarray) -> np.ndarray:
    """Return the colour codes of uint8 `pixels` (…, RGB or RGBA).

    A pixel with less than half of the greatest alpha is black. If the visible pixels are black or white, alpha is the
    mask and gives their grey level.
    """
    red, green, blue = (pixels[..., channel].astype(np.int32) for channel in range(3))
    codes = np.where((red == green) & (green == blue), red, COLOR_OFFSET + (red << 16) + (green << 8) + blue)
    if pixels.shape[-1] == 3 or (alpha := pixels[..., 3]).min() == WHITE:
        return codes
    visible = codes[alpha > 0]
    if (visible == 0).all() or (visible == WHITE).all():
        return alpha.astype(np.int32) if alpha.min() < alpha.max() else codes * (alpha > 0)
    if not (visible == WHITE).any() and (alpha == 0).mean() > (visible == 0).sum() / alpha.size:
        codes[codes == 0] = WHITE  # Opaque black on a transparent background is drawn, like any other colour.
    return codes * (alpha >= alpha.max() / 2)


def parse_color(text: str) -> int:
    """Return the code of a colour such as "#ff0000"."""
    return int(encode_colors(np.frombuffer(bytes.fromhex(text[1:]), np.uint8)))


def format_color(code: int) -> str:
    """Return a colour code as text such as "#ff0000"."""
    return f"#{code - COLOR_OFFSET if code >= COLOR_OFFSET else code * 0x010101:06x}"


def format_value(value: float) -> str:
    """Return a stored value or a colour code as a message shows it."""
    return format_color(int(value)) if COLOR_OFFSET <= value < 2 * COLOR_OFFSET else f"{value:g}"


def read_mask_image(path: Path) -> MaskImage:
    """Read a PNG, GIF, BMP or TIFF mask, or a white-on-black JPEG mask, as a viewer displays it."""
    with open_image(path) as stored:
        is_lossy = stored.format in ("JPEG", "MPO")
        image = ImageOps.exif_transpose(stored)
    if is_lossy:
        values = read_raster_label(path).voxels[:, :, 0].T * np.uint8(WHITE)
        return MaskImage(values, values)
    if image.mode in DEEP_GREY_MODES or (image.mode in ("1", "L") and not image.has_transparency_data):
        values = np.asarray(image.convert("L") if image.mode == "1" else image)
        return MaskImage(values, values)
    colors = encode_colors(np.asarray(image.convert("RGBA")))
    if image.mode == "P":
        return _decode_palette_image(image, colors)
    return MaskImage(np.where(colors < COLOR_OFFSET, colors, np.asarray(image.convert("L"))).astype(np.uint8), colors)


def _decode_palette_image(image: Image.Image, colors: np.ndarray) -> MaskImage:
    """The indices of a black and white palette are arbitrary, so such an image has grey levels as its values."""
    indices = np.asarray(image)
    is_white = colors == WHITE
    color_count = int(is_white.any()) + int(not is_white.all())
    if (is_white | (colors == 0)).all() and len(image.getcolors() or ()) == color_count:
        return MaskImage(colors.astype(np.uint8), colors)
    return MaskImage(indices, colors, has_palette=True)
