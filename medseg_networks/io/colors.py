"""Converting pixels of any bit depth and colour space to 8-bit RGB."""

from dataclasses import dataclass

import numpy as np

RGB = "RGB"
GREY = "grey"
INVERTED_GREY = "inverted grey"
PALETTE_INDEX = "palette"
CMYK = "CMYK"
YCBCR = "YCbCr"
CIELAB = "CIELAB"
ICCLAB = "ICCLAB"
CHANNEL_COUNTS = {RGB: 3, GREY: 1, INVERTED_GREY: 1, PALETTE_INDEX: 1, CMYK: 4, YCBCR: 3, CIELAB: 3, ICCLAB: 3}
CAMERA_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32, 64)
YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)  # ITU-R BT.601


def infer_white_level(pixels: np.ndarray, stated_bits: int | None = None) -> float:
    """Return the value of full intensity. Cameras store 10, 12 or 14 bits in 16, often without stating it.

    Args:
        pixels: a sample of the colour channels.
        stated_bits: the significant bits according to the file. They count if they are fewer than the type's, and
            hold the values.
    """
    maximum = float(np.max(pixels, where=np.isfinite(pixels), initial=0))
    if pixels.dtype.kind == "f" and maximum < 2:
        return 1.0
    if stated_bits and stated_bits < 8 * pixels.itemsize and maximum < 2**stated_bits:
        return 2.0**stated_bits - 1
    return next((2.0**bits - 1 for bits in CAMERA_BIT_DEPTHS if maximum < 2**bits), maximum)


def scale_to_uint8(pixels: np.ndarray, white_level: float) -> np.ndarray:
    """Return `pixels` with 0 to `white_level` mapped to 0 to 255."""
    if pixels.dtype == np.uint8 and white_level == 255:
        return pixels
    scaled = np.nan_to_num(pixels * np.float32(255 / white_level), copy=False)
    return scaled.round().clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class PixelFormat:
    """How stored values represent colours.

    Attributes:
        space: one of the keys of `CHANNEL_COUNTS`.
        white_level: the value of full intensity.
        has_alpha: whether an alpha channel follows the colour channels.
        palette: uint8 (entries, 3), for `PALETTE_INDEX`.
    """

    space: str = RGB
    white_level: float = 255
    has_alpha: bool = False
    palette: np.ndarray | None = None

    def get_white(self) -> list[float]:
        """Return the stored values of the colour channels for white."""
        if self.palette is not None:
            return [self.palette.sum(1).argmax()]
        middle = (self.white_level + 1) // 2
        chroma = {YCBCR: middle, ICCLAB: middle, CIELAB: 0}.get(self.space, self.white_level)
        white = [self.white_level, chroma, chroma][: CHANNEL_COUNTS[self.space]]
        return [0] * CHANNEL_COUNTS[self.space] if self.space in (CMYK, INVERTED_GREY) else white

    def convert_to_rgb(self, pixels: np.ndarray) -> np.ndarray:
        """Return stored `pixels` (rows, columns, channels) as uint8 RGB, or as RGBA if they have alpha."""
        count = CHANNEL_COUNTS[self.space]
        rgb = self._convert_colors(pixels[..., :count])
        if not self.has_alpha:
            return rgb
        return np.dstack([rgb, scale_to_uint8(pixels[..., count], self.white_level)])

    def _convert_colors(self, values: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            return self.palette[values[..., 0].astype(np.intp)]
        if self.space in (RGB, GREY):
            scaled = scale_to_uint8(values, self.white_level)
            return scaled if self.space == RGB else scaled.repeat(3, 2)
        fractions = values / np.float32(self.white_level)
        middle = np.float32((self.white_level + 1) / 2 / self.white_level)
        if self.space == INVERTED_GREY:
            fractions = (1 - fractions).repeat(3, 2)
        elif self.space == CMYK:
            fractions = (1 - fractions[..., :3]) * (1 - fractions[..., 3:])
        elif self.space == YCBCR:
            fractions = (fractions - np.array([0, middle, middle], np.float32)) @ YCBCR_TO_RGB
        else:
            from skimage.color import lab2rgb

            chroma = fractions[..., 1:]
            # CIELAB stores a* and b* in two's complement, and ICCLAB with an offset.
            chroma = chroma - (middle if self.space == ICCLAB else 2 * middle * (chroma >= middle))
            fractions = lab2rgb(np.dstack([100 * fractions[..., 0], 128 * chroma / middle]))
        return scale_to_uint8(fractions, 1)
