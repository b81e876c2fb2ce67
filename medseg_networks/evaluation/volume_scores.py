"""Dice and surface distances of each structure in two label maps on one grid."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import nan

import numpy as np
from scipy.ndimage import find_objects

from medseg_networks.evaluation.protocols import DIAGONAL, Protocol
from medseg_networks.evaluation.surfaces import compute_hd95, compute_surface_dice
from medseg_networks.io.volume import Volume
from medseg_networks.utils.overlap import compute_dice_from_counts

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Score:
    """The scores of one structure in one case. Its `status` is one of `STATUSES`."""

    status: str
    dice: float
    hd95: float
    surface_dice: float
    label_voxels: int = 0
    predicted_voxels: int = 0


@dataclass(frozen=True)
class LabelMaps:
    """A label and its prediction, in the same numbering and on the same grid.

    Attributes:
        label: the label, with its geometry.
        predicted: the prediction.
        labels: the name of each value.
        ignored: the voxels that do not count, which are 0 in both maps, or None if there are none.
        unlabelled: the label values that the label does not annotate.
    """

    label: Volume
    predicted: np.ndarray
    labels: Sequence[str]
    ignored: np.ndarray | None = None
    unlabelled: Collection[int] = ()


def _find_boxes(label_map: np.ndarray) -> dict[int, Box]:
    """Return each value's bounding box. SciPy iterates in C order, so the axes are sorted by stride first."""
    order = sorted(range(label_map.ndim), key=lambda axis: -abs(label_map.strides[axis]))
    boxes = enumerate(find_objects(label_map.transpose(order)), 1)
    return {value: tuple(box[index] for index in np.argsort(order)) for value, box in boxes if box}


def _merge_boxes(boxes: Sequence[Box]) -> Box:
    """Return the box around `boxes`, with a margin of one voxel where the array has one."""
    return tuple(
        slice(max(min(extent.start for extent in extents) - 1, 0), max(extent.stop for extent in extents) + 1)
        for extents in zip(*boxes, strict=True)
    )


def _extract_mask(label_map: np.ndarray, values: Sequence[int]) -> np.ndarray:
    return np.pad(np.logical_or.reduce([label_map == value for value in values]), 1)


class VolumeComparison:
    """Scores the structures of one case.

    Args:
        maps: the label and the prediction.
        protocol: the rules.
        tolerance: for surface Dice, in `unit`.
    """

    def __init__(self, maps: LabelMaps, protocol: Protocol, tolerance: float) -> None:
        self.maps = maps
        self.protocol = protocol
        self.tolerance = tolerance
        shape = np.array(maps.label.grid.shape)
        # A single slice has a contour, not a surface.
        kept_axes = np.delete(np.arange(3), shape.argmin()) if shape.min() == 1 else np.arange(3)
        is_in_mm = maps.label.measured and not protocol.in_voxels
        self.unit = "mm" if is_in_mm else "voxels" if len(kept_axes) == 3 else "pixels"
        self._shape = shape[kept_axes]
        self._axes = (maps.label.affine[:3, :3].T if is_in_mm else np.eye(3))[kept_axes]
        self._label_maps = [voxels.reshape(self._shape) for voxels in (maps.label.voxels, maps.predicted)]

    def score_structures(self, structures: Mapping[str, Sequence[int]]) -> dict[str, Score]:
        """Score `structures`, given as label values by name. Those that are absent from both maps are omitted."""
        boxes_by_map = [_find_boxes(label_map) for label_map in self._label_maps]
        scores = {}
        for name, values in structures.items():
            boxes = [boxes[value] for boxes in boxes_by_map for value in values if value in boxes]
            if any(value in self.maps.unlabelled for value in values):
                scores[name] = Score("unlabelled", nan, nan, nan)
            elif boxes:
                scores[name] = self._score_structure(values, _merge_boxes(boxes))
        return scores

    def _score_structure(self, values: Sequence[int], box: Box) -> Score:
        truth, predicted = (_extract_mask(label_map[box], values) for label_map in self._label_maps)
        sizes = (int(np.count_nonzero(truth)), int(np.count_nonzero(predicted)))
        if not all(sizes):
            status = "missed" if sizes[0] else "invented"
            dice, distance, surface_dice = self.protocol.scores[status]
            edges: np.ndarray = self._axes * self._shape[:, None]
            diagonal = float(np.linalg.norm(edges))
            return Score(status, dice, diagonal if distance == DIAGONAL else distance, surface_dice, *sizes)
        ignored = None if self.maps.ignored is None else np.pad(self.maps.ignored.reshape(self._shape)[box], 1)
        dice = float(compute_dice_from_counts(np.count_nonzero(truth & predicted), *sizes))
        surface_dice = nan
        if self.protocol.surface_dice:
            surface_dice = compute_surface_dice(truth, predicted, self._axes, self.tolerance, ignored)
        return Score("found", dice, compute_hd95(truth, predicted, self._axes, ignored), surface_dice, *sizes)
