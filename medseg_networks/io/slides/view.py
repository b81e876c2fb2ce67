"""A slide at another resolution."""

from math import ceil, floor

import numpy as np
from PIL import Image

from medseg_networks.io.slides.slide import Slide

PIXELS_PER_READ = 2**21
TOLERANCE = 1.05  # A level that is too coarse by this factor is still used.


class View:
    """The slide in square pixels of about `mpp` µm, over the same field, from the coarsest level that is fine enough.

    `step` is a pixel's height and width in pixels of level 0. Regions that are read apart fit together without a seam.
    """

    def __init__(self, slide: Slide, mpp: float) -> None:
        assert slide.mpp
        rows, columns = (max(1, round(side * size / mpp)) for side, size in zip(slide.shape, slide.mpp, strict=True))
        self.slide = slide
        self.shape = (rows, columns)
        self.step = (slide.shape[0] / rows, slide.shape[1] / columns)
        fine = [level for level in slide.levels if level.downsample <= TOLERANCE * min(self.step)]
        self.level = fine[-1] if fine else slide.levels[0]
        self._ratios = [step / self.level.downsample for step in self.step]
        self._binning = max(1, int(TOLERANCE * min(self._ratios)))  # Binning first is several times faster.

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """Return uint8 (rows, columns, 3). The level is read a bounded number of pixels at a time."""
        height = max(1, int(PIXELS_PER_READ / (self._ratios[0] * self._ratios[1] * (columns.stop - columns.start))))
        tops = range(rows.start, rows.stop, height)
        return np.concatenate(
            [self._resample_region(slice(top, min(top + height, rows.stop)), columns) for top in tops]
        )

    def _locate_source(self, axis: int, span: slice) -> tuple[slice, float, float]:
        """Return the level's range that the filter needs, in whole bins, and the span's start and stop in those."""
        ratio = self._ratios[axis] / self._binning
        side = self.level.shape[axis]
        bins = ceil(side / self._binning)
        support = 0 if ratio == 1 else max(ratio, 1)
        start = min(span.start * ratio, bins - min(ratio, 1))
        stop = min(span.stop * ratio, bins)
        first = max(0, floor(start - support))
        last = ceil(stop + support)
        return slice(first * self._binning, min(last * self._binning, side)), start - first, stop - first

    def _resample_region(self, rows: slice, columns: slice) -> np.ndarray:
        source_rows, top, bottom = self._locate_source(0, rows)
        source_columns, left, right = self._locate_source(1, columns)
        binned = Image.fromarray(self.level.read(source_rows, source_columns)).reduce(self._binning)
        size = columns.stop - columns.start, rows.stop - rows.start
        return np.asarray(binned.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom)))
