"""The size, status and intensity of each structure in a mask."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from medseg_networks.io.structures import Structures
from medseg_networks.io.volume import Volume
from medseg_networks.results.records import NOT_FOUND, OK, TRUNCATED, Row

SIZE_COLUMNS = ("volume_ml", "area_mm2")
LABEL_COUNT = 256
REVIEW_CONFIDENCE = 0.7


@dataclass(frozen=True)
class LabelStatistics:
    """The sums over the voxels of each label in one frame. The background is not counted.

    Attributes:
        slice_counts: the number of voxels, (slices, labels).
        sums: the sum of the intensities, (labels,), or None without a scan.
        squared_sums: the sum of their squares.
        at_border: whether the label has a voxel on a face of the grid, (labels,).
    """

    slice_counts: np.ndarray
    sums: np.ndarray | None
    squared_sums: np.ndarray
    at_border: np.ndarray


def compute_label_statistics(mask: np.ndarray, scan: np.ndarray | None) -> LabelStatistics:
    """Accumulate the statistics of one frame slice by slice, so that no array of the volume's size is allocated.

    Args:
        mask: the uint8 labels, (slices, rows, columns).
        scan: the intensities on the same grid, or None.
    """
    slice_counts = np.zeros((len(mask), LABEL_COUNT), np.int64)
    sums = np.zeros(LABEL_COUNT)
    squared_sums = np.zeros(LABEL_COUNT)
    for index, plane in enumerate(mask):
        foreground = plane > 0
        labels = plane[foreground]
        slice_counts[index] = np.bincount(labels, minlength=LABEL_COUNT)
        if scan is not None and len(labels):
            values = scan[index][foreground].astype(np.float64)
            sums += np.bincount(labels, values, LABEL_COUNT)
            squared_sums += np.bincount(labels, values * values, LABEL_COUNT)
    at_border = np.zeros(LABEL_COUNT, bool)
    for axis in np.flatnonzero(np.array(mask.shape) > 1):
        at_border[np.moveaxis(mask, axis, 0)[[0, -1]]] = True
    return LabelStatistics(slice_counts, None if scan is None else sums, squared_sums, at_border)


def compute_voxel_size(mask: Volume) -> tuple[str, float] | None:
    """Return the size column that applies to a grid and one voxel's value in it, or None if it has no geometry."""
    axes = [step for step, size in zip(mask.affine[:3, :3].T, mask.grid.shape, strict=True) if size > 1]
    if mask.measured and len(axes) == 3:
        return "volume_ml", float(abs(np.linalg.det(axes))) / 1000
    if mask.measured and len(axes) == 2:
        return "area_mm2", float(np.linalg.norm(np.cross(*axes)))
    return None


def mark_not_found(row: Row) -> Row:
    """Return the row of a structure without voxels. It has no size, as a 0 would bias a cohort's mean."""
    return {**row, **{column: None for column in SIZE_COLUMNS if column in row}, "status": NOT_FOUND}


def flag_low_confidence(rows: Iterable[Row]) -> list[str]:
    """Return a review flag that names the structures whose confidence is below `REVIEW_CONFIDENCE`, if any."""
    names = {
        row["structure"]: None
        for row in rows
        if row["confidence"] is not None and row["confidence"] < REVIEW_CONFIDENCE
    }
    return [f"low confidence: {', '.join(names)}"] if names else []


def measure_structures(
    statistics: LabelStatistics,
    structures: Structures,
    voxel_size: tuple[str, float] | None,
    confidences: Mapping[str, float | None],
) -> list[Row]:
    """Return one frame's rows of volumes.csv, without their case and frame.

    Args:
        statistics: the statistics of the frame.
        structures: the labels of each structure.
        voxel_size: the result of `compute_voxel_size`.
        confidences: the estimated Dice of the structures that have one.
    """
    rows = []
    counts = statistics.slice_counts.sum(0)
    for name, values in structures.items():
        labels = list(values)
        count = int(counts[labels].sum())
        row: Row = {
            "structure": name,
            "voxels": count,
            "status": TRUNCATED if statistics.at_border[labels].any() else OK,
        }
        row |= dict.fromkeys(("confidence", "mean_intensity", "std_intensity"))
        if voxel_size:
            row[voxel_size[0]] = round(count * voxel_size[1], 3)
        if count and (confidence := confidences.get(name)) is not None:
            row["confidence"] = round(confidence, 3)
        if count and statistics.sums is not None:
            mean = statistics.sums[labels].sum() / count
            variance = max(0.0, statistics.squared_sums[labels].sum() / count - mean**2)
            row["mean_intensity"] = float(f"{mean:.5g}")
            row["std_intensity"] = float(f"{variance**0.5:.5g}")
        rows.append(row if count else mark_not_found(row))
    return rows
