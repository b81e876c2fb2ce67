"""Named sets of voxels on a scan's grid, which is what every reader of volume annotations produces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from nibabel.affines import apply_affine

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.volume import GRID_TOLERANCE_VOXELS, LPS_TO_RAS, Grid

POSITION_TOLERANCE_VOXELS = 3 * GRID_TOLERANCE_VOXELS  # DICOM positions are rounded decimal strings.

NameFilter = Callable[[str], bool]


class Segment(NamedTuple):
    """The voxels of a structure, or of a part of it, as indices into the grid flattened in Fortran order."""

    name: str
    indices: np.ndarray


@dataclass(frozen=True)
class TargetGrid:
    """The grid onto which an annotation is read.

    Attributes:
        grid: the scan's grid.
        series: the scan's DICOM series, if it has one. One of its slices may fill several planes of `grid`.
    """

    grid: Grid
    series: Series | None = None

    @property
    def lps_to_index(self) -> np.ndarray:
        """The affine from DICOM's patient coordinates to voxel indices."""
        return np.linalg.inv(self.grid.affine) @ LPS_TO_RAS

    def compute_slice_coordinates(self, axis: int) -> np.ndarray:
        """Return, for each plane along `axis`, the index coordinate of the acquired slice that the plane shows."""
        if axis == 2 and self.series and self.series.first.position:
            positions = [copies[0].position for copies in self.series.phases[0]]
            return apply_affine(self.lps_to_index, positions)[:, 2]
        return np.arange(self.grid.shape[axis])

    def select_for_positions(self, positions: Sequence[Sequence[float]]) -> "TargetGrid":
        """Return this target if the LPS `positions` all lie on acquired slices, and else one with only the grid."""
        coordinates = apply_affine(self.lps_to_index, np.reshape(positions, (-1, 3)))[:, 2:]
        distances = np.abs(coordinates - self.compute_slice_coordinates(2)).min(1)
        return self if (distances <= POSITION_TOLERANCE_VOXELS).all() else TargetGrid(self.grid)

    def find_planes(self, axis: int, coordinate: float, path: Path) -> np.ndarray:
        """Return the indices of the planes that show the slice at the index `coordinate` along `axis`."""
        planes = np.flatnonzero(np.abs(self.compute_slice_coordinates(axis) - coordinate) <= POSITION_TOLERANCE_VOXELS)
        if not len(planes):
            raise self.make_grid_error(path)
        return planes

    def flatten_indices(self, voxels: np.ndarray, path: Path) -> np.ndarray:
        """Convert indices (N, 3) to those of a `Segment`. Voxels outside the grid are rejected."""
        if (voxels < 0).any() or (voxels >= self.grid.shape).any():
            raise self.make_grid_error(path)
        return np.ravel_multi_index(tuple(voxels.T), self.grid.shape, order="F")

    def flatten_planes(self, pixels: np.ndarray, axis: int, planes: np.ndarray, path: Path) -> np.ndarray:
        """Return the flat indices of the in-plane `pixels` (N, 2) in each of the `planes` along `axis`."""
        return np.concatenate([self.flatten_indices(np.insert(pixels, axis, plane, 1), path) for plane in planes])

    def make_grid_error(self, path: Path) -> MedsegError:
        """Return the error for an annotation at `path` that was made on another grid."""
        return MedsegError(
            f"{path}: its segments do not lie on the voxels of {self.grid.source}; export it on that scan's grid"
        )


class SegmentFile(Protocol):
    """A file of named structures.

    Attributes:
        names: the structures that it labels, including those that it marks as absent.
        is_label_map: whether it can also be read as one array of label values.
    """

    path: Path
    names: list[str]
    is_label_map: bool

    def iter_segments(self, target: TargetGrid, is_selected: NameFilter) -> Iterator[Segment]:
        """Yield the segments whose names are selected."""


def iter_value_segments(values: np.ndarray, indices: np.ndarray, names: Mapping[int, str]) -> Iterator[Segment]:
    """Yield a segment for each value in `names`, given the `values` of the voxels at the flat `indices`."""
    for value, name in names.items():
        yield Segment(name, indices[values == value])
