"""Reading 3D Slicer's `.seg.nrrd` files: named segments in one or more layers, which may be cropped."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.names import are_placeholders
from medseg_networks.io.annotations.segments import NameFilter, Segment, TargetGrid, iter_value_segments
from medseg_networks.io.itk import compute_affine, open_itk_file, read_itk_volume
from medseg_networks.io.volume import GRID_TOLERANCE_VOXELS, Grid

SEGMENT_FIELD = re.compile(r"Segment(\d+)_(Name|Layer|LabelValue)")


def _list_corners(grid: Grid) -> np.ndarray:
    return np.array(list(product(*((0, size - 1) for size in grid.shape))))


class SlicerFile:
    """A `SegmentFile` for a NRRD file. It has no `names` unless its header describes segments."""

    def __init__(self, path: Path) -> None:
        self.path = path
        fields: dict[int, dict[str, str]] = defaultdict(dict)
        with open_itk_file(path) as (reader, header):
            for key in reader.GetMetaDataKeys():
                if match := SEGMENT_FIELD.fullmatch(key):
                    fields[int(match[1])][match[2]] = reader.GetMetaData(key).strip()
            self.grid = Grid((*reader.GetSize(), 1)[:3], compute_affine(reader, header), str(path))
            self._layer_count = reader.GetNumberOfComponents()
        self.is_label_map = self._layer_count == 1
        self.names: list[str] = []
        self._names_by_layer: dict[int, dict[int, str]] = defaultdict(dict)
        for index, segment in sorted(fields.items()):
            # Before Slicer 4.11, each segment had a layer of its own and the value 1.
            layer = segment.get("Layer", str(index if self._layer_count > 1 else 0))
            value = segment.get("LabelValue", "1")
            if not (layer + value).isdecimal() or (int(layer) >= self._layer_count and not self.is_empty):
                raise MedsegError(f"{path}: Segment{index} has the layer {layer} and the value {value}; save it again")
            self.names.append(segment.get("Name") or f"Segment_{index + 1}")
            self._names_by_layer[int(layer)][int(value)] = self.names[-1]

    @property
    def is_empty(self) -> bool:
        """Whether all segments are empty. Slicer then writes one voxel with an arbitrary geometry."""
        return self.grid.shape == (1, 1, 1)

    def replace_placeholder(self, name: str) -> None:
        """Give a file's only segment the `name` if it still has Slicer's default name."""
        if name and len(self.names) == 1 and are_placeholders(self.names):
            self.names = [name]
            for names in self._names_by_layer.values():
                names.update(dict.fromkeys(names, name))

    def iter_segments(self, target: TargetGrid, is_selected: NameFilter) -> Iterator[Segment]:
        for layer, (values, indices) in enumerate(self.iter_layers(target)):
            names = {value: name for value, name in self._names_by_layer[layer].items() if is_selected(name)}
            if len(unnamed := np.setdiff1d(values, list(self._names_by_layer[layer]))):
                raise MedsegError(f"{self.path}: has the value {unnamed[0]:g}, which no segment has; save it again")
            yield from iter_value_segments(values, indices, names)

    def iter_layers(self, target: TargetGrid) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the nonzero values of each layer, and their flat indices in `target`."""
        if self.is_empty:
            return
        transform = np.linalg.inv(target.grid.affine) @ self.grid.affine
        rounded = transform.round()
        drift = apply_affine(transform, _list_corners(self.grid)) - apply_affine(rounded, _list_corners(self.grid))
        if (np.abs(rounded[:3, :3]).sum(0) != 1).any() or np.abs(drift).max() > GRID_TOLERANCE_VOXELS:
            raise target.make_grid_error(self.path)
        voxels = read_itk_volume(self.path, self._layer_count).voxels.reshape(*self.grid.shape, -1)
        for layer in np.moveaxis(voxels, 3, 0):
            source_indices = np.argwhere(layer.T)[:, ::-1]
            target_indices = apply_affine(rounded.astype(int), source_indices)
            yield layer[tuple(source_indices.T)], target.flatten_indices(target_indices, self.path)


def compute_enclosing_grid(files: Sequence[SlicerFile]) -> Grid:
    """Return the smallest grid with the first file's voxels that contains the extents of all `files`."""
    grids = [file.grid for file in files if not file.is_empty] or [files[0].grid]
    to_index = np.linalg.inv(grids[0].affine)
    corners = np.vstack([apply_affine(to_index @ grid.affine, _list_corners(grid)) for grid in grids]).round()
    affine = grids[0].affine @ from_matvec(np.eye(3), corners.min(0))
    return Grid(tuple((np.ptp(corners, axis=0) + 1).astype(int).tolist()), affine, grids[0].source)
