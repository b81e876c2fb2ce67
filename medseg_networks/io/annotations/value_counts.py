"""Counting the stored values and colours of label files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medseg_networks.io.annotations.mask_images import COLOR_OFFSET, WHITE, read_mask_image
from medseg_networks.io.annotations.numbering import round_label_values
from medseg_networks.io.annotations.reader import find_common_grid, read_values
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.formats import RASTER, get_format
from medseg_networks.io.slides.masks import open_mask, read_runs_by_value
from medseg_networks.io.slides.names import TIFF_SUFFIXES, has_suffix


@dataclass
class ValueCounts:
    """The contents of one label file.

    Attributes:
        values: the number of voxels of each stored value.
        colors: that of each colour code, if the file is a mask image.
        palette: the colour code of each value, if the values are palette indices.
    """

    path: Path
    values: Counter[float] = field(default_factory=Counter)
    colors: Counter[float] = field(default_factory=Counter)
    palette: dict[float, float] = field(default_factory=dict)


def _count_values(array: np.ndarray) -> Counter[float]:
    flat = array.ravel("K")
    values, counts = np.unique(flat[flat != 0], return_counts=True)
    totals: Counter[float] = Counter({0: flat.size - int(counts.sum())})
    for value, count in zip(round_label_values(values), counts.tolist(), strict=True):
        totals[value] += count
    return +totals


def _count_mask_image(path: Path) -> ValueCounts:
    mask = read_mask_image(path)
    counts = ValueCounts(path, _count_values(mask.values), _count_values(mask.colors))
    if mask.has_palette:
        lookup = np.zeros(256, np.int32)
        lookup[mask.values] = mask.colors
        counts.palette = {value: int(lookup[int(value)]) for value in counts.values}
    return counts


def _count_tiff_mask(path: Path) -> ValueCounts:
    mask = open_mask(path)
    areas: Counter[float] = Counter({value: runs.area for value, runs in read_runs_by_value(mask).items()})
    areas[0] = mask.shape[0] * mask.shape[1] - areas.total()
    return ValueCounts(path, +areas, +areas)


def count_label_values(source: LabelSource, is_slide: bool = False) -> list[ValueCounts]:
    """Return the counts of each mask image of `source`, or those of its volume."""
    path = source.files[0]
    if source.is_drawing or has_suffix(path, ".csv"):  # Polygons without a class and Kaggle's runs are label 1.
        return [ValueCounts(path, Counter([0, 1]))]
    if is_slide and has_suffix(path, TIFF_SUFFIXES):
        return [_count_tiff_mask(path)]
    if get_format(path) == RASTER:
        return [_count_mask_image(file) for file in source.files]
    return [ValueCounts(path, _count_values(read_values(source, find_common_grid([source])).voxels))]


def needs_color_decoding(files: Sequence[ValueCounts]) -> bool:
    """Return whether a data set's mask images must be decoded by colour.

    That is so if one has true colours, or if palette indices do not mean the same in all files. Image editors number
    the colours of each file separately.
    """
    if any(code >= COLOR_OFFSET for file in files if not file.palette for code in file.colors):
        return True
    colors_by_index = defaultdict(set)
    for file in files:
        for index, color in file.palette.items():
            colors_by_index[index].add(color)
    if any(len(colors) > 1 for colors in colors_by_index.values()):
        return True
    palette = {index: colors.pop() for index, colors in colors_by_index.items()}
    has_black_at_other_index = palette.get(0, 0) != 0 and 0 in palette.values()
    has_white_as_grey_level = any(WHITE in file.colors for file in files if not file.palette)
    has_white_at_other_index = any(color == WHITE != index for index, color in palette.items())
    return has_black_at_other_index or (has_white_as_grey_level and has_white_at_other_index)
