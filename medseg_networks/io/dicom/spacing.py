"""The spacing of a stack's slices: detecting missing slices, and an even grid for unevenly spaced ones."""

from collections.abc import Sequence
from itertools import groupby
from math import ceil

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.frames import Frame, compute_depths

TOLERANCE_VOXELS = 0.25  # Headers round their positions, some to 0.1 mm.
MISSING_GAP_RATIO = 1.6  # A gap of this many regular gaps has room for another slice.
MAX_GAP_RATIO = 2.5  # No instance numbers justify a larger gap.
TRANSITION_GAP_RATIO = 1.2  # the limit where the slice thickness changes, relative to the larger regular gap
MIN_RUN_LENGTH = 3  # This many equal gaps in a row are a regular spacing.


def is_collinear(slices: Sequence[Frame]) -> bool:
    """Return whether the origins of sorted, parallel slices lie on one line. A tilted gantry's do."""
    offsets = np.array([frame.position for frame in slices]) - slices[0].position
    depths = offsets @ slices[0].normal
    deviations = offsets - np.outer(depths / (depths[-1] or 1), offsets[-1])
    return bool(np.abs(deviations @ np.linalg.pinv(slices[0].pixel_steps)).max() <= TOLERANCE_VOXELS)


def _find_regular_gaps(gaps: np.ndarray) -> np.ndarray:
    """Return the expected size of each gap: that of its run of equal gaps, or the larger of the two runs around it."""
    starts = [0]
    for index, gap in enumerate(gaps):
        if abs(gap - gaps[starts[-1]]) > TOLERANCE_VOXELS * gaps[starts[-1]]:
            starts.append(index)
    runs = np.split(np.arange(len(gaps)), starts[1:])
    regular = [index for run in runs if len(run) >= MIN_RUN_LENGTH for index in run]
    if not regular:
        return np.full(len(gaps), np.sort(gaps)[(len(gaps) - 1) // 2])
    following = np.searchsorted(regular, np.arange(len(gaps))).clip(max=len(regular) - 1)
    preceding = (np.searchsorted(regular, np.arange(len(gaps)), "right") - 1).clip(min=0)
    regular_gaps: np.ndarray = gaps[regular]
    return np.maximum(regular_gaps[preceding], regular_gaps[following])


def _compute_gap_limits(slices: Sequence[Frame], gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected size and the largest acceptable size of each gap. Each slice thickness has its own."""
    expected = np.zeros(len(gaps))
    thicknesses = np.array([frame.thickness for frame in slices]).round(2)
    is_transition = np.diff(thicknesses) != 0
    for (transition, _), group in groupby(range(len(gaps)), lambda index: (is_transition[index], thicknesses[index])):
        if not transition:
            indices = list(group)
            expected[indices] = _find_regular_gaps(gaps[indices])
    limits = MISSING_GAP_RATIO * expected
    padded = np.pad(expected, 1)
    for index in np.flatnonzero(is_transition):
        expected[index] = max(padded[index], padded[index + 2], *thicknesses[index : index + 2])
        limits[index] = TRANSITION_GAP_RATIO * expected[index]
    return expected, limits


def check_no_slice_missing(name: str, slices: Sequence[Frame]) -> None:
    """Reject sorted slices between which one is missing. A change of spacing or of thickness is accepted.

    A slice is missing where a gap is much larger than the regular gaps around it. Instance numbers, if they follow the
    positions, override that in both directions.
    """
    depths = compute_depths(slices)
    gaps = np.diff(depths)
    if len(gaps) < 2:
        return
    expected, limits = _compute_gap_limits(slices, gaps)
    is_missing = gaps > limits
    steps = np.diff([frame.instance_number for frame in slices])
    if (steps > 0).all() or (steps < 0).all():
        thicknesses = np.array([frame.thickness or np.inf for frame in slices[1:]])
        is_covered = gaps <= np.minimum(TRANSITION_GAP_RATIO * thicknesses, MAX_GAP_RATIO * expected)
        is_missing &= ~((np.abs(steps) == 1) & is_covered)
        is_skipped = (np.abs(steps) > np.abs(steps).min()) & (gaps > MISSING_GAP_RATIO * gaps.min())
        is_skipped &= np.isclose(gaps / np.abs(steps), gaps.min() / np.abs(steps).min(), TOLERANCE_VOXELS)
        expected[is_skipped] = gaps.min()
        is_missing |= is_skipped
    if is_missing.any():
        index = is_missing.argmax()
        raise MedsegError(
            f"{name}: its slices are {expected[index]:.3g} mm apart, but {gaps[index]:.3g} mm between those at "
            f"{depths[index]:.1f} and {depths[index + 1]:.1f} mm; export the missing slices"
        )


def count_planes(depths: np.ndarray) -> int:
    """Return the number of evenly spaced planes, from the first slice to the last, that represent slices at `depths`.

    It is the number of slices if they are evenly spaced. Otherwise the planes are as close as the closest slices, or
    twice as close if that puts a plane on every slice.
    """
    if len(depths) < 3:
        return len(depths)
    gaps = np.diff(depths)
    extent = depths[-1] - depths[0]
    step = max(gaps.min(), np.median(gaps) / 8)
    for count in (len(depths), round(extent / step) + 1, round(2 * extent / step) + 1):
        indices = (depths - depths[0]) / extent * (count - 1)
        tolerance = TOLERANCE_VOXELS if count == len(depths) else 0.1
        if np.abs(indices - indices.round()).max() <= tolerance and np.diff(indices.round()).min() > 0:
            return count
    return ceil(extent / step) + 1


def find_nearest_slices(depths: np.ndarray, plane_count: int) -> list[int]:
    """Return, for each of `plane_count` evenly spaced planes, the index of the nearest of the slices at `depths`."""
    midpoints = (depths[1:] + depths[:-1]) / 2
    planes = np.linspace(depths[0], depths[-1], plane_count)
    indices = np.searchsorted(midpoints.round(4), planes.round(4))
    return indices.tolist()
