"""Reading any label source as a label map on its scan's grid."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io.annotations.json_files import read_drawing
from medseg_networks.io.annotations.names import (
    BACKGROUND_NAME,
    are_placeholders,
    is_structure_name,
    normalize_name,
)
from medseg_networks.io.annotations.numbering import AUTO_SCHEME, Numbering, Schemes
from medseg_networks.io.annotations.segments import Segment, TargetGrid
from medseg_networks.io.annotations.slicer import SlicerFile, compute_enclosing_grid
from medseg_networks.io.annotations.slices import ALL_SLICES, ignore_unlabelled_slices
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.annotations.voxel_files import read_stored_values
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import get_stem
from medseg_networks.io.volume import Grid, Volume, from_image
from medseg_networks.utils.constants import IGNORE_LABEL

UNLABELLED = "unlabelled"
ALL_STRUCTURES = "all"
MIN_VISIBLE_FRACTION = 0.2


@dataclass(frozen=True)
class LabelMap:
    """A label in a task's terms.

    Attributes:
        volume: uint8 label indices, with `IGNORE_LABEL` for voxels that are not labelled.
        labelled: for each label index, whether the case labels that structure. Index 0 is always true.
        notes: what was not used, or what is doubtful.
    """

    volume: Volume
    labelled: np.ndarray
    notes: Sequence[str] = field(default_factory=list)


def find_common_grid(sources: Sequence[LabelSource]) -> Grid | None:
    """Return the grid on which to compare `sources` of which none `has_grid`, or None if no file gives one."""
    files: list[SlicerFile] = [
        file for source in sources for file in source.segment_files if isinstance(file, SlicerFile)
    ]
    return compute_enclosing_grid(files) if files else None


def read_values(source: LabelSource, grid: Grid | None = None, by_color: bool = False) -> Volume:
    """Read the stored values of a `source` and disregard its names. The arguments are those of `read_stored_values`."""
    if grid is None or source.has_grid:
        return read_stored_values(source.files, grid, by_color)
    voxels = np.zeros(np.prod(grid.shape), np.int32)
    for file in source.segment_files:
        assert isinstance(file, SlicerFile)
        for values, indices in file.iter_layers(TargetGrid(grid)):
            voxels[indices] = values
    return Volume(voxels.reshape(grid.shape, order="F"), grid.affine, source.files[0])


class LabelReader:
    """Converts label sources to the label indices of one task.

    Structures that a source names are matched by name, and where they overlap the smaller takes precedence. Stored
    values and colours are translated by a `Numbering`.

    Args:
        labels: the name of each label, from the background on.
        schemes, scheme: the data set's encodings, and the choice among them; see `Numbering`.
        missing_structures: what a structure is that a source with names does not mention: "unlabelled", so that the
            case does not count for it, or "background". Drawings always label every structure.
        labelled_slices: the default for cases that do not declare theirs; see `ignore_unlabelled_slices`.
        drop_unknown: whether a source may have only structures that are not among the `labels`, and a drawing any.
    """

    def __init__(
        self,
        labels: Sequence[str],
        schemes: Schemes | None = None,
        scheme: str = AUTO_SCHEME,
        missing_structures: str = UNLABELLED,
        labelled_slices: str = ALL_SLICES,
        drop_unknown: bool = False,
    ) -> None:
        check_choice("missing_structures", missing_structures, (UNLABELLED, BACKGROUND_NAME))
        if len(labels) > IGNORE_LABEL:
            raise MedsegError(f"labels must name at most {IGNORE_LABEL - 1} structures, got {len(labels) - 1}")
        self.labels = list(labels)
        self.numbering = Numbering(len(labels), schemes or {}, scheme)
        self.indices = self.numbering.index_names(labels)
        self.missing_structures = missing_structures
        self.labelled_slices = str(labelled_slices)
        self.drop_unknown = drop_unknown

    def read_label_map(self, source: LabelSource, grid: Grid | None = None, series: Series | None = None) -> LabelMap:
        """Read a label.

        Args:
            source: the label's files.
            grid: the scan's grid. It may be omitted if the source `has_grid`, or is a Slicer, LabelMe or COCO file.
            series: the scan's DICOM series, if it has one.

        Returns:
            The label on `grid`, or else on the source's own.
        """
        grid = grid or find_common_grid([source])
        if source.is_drawing:
            label_map = self._read_drawing(source, grid)
        elif self.is_read_by_name(source):
            label_map = self._read_segments(source, grid, series)
        else:
            label_map = self._read_values(source, grid)
        if source.labelled_structures:
            label_map = self._apply_declared_structures(label_map, source)
        slices = source.labelled_slices or self.labelled_slices
        ignore_unlabelled_slices(label_map.volume.voxels, slices, source.files[0])
        return label_map

    def is_read_by_name(self, source: LabelSource) -> bool:
        """Return whether a source's names apply. Its values apply if its names or the labels are only placeholders."""
        if not (files := source.segment_files):
            return False
        names = [name for name in source.list_names() if is_structure_name(name)]
        if not names or any(self._get_index(name) is not None for name in names):
            return True
        has_placeholders = are_placeholders(names) or (len(files) == 1 and are_placeholders(self.labels[1:]))
        if has_placeholders and all(file.is_label_map for file in files):
            return False
        if self.drop_unknown:
            return True
        raise MedsegError(
            f"{source.files[0]}: has the structure {names[0]}, and none that is named {' or '.join(self.labels[1:])}; "
            "rename its structures"
        )

    def _get_index(self, name: str) -> int | None:
        return self.indices.get(normalize_name(name))

    def _mark_labelled(self, indices: Sequence[int | None]) -> np.ndarray:
        return np.isin(np.arange(len(self.labels)), [0, *filter(None, indices)])

    def _read_drawing(self, source: LabelSource, grid: Grid | None) -> LabelMap:
        path = source.files[0]
        drawing = read_drawing(path, source.image)
        if len(source.files) > 1 or (grid and grid.shape[2] > 1):
            raise MedsegError(f"{path}: polygons in JSON can label only a 2D image, and only one file for each")
        shape = (grid.shape[1], grid.shape[0]) if grid else drawing.shape or drawing.extent
        runs = drawing.rasterize(shape, self.labels, self.indices, self.drop_unknown)
        volume = from_image(runs.rasterize(shape), path)
        volume = replace(volume, affine=grid.affine) if grid else volume
        return LabelMap(volume, np.ones(len(self.labels), bool), runs.notes)

    def _read_values(self, source: LabelSource, grid: Grid | None) -> LabelMap:
        stored = read_values(source, grid, self.numbering.uses_colors)
        labelled = np.ones(len(self.labels), bool)
        index = self._get_index(get_stem(source.files[0]))
        is_named_after_structure = len(source.files) == 1 and not are_placeholders([get_stem(source.files[0])])
        if index and is_named_after_structure and len(np.unique(stored.voxels[stored.voxels != 0])) <= 1:
            voxels = (stored.voxels != 0) * np.uint8(index)
            labelled = self._mark_labelled([index]) | (self.missing_structures != UNLABELLED)
        else:
            voxels = self.numbering.translate_labels(stored.voxels, str(stored.source), stored.is_2d_image)
        return LabelMap(replace(stored, voxels=voxels), labelled)

    def _read_segments(self, source: LabelSource, grid: Grid | None, series: Series | None) -> LabelMap:
        if grid is None and not source.has_grid:
            raise MedsegError(f"{source.files[0]}: has no grid of its own; give its scan, or a NIfTI mask of the scan")
        if grid is None:
            template = read_stored_values(source.files[:1], None)
        else:
            template = Volume(np.broadcast_to(0, grid.shape), grid.affine, source.files[0])
        target = TargetGrid(grid or template.grid, series)
        segments = [
            segment
            for file in source.segment_files
            for segment in file.iter_segments(target, self._is_selected)
            if len(segment.indices)
        ]
        voxels, notes = self._paint_segments(segments, target.grid)
        names_by_file = [{normalize_name(name): name for name in file.names} for file in source.segment_files]
        for key, count in Counter(key for names in names_by_file for key in names).items():
            if count > 1 and self.indices.get(key):
                notes.append(f"{count} of its case's label files have the structure {key}, and they are merged")
        labelled = self._mark_labelled([self._get_index(name) for name in source.list_names()])
        return LabelMap(replace(template, voxels=voxels), labelled | (self.missing_structures != UNLABELLED), notes)

    def _is_selected(self, name: str) -> bool:
        """A name that a scheme maps to the background is excluded, so it must not hide the structure around it."""
        return bool(self._get_index(name)) or normalize_name(name) == BACKGROUND_NAME

    def _paint_segments(self, segments: Sequence[Segment], grid: Grid) -> tuple[np.ndarray, list[str]]:
        """Return the label map and the notes. If the background is itself a segment, unpainted voxels are ignored."""
        has_scribbles = any(self._get_index(segment.name) == 0 for segment in segments)
        voxels = np.full(np.prod(grid.shape), IGNORE_LABEL if has_scribbles else 0, np.uint8)
        for segment in sorted(segments, key=lambda segment: -len(segment.indices)):
            index = self._get_index(segment.name)
            assert index is not None  # Only segments with known names are selected.
            voxels[segment.indices] = index
        notes = ["it has a background segment, so unpainted voxels are ignored"] if has_scribbles else []
        for segment in segments:
            if np.mean(voxels[segment.indices] == self._get_index(segment.name)) < MIN_VISIBLE_FRACTION:
                notes.append(f"most of {segment.name} is covered by smaller structures; keep one if they are the same")
        return voxels.reshape(grid.shape, order="F"), notes

    def _apply_declared_structures(self, label_map: LabelMap, source: LabelSource) -> LabelMap:
        """Keep only the declared structures. The voxels of any other are background."""
        if [normalize_name(name) for name in source.labelled_structures] == [ALL_STRUCTURES]:
            return replace(label_map, labelled=np.ones(len(self.labels), bool))
        indices = []
        for name in source.labelled_structures:
            if name.isdecimal():
                indices += self.numbering.translate_values([int(name)], str(source.files[0]))
            elif (index := self._get_index(name)) is not None:
                indices.append(index)
            elif not self.drop_unknown:
                raise MedsegError(
                    f"{source.files[0]}: its labelled structures must be among {', '.join(self.labels[1:])}, got {name}"
                )
        labelled = self._mark_labelled(indices)
        voxels = label_map.volume.voxels
        voxels[np.isin(voxels, np.flatnonzero(~labelled))] = 0
        return replace(label_map, labelled=labelled)
