"""Label files that store a value for each voxel of the scan: label maps, and masks of one structure."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from nibabel.affines import voxel_sizes

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.mask_images import format_value, read_mask_image
from medseg_networks.io.annotations.segments import NameFilter, Segment, TargetGrid, iter_value_segments
from medseg_networks.io.formats import RASTER, TRANSUNET, get_format, read_label
from medseg_networks.io.nifti import read_extension_bytes
from medseg_networks.io.volume import Grid, Volume, from_image


def align_to_grid(volume: Volume, grid: Grid) -> Volume:
    """Return `volume` in the axis order of `grid`, and reject it if it has other voxels.

    A file of the same shape takes from `grid` the spacing or the orientation that it does not state.
    """
    spacing = voxel_sizes(volume.affine)
    has_same_spacing = not volume.measured or np.allclose(spacing, voxel_sizes(grid.affine), rtol=1e-3)
    has_same_axes = np.allclose(volume.affine[:3, :3] / spacing, grid.affine[:3, :3] / voxel_sizes(grid.affine))
    lacks_geometry = not volume.oriented or (not volume.measured and has_same_axes)
    if lacks_geometry and has_same_spacing and volume.grid.shape == grid.shape:
        return replace(volume, affine=grid.affine)
    reference = Volume(np.broadcast_to(0, grid.shape), grid.affine, grid.source)
    return replace(volume, voxels=volume.align_to(reference), affine=grid.affine)


def read_stored_values(paths: Sequence[Path], grid: Grid | None, by_color: bool = False) -> Volume:
    """Read the values of label files as they are stored. Several files are merged by their maximum.

    Args:
        paths: volumes or 2D images.
        grid: the grid to align them to, or None for that of the first.
        by_color: whether 2D images are decoded to colour codes.
    """
    if get_format(paths[0]) == TRANSUNET:
        volumes = [read_label(paths)]
    else:
        volumes = [_read_file(path, by_color) for path in paths]
    first, *others = (align_to_grid(volume, grid or volumes[0].grid) for volume in volumes)
    for other in others:
        first = replace(first, voxels=np.maximum(first.voxels, other.voxels))
    return first


def _read_file(path: Path, by_color: bool) -> Volume:
    if get_format(path) != RASTER:
        return read_label(path)
    mask = read_mask_image(path)
    return from_image(mask.colors if by_color else mask.values, path)


def _read_foreground(path: Path, target: TargetGrid, by_color: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero values of a file, rounded, and their flat indices."""
    voxels = read_stored_values([path], target.grid, by_color).voxels.ravel("F")
    voxels = voxels.round() if voxels.dtype.kind == "f" else voxels
    indices = np.flatnonzero(voxels != 0)
    return voxels[indices], indices


def read_label_table(path: Path) -> dict[int, str]:
    """Return the names by value from the XML label table that TotalSegmentator writes into a NIfTI header."""
    before, end_tag, _ = read_extension_bytes(path).partition(b"</LabelTable>")
    with suppress(ElementTree.ParseError, KeyError, ValueError):
        entries = ElementTree.fromstring(before[before.rindex(b"<LabelTable") :] + end_tag).iter("Label")
        names = {int(entry.attrib["Key"]): (entry.text or "").strip() for entry in entries}
        return {value: name for value, name in names.items() if value and name}
    return {}


class NamedValuesFile:
    """A `SegmentFile` for a label map whose values have `names`."""

    is_label_map = True

    def __init__(self, path: Path, names: Mapping[int, str]) -> None:
        self.path = path
        self._names_by_value = {value: name for value, name in sorted(names.items()) if value}
        self.names = list(self._names_by_value.values())

    def iter_segments(self, target: TargetGrid, is_selected: NameFilter) -> Iterator[Segment]:
        values, indices = _read_foreground(self.path, target, by_color=False)
        if len(unnamed := np.setdiff1d(values, list(self._names_by_value))):
            raise MedsegError(f"{self.path}: has the label value {unnamed[0]:g}, which has no name; correct the label")
        selected = {value: name for value, name in self._names_by_value.items() if is_selected(name)}
        return iter_value_segments(values, indices, selected)


class StructureMaskFile:
    """A `SegmentFile` for the mask of the one structure `name`, which may have any nonzero value."""

    is_label_map = True

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.names = [name]

    def iter_segments(self, target: TargetGrid, is_selected: NameFilter) -> Iterator[Segment]:
        if not is_selected(self.names[0]):
            return
        values, indices = _read_foreground(self.path, target, by_color=True)
        if len(values) and values.min() != values.max():
            raise MedsegError(
                f"{self.path}: is the mask of the structure {self.names[0]}, but has the values "
                f"{format_value(values.min())} and {format_value(values.max())}; keep one label map for each scan, "
                "or one binary mask for each structure"
            )
        yield Segment(self.names[0], indices)
