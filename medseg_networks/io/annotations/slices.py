"""Labels that cover only some slices of their scan."""

import re

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.utils.constants import IGNORE_LABEL

ALL_SLICES = "all"
NONEMPTY_SLICES = "nonempty"
SLICE_RANGES = re.compile(r"\d{1,6}(-\d{1,6})?([ ,;|]+\d{1,6}(-\d{1,6})?)*")


def find_nonempty_slices(label_map: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the axis along which a label map was drawn slice by slice, and whether each slice along it is labelled.

    That axis has the shortest runs of consecutive nonempty slices. The last axis is preferred among equals.
    """
    foreground = (label_map != 0) & (label_map != IGNORE_LABEL)
    profiles = [foreground.any(tuple({0, 1, 2} - {axis})) for axis in range(3)]
    run_lengths = [profile.sum() / max(1, count_runs(profile)) for profile in profiles]
    axis = min((2, 1, 0), key=lambda axis: run_lengths[axis])
    return axis, profiles[axis]


def count_runs(flags: np.ndarray) -> int:
    """Return the number of runs of consecutive true `flags`."""
    return int((np.diff(flags.astype(int), prepend=0) > 0).sum())


def _parse_slice_ranges(text: str, slice_count: int, source: object) -> np.ndarray:
    if not SLICE_RANGES.fullmatch(text):
        raise MedsegError(
            f"{source}: labelled_slices must be {ALL_SLICES}, {NONEMPTY_SLICES} or indices such as 3;10-12, got {text}"
        )
    is_labelled = np.zeros(slice_count, bool)
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        if not int(first) <= int(last or first) < slice_count:
            raise MedsegError(f"{source}: labelled_slices must be between 0 and {slice_count - 1}, got {text}")
        is_labelled[int(first) : int(last or first) + 1] = True
    return is_labelled


def ignore_unlabelled_slices(label_map: np.ndarray, labelled_slices: str, source: object) -> None:
    """Set the slices that are not labelled to `IGNORE_LABEL`, in place.

    Args:
        label_map: label indices (X, Y, Z).
        labelled_slices: "all"; "nonempty" for the slices that contain a structure; or zero-based indices and inclusive
            ranges along the last axis, such as "3;10-12".
        source: what an error calls the label.
    """
    text = re.sub(r" *[-–] *", "-", labelled_slices.strip().lower())
    if text == ALL_SLICES:
        return
    if text == NONEMPTY_SLICES:
        axis, is_labelled = find_nonempty_slices(label_map)
    else:
        axis = 2
        is_labelled = _parse_slice_ranges(text, label_map.shape[axis], source)
        unlisted = np.flatnonzero(~is_labelled & ((label_map != 0) & (label_map != IGNORE_LABEL)).any((0, 1)))
        if len(unlisted) and not label_map[:, :, is_labelled].any():
            raise MedsegError(
                f"{source}: its labelled slices {text} are empty, but slice {unlisted[0]} is not; count from 0 along "
                f"the scan's third axis, or write {NONEMPTY_SLICES}"
            )
    np.moveaxis(label_map, axis, 0)[~is_labelled] = IGNORE_LABEL
