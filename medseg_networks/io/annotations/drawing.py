"""Vector annotations of a 2D image or a slide, and label masks as runs of pixels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.names import is_structure_name, normalize_name
from medseg_networks.io.runs import NONE, Runs, merge_runs, rasterize_polygons, to_label_map
from medseg_networks.io.slides.slide import Shape
from medseg_networks.utils.constants import IGNORE_LABEL

MAX_COORDINATE = 2**20

Rings = list[np.ndarray]  # a polygon's exterior and holes, each as closed (x, y) points


def close_ring(points: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
    """Return `points` as an array (N + 1, 2) that ends with its first point."""
    ring = np.array(points, float)[:, :2]
    if not (np.abs(ring) < MAX_COORDINATE).all():
        raise ValueError(f"a coordinate is not finite, or is beyond {MAX_COORDINATE}")
    return np.vstack([ring, ring[:1]])


def compute_run_union(shape: Shape, parts: Iterable[Runs]) -> Runs:
    """Return the pixels that are in any of the `parts`."""
    parts = list(parts)
    starts = np.concatenate([NONE, *(part.starts for part in parts)])
    return merge_runs(shape, starts, np.concatenate([NONE, *(part.stops for part in parts)]))


def subtract_runs(runs: Runs, removed: Runs) -> Runs:
    """Return the pixels of `runs` that are not in `removed`."""
    if not runs.area or not removed.area:
        return runs
    gaps = Runs(
        runs.shape, np.insert(removed.stops, 0, 0), np.append(removed.starts, runs.stops[-1] + removed.stops[-1])
    )
    run_indices, gap_indices, lengths = runs.find_overlaps(gaps)
    starts = np.maximum(runs.starts[run_indices], gaps.starts[gap_indices])
    return merge_runs(runs.shape, starts, starts + lengths)


@dataclass(frozen=True)
class RunLabels:
    """A label map as disjoint runs.

    Attributes:
        structures: the runs of each label from 1 on.
        ignored: the pixels that are not labelled.
        notes: what the file holds that was not used.
    """

    structures: list[Runs]
    ignored: Runs
    notes: Sequence[str] = ()

    def rasterize(self, shape: Shape) -> np.ndarray:
        """Return the uint8 label map, resized to `shape`."""
        label_map = to_label_map(self.structures, shape)
        if self.ignored.area:
            label_map[to_label_map([self.ignored], shape) > 0] = IGNORE_LABEL
        return label_map


def create_run_labels(
    shape: Shape, parts: Iterable[tuple[int, Runs]], classes: int, notes: Sequence[str] = ()
) -> RunLabels:
    """Combine `parts`, each a label index and its runs. Where labels overlap, the smaller takes precedence."""
    parts = list(parts)
    by_index = {
        index: compute_run_union(shape, (runs for other, runs in parts if other == index)) for index, _ in parts
    }
    by_index.pop(0, None)
    covered = empty = merge_runs(shape)
    for index in sorted(by_index, key=lambda index: by_index[index].area):
        by_index[index] = subtract_runs(by_index[index], covered)
        covered = compute_run_union(shape, [covered, by_index[index]])
    structures = [by_index.get(index, empty) for index in range(1, classes)]
    return RunLabels(structures, by_index.get(IGNORE_LABEL, empty), notes)


@dataclass(frozen=True)
class Drawing:
    """The shapes that were drawn on one image, by the name of their class, which is "" if they have none.

    Attributes:
        source: the file.
        polygons: the shapes, in pixels from the corner of the image.
        shape: the image's height and width, if the file states them.
        labels: the labels of the bundle that predicted the shapes, if this package wrote the file.
        runs: the shapes that are rasterized already.
        notes: what the file holds that was not used.
        is_class_optional: whether a file's only class is read as a task's only structure, whatever its name.
    """

    source: Path
    polygons: dict[str, list[Rings]]
    shape: Shape | None = None
    labels: Sequence[str] = ()
    runs: dict[str, Runs] = field(default_factory=dict)
    notes: Sequence[str] = ()
    is_class_optional: bool = False

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.polygons, *self.runs]))

    @property
    def extent(self) -> Shape:
        """The smallest image that contains the polygons."""
        corners = [rings[0].max(0) for polygons in self.polygons.values() for rings in polygons]
        right, bottom = np.ceil(np.max([[1, 1], *corners], axis=0)).astype(int).tolist()
        return bottom, right

    def rasterize(
        self, shape: Shape, labels: Sequence[str], indices: Mapping[str, int], drop_unknown: bool = False
    ) -> RunLabels:
        """Return the pixels whose centres are inside the shapes.

        Args:
            shape: the image's height and width.
            labels: the name of each label, from the background on.
            indices: the label index for each normalized name; see `Numbering.index_names`.
            drop_unknown: whether other classes are background. By default they are rejected.
        """
        check_mask_shape(self.source, self.shape or shape, shape)
        parts = []
        for name in self.names:
            runs = compute_run_union(
                shape, [self._rasterize_class(name, shape), self.runs.get(name, merge_runs(shape))]
            )
            index = indices.get(normalize_name(name), 1 if self._is_only_class(labels) else None)
            if index is not None:
                parts.append((index, runs))
            elif runs.area and not drop_unknown:
                raise MedsegError(
                    f"{self.source}: has polygons of {f'the class {name}' if name else 'no class'}; "
                    f"classify them as {' or '.join(labels[1:])}, or remove them"
                )
        return create_run_labels(shape, parts, len(labels), self.notes)

    def _is_only_class(self, labels: Sequence[str]) -> bool:
        class_count = sum(not name or is_structure_name(name) for name in self.names)
        return self.is_class_optional and class_count == len(labels) - 1 == 1

    def _rasterize_class(self, name: str, shape: Shape) -> Runs:
        polygons = self.polygons.get(name, [])
        if any((rings[0].min(0) > shape[::-1]).any() or (rings[0].max(0) < 0).any() for rings in polygons):
            raise MedsegError(
                f"{self.source}: has polygons outside {shape[1]}×{shape[0]} pixels; give them in the pixels of the "
                "image at its full resolution"
            )
        return rasterize_polygons(shape, polygons)


def check_mask_shape(path: Path, actual: Shape, expected: Shape) -> None:
    """Reject the label at `path` if it was made for an image of another size."""
    if tuple(actual) != tuple(expected):
        raise MedsegError(
            f"{path}: is for {actual[1]}×{actual[0]} pixels, not {expected[1]}×{expected[0]}; give the label that was "
            "made for this image"
        )
