"""Detecting tissue, and reading a slide in bands that omit its background."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter

from medseg_networks.io.slides.slide import BACKGROUND_VALUE
from medseg_networks.io.slides.view import View

CELL = 8  # Tissue is judged by the mean colour of squares of this many pixels.
BAND = 16 * CELL
MIN_GREEN_ABSORPTION = 14
MIN_CHROMA = 40


def is_tissue(colours: np.ndarray) -> np.ndarray:
    """Return which RGB values are stained. Most stains absorb green; background, shadows and margins are grey."""
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.int16)
    brighter = np.maximum(red, blue)
    chroma = np.maximum(brighter, green) - np.minimum(np.minimum(red, blue), green)
    return (brighter - green >= MIN_GREEN_ABSORPTION) | (chroma >= MIN_CHROMA)


@dataclass(frozen=True)
class Band:
    """Rows of a view at their full width: the `pixels`, the mean colours of their `cells`, and which are `tissue`."""

    pixels: np.ndarray
    cells: np.ndarray
    tissue: np.ndarray


def _find_cells_to_read(view: View, margin: int) -> np.ndarray:
    """Return the cells within `margin` pixels of tissue according to a coarser level, or all if there is none."""
    assert view.slide.mpp
    coarse = View(view.slide, CELL * view.step[1] * view.slide.mpp[1])
    if coarse.level is view.level:
        return np.ones((1, 1), bool)
    tissue = is_tissue(coarse.read(slice(0, coarse.shape[0]), slice(0, coarse.shape[1])))
    return maximum_filter(tissue, 2 * ceil(margin / CELL) + 3)


def iter_bands(view: View, margin: int) -> Iterator[Band]:
    """Yield the whole view. What is over `margin` pixels from any tissue may be left unread, and is then white."""
    needed = _find_cells_to_read(view, margin)
    height, width = view.shape
    cell_height, cell_width = np.divide(view.shape, needed.shape)
    for top in range(0, height, BAND):
        bottom = min(top + BAND, height)
        pixels = np.full((bottom - top, width, 3), BACKGROUND_VALUE, np.uint8)
        if len(indices := np.flatnonzero(needed[int(top / cell_height) : ceil(bottom / cell_height)].any(0))):
            columns = slice(int(indices[0] * cell_width), min(ceil((indices[-1] + 1) * cell_width), width))
            pixels[:, columns] = view.read(slice(top, bottom), columns)
        cells = np.asarray(Image.fromarray(pixels).reduce(CELL))
        yield Band(pixels, cells, is_tissue(cells))
