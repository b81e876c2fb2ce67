"""Cropping a slide to a region, without reading it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io.slides.slide import Level, Slide


def _crop_level(level: Level, start: np.ndarray, stop: np.ndarray) -> Level:
    first = np.minimum((start / level.downsample).round(), np.subtract(level.shape, 1))
    last = np.clip((stop / level.downsample).round(), first + 1, level.shape)
    top, left = first.astype(int).tolist()
    height, width = (last - first).astype(int).tolist()

    def read_region(rows: slice, columns: slice) -> np.ndarray:
        return level.read(slice(top + rows.start, top + rows.stop), slice(left + columns.start, left + columns.stop))

    return Level((height, width), read_region, level.downsample)


def crop_slide(slide: Slide, location: Sequence[float], size: Sequence[float]) -> Slide:
    """Crop to `size` (width, height) from `location` (x, y), in pixels of level 0. A side of 0 reaches the border."""
    start = np.array(location, int)[::-1]
    sides = np.array(size, int)[::-1]
    stop = np.where(sides, np.minimum(start + sides, slide.shape), slide.shape)
    if start.min() < 0 or (stop <= start).any():
        raise MedsegError(f"{slide.source}: the region at {list(location)} is not within its {slide.size_text} pixels")
    return replace(slide, levels=[_crop_level(level, start, stop) for level in slide.levels])
