"""Reading scanner vendors' formats and DICOM slides through OpenSlide."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from openslide import OpenSlide, OpenSlideCache

from medseg_networks.io.slides.slide import Level, Slide, remove_alpha
from medseg_networks.io.tiff import translate_decode_errors

CACHE_BYTES = 2**27  # a row of tiles, which several reads share


def is_vendor_format(path: Path) -> bool:
    """Return whether OpenSlide is needed. For a generic TIFF it would ignore OME's metadata."""
    return OpenSlide.detect_format(path) not in (None, "generic-tiff")


def open_vendor_slide(path: Path) -> Slide:
    """Open a slide. Where the format states the bounds of the scanned area, it is cropped to them, as in QuPath."""
    with translate_decode_errors(path):
        file = OpenSlide(path)
        file.set_cache(OpenSlideCache(CACHE_BYTES))
    properties: Any = {
        key.removeprefix("openslide."): file.properties[key] for key in file.properties if "openslide." in key
    }
    x, y = (int(properties.get(f"bounds-{axis}", 0)) for axis in "xy")
    width, height = (
        int(properties.get(f"bounds-{n}", s)) for n, s in zip(("width", "height"), file.dimensions, strict=True)
    )

    def read_region(level: int, rows: slice, columns: slice) -> np.ndarray:
        step = file.level_downsamples[level]
        corner = x + round(columns.start * step), y + round(rows.start * step)
        with translate_decode_errors(path):
            region = file.read_region(corner, level, (columns.stop - columns.start, rows.stop - rows.start))
        return remove_alpha(np.asarray(region))

    levels = [
        Level((max(1, round(height / step)), max(1, round(width / step))), partial(read_region, level), step)
        for level, step in enumerate(file.level_downsamples)
    ]
    return Slide(
        path, levels, (float(properties["mpp-y"]), float(properties["mpp-x"])) if "mpp-x" in properties else None
    )
