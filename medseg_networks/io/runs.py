"""A mask as column-major runs, whose memory is proportional to its contours' length and not to its area."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from medseg_networks.io.slides.slide import Shape

NONE = np.zeros(0, np.int64)


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for every integer in every range, the index of its range and the integer itself."""
    counts = np.maximum(stops - starts, 0)
    range_indices = np.repeat(np.arange(len(counts)), counts)
    return range_indices, np.arange(len(range_indices)) + (starts - (np.cumsum(counts) - counts))[range_indices]


def label_linked_runs(run_count: int, first: np.ndarray, second: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of connected components and each run's component, given the pairs of runs that touch."""
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(run_count, run_count))
    return connected_components(links, directed=False)


@dataclass(frozen=True)
class Runs:
    """The pixels from each start to before its stop, counted down the columns from 0, as `column * height + row`.

    Runs are sorted, each lies within one column, and no two in a column touch. `merge_runs` ensures that.
    """

    shape: Shape
    starts: np.ndarray
    stops: np.ndarray

    @property
    def area(self) -> int:
        return int((self.stops - self.starts).sum())

    def find_overlaps(self, other: "Runs", shift: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the index pairs of these runs, moved by `shift`, and `other`'s that overlap, and the pixel counts."""
        starts = self.starts + shift
        stops = self.stops + shift
        indices, other_indices = expand_ranges(
            np.searchsorted(other.stops, starts, "right"), np.searchsorted(other.starts, stops)
        )
        return (
            indices,
            other_indices,
            np.minimum(stops[indices], other.stops[other_indices])
            - np.maximum(starts[indices], other.starts[other_indices]),
        )

    def label_components(self) -> tuple[int, np.ndarray]:
        """Return the number of 4-connected components, and the component of each run."""
        left, right, _ = self.find_overlaps(self, self.shape[0])
        return label_linked_runs(len(self.starts), left, right)

    def resize_to(self, shape: Shape) -> "Runs":
        """Return the mask resampled to `shape` by nearest neighbour."""
        y_scale, x_scale = np.divide(shape, self.shape)
        columns, tops = np.divmod(self.starts, self.shape[0])
        edges = columns * x_scale, (columns + 1) * x_scale, tops * y_scale, (tops + self.stops - self.starts) * y_scale
        left, right, top, bottom = (np.ceil(edge - 0.5).astype(np.int64) for edge in edges)
        range_indices, new = expand_ranges(left, right)
        return merge_runs(shape, new * shape[0] + top[range_indices], new * shape[0] + bottom[range_indices])

    def rasterize_window(self, rows: slice, columns: slice) -> np.ndarray | None:
        """Return a boolean region, or None if it would be empty."""
        height = rows.stop - rows.start
        width = columns.stop - columns.start
        within = slice(*np.searchsorted(self.starts, [columns.start * self.shape[0], columns.stop * self.shape[0]]))
        if within.start == within.stop:
            return None
        column = self.starts[within] // self.shape[0]
        ends = (np.stack([self.starts[within], self.stops[within]]) - column * self.shape[0] - rows.start).clip(
            0, height
        )
        if not (inside := ends[0] < ends[1]).any():
            return None
        # Each end switches its column on or off, eight columns to a machine word.
        switches = np.zeros((height + 1, -(-width // 8) * 8), bool)
        switches[ends[:, inside], column[inside] - columns.start] = True
        return np.bitwise_xor.accumulate(switches.view(np.uint64)).view(bool)[:height, :width]


def merge_runs(shape: Shape, starts: np.ndarray = NONE, stops: np.ndarray = NONE) -> Runs:
    """Return the union of runs in any order, which may be empty, overlap, or continue into the next column."""
    order = np.flatnonzero(stops > starts)
    order = order[np.argsort(starts[order], kind="stable")]
    starts = starts[order]
    max_stops = np.maximum.accumulate(stops[order])
    first = np.flatnonzero(starts > np.concatenate([[-1], max_stops[:-1]]))
    starts = starts[first]
    stops = max_stops[np.roll(first, -1) - 1]
    range_indices, columns = expand_ranges(starts // shape[0], (stops - 1) // shape[0] + 1)
    tops = columns * shape[0]
    return Runs(shape, np.maximum(starts[range_indices], tops), np.minimum(stops[range_indices], tops + shape[0]))


def rasterize_polygons(shape: Shape, polygons: Iterable[Sequence[np.ndarray]]) -> Runs:
    """Return the pixels whose centres lie in any polygon. A polygon is its closed rings of (x, y), holes included."""
    ends = [NONE]
    for rings in polygons:
        (x, y), (next_x, next_y) = (np.concatenate([ring[part] for ring in rings]).T for part in np.s_[:-1, 1:])
        left, right = np.ceil(np.sort([x, next_x], axis=0) - 0.5).clip(0, shape[1]).astype(np.int64)
        edge, columns = expand_ranges(left, right)
        rows = y[edge] + (columns + 0.5 - x[edge]) * (next_y - y)[edge] / (next_x - x)[edge]
        ends.append(np.sort(columns * shape[0] + np.ceil(rows - 0.5).clip(0, shape[0]).astype(np.int64)))
    return merge_runs(shape, *np.concatenate(ends).reshape(-1, 2).T)


def from_bands(shape: Shape, bands: Iterable[np.ndarray]) -> dict[int, Runs]:
    """Return the runs of each value but 0, from a mask that arrives in bands of its full width, from the top down."""
    runs_by_value: dict[int, list[np.ndarray]] = {}
    top = 0
    for band in bands:
        columns = np.flatnonzero(band.any(0))
        flat = np.pad(band[:, columns].T, ((0, 0), (1, 1))).ravel()
        changes = np.flatnonzero(flat[1:] != flat[:-1])
        column_indices, rows = np.divmod(changes, len(band) + 2)
        offsets = columns[column_indices] * shape[0] + top + rows
        values = flat[changes[:-1] + 1]
        for value in np.unique(values[values != 0]).tolist():
            runs_by_value.setdefault(value, []).append(np.stack([offsets[:-1], offsets[1:]])[:, values == value])
        top += len(band)
    return {value: merge_runs(shape, *np.hstack(parts)) for value, parts in runs_by_value.items()}


def rasterize_region(mask: Sequence[Runs], rows: slice, columns: slice) -> np.ndarray | None:
    """Return a region of the label map whose labels from 1 on have these runs, or None if it would be empty."""
    region = None
    for label, runs in enumerate(mask, 1):
        if (inside := runs.rasterize_window(rows, columns)) is not None:
            region = inside * np.uint8(label) if region is None else np.where(inside, np.uint8(label), region)
    return region


def to_label_map(mask: Sequence[Runs], shape: Shape) -> np.ndarray:
    """Return the whole mask, resized to `shape`."""
    label_map = rasterize_region([runs.resize_to(shape) for runs in mask], slice(0, shape[0]), slice(0, shape[1]))
    return np.zeros(shape, np.uint8) if label_map is None else label_map
