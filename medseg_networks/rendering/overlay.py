"""Images of masks on their scans."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import maximum_filter

from medseg_networks.io.raster import PALETTE

PANEL_SIZE = 384
SOFT_TISSUE_HU = (-160.0, 240.0)
MAX_AIR_HU = -500
OVERLAY_ALPHA = 130
BLURRED_SIZE = 20  # Text is illegible in an image of this many pixels on a side.
SHARP_MARGIN = 24

Size = tuple[int, int]


def orient_for_display(plane: np.ndarray) -> np.ndarray:
    """Return a slice of a slices-first volume with the patient's right on the left, or a 2D image as it was stored."""
    return plane.T[::-1, ::-1]


def compute_window(voxels: np.ndarray) -> tuple[float, float]:
    """Return the intensities to show as black and white: a soft-tissue window for CT, else robust percentiles."""
    values = np.nan_to_num(voxels.astype(np.float32), posinf=0, neginf=0)
    low, high = SOFT_TISSUE_HU if values.min() < MAX_AIR_HU else np.percentile(values, (0.5, 99.5))
    return float(low), float(high)


def _resize_labels(mask: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))


def _render_grey(scan: np.ndarray | None, window: tuple[float, float], size: Size) -> np.ndarray:
    if scan is None:
        return np.zeros(size[::-1], np.uint8)
    low, high = window
    scaled = (scan.astype(np.float32) - low) * (255 / (high - low or 1))
    grey = np.fmin(np.fmax(scaled, 0), 255).astype(np.uint8)  # Unlike clip, fmax replaces NaN.
    return np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.BILINEAR))


def _blur_background(grey: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Blur all but the surroundings of `foreground`. The top and bottom, where scanners print names, always are."""
    image = Image.fromarray(grey)
    blurred = image.resize((BLURRED_SIZE, BLURRED_SIZE), Image.Resampling.BOX).resize(image.size)
    is_sharp = maximum_filter(foreground, 2 * SHARP_MARGIN + 1)
    band_height = max(1, len(grey) // 10)
    is_sharp[:band_height] = False
    is_sharp[-band_height:] = False
    return np.where(is_sharp, grey, np.asarray(blurred))


def _apply_palette(labels: np.ndarray) -> Image.Image:
    image = Image.fromarray(labels)
    image.putpalette(PALETTE[: int(labels.max()) + 1].tobytes())
    return image


def _compute_size(shape: Sequence[int], aspect: float, may_enlarge: bool) -> Size:
    rows, columns = shape
    scale = PANEL_SIZE / max(rows * aspect, columns)
    scale = scale if may_enlarge else min(1, scale)
    return max(1, round(scale * columns)), max(1, round(scale * rows * aspect))


def render_layers(
    scan: np.ndarray | None, mask: np.ndarray, window: tuple[float, float], screen: bool = False
) -> dict[str, str]:
    """Render one slice as two images, so that a page can hide the overlay. The page corrects the aspect ratio.

    Args:
        scan: the intensities (rows, columns), or None.
        mask: the labels on the same grid.
        window: the result of `compute_window`.
        screen: whether the scan may show a patient's name. It is then sharp only near the mask.

    Returns:
        The data URLs of the "scan" and, unless the mask is empty, of the translucent "overlay".
    """
    size = _compute_size(mask.shape, 1.0, may_enlarge=screen)
    labels = _resize_labels(mask, size)
    grey = _render_grey(scan, window, size)
    layers = {"scan": to_data_url(Image.fromarray(_blur_background(grey, labels > 0) if screen else grey))}
    if labels.any():
        alphas = bytes([0] + [OVERLAY_ALPHA] * int(labels.max()))
        layers["overlay"] = to_data_url(_apply_palette(labels), "png", transparency=alphas)
    return layers


def render_overlay(
    scan: np.ndarray | None, masks: Mapping[str, np.ndarray], aspect: float = 1.0, screen: bool = False
) -> Image.Image:
    """Render one slice under each of several masks, side by side.

    Args:
        scan: the intensities (rows, columns), or None.
        masks: the labels on the same grid, by the title of their panel.
        aspect: a pixel's height divided by its width.
        screen: whether the scan may show a patient's name. It is then sharp only near the masks.

    Returns:
        An RGB image.
    """
    size = _compute_size(next(iter(masks.values())).shape, aspect, may_enlarge=True)
    panels = [_resize_labels(mask, size) for mask in masks.values()]
    grey = _render_grey(scan, (0, 1) if scan is None else compute_window(scan[::2, ::2]), size)
    if screen:
        grey = _blur_background(grey, np.any(panels, axis=0))
    labels = np.hstack(panels)
    image = Image.fromarray(np.tile(grey, len(panels))).convert("RGB")
    image.paste(_apply_palette(labels).convert("RGB"), mask=Image.fromarray((labels > 0) * np.uint8(OVERLAY_ALPHA)))
    for index, title in enumerate(masks):
        ImageDraw.Draw(image).text((index * size[0] + 8, 6), title, font_size=18, stroke_width=2, stroke_fill="black")
    return image


def add_scan_panel(scan: np.ndarray | None, masks: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Return `masks` preceded by an empty mask, whose panel shows the scan alone."""
    return masks if scan is None else {"scan": np.zeros(scan.shape, np.uint8), **masks}


def to_data_url(image: Image.Image, image_format: str = "jpeg", **options: Any) -> str:
    """Encode an image as a data URL. `options` are those of Pillow's encoder for `image_format`."""
    buffer = BytesIO()
    image.save(buffer, image_format, quality=80, **options)
    return f"data:image/{image_format};base64,{b64encode(buffer.getvalue()).decode()}"


def build_legend(labels: Sequence[str], values: Iterable[int]) -> dict[str, str]:
    """Return the CSS colour of each label in `values`, by its name."""
    return {labels[value]: f"#{PALETTE[value].tobytes().hex()}" for value in values if value}
