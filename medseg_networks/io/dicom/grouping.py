"""Dividing the frames of an export into scans. Series UIDs alone do not: they may be blank, reused or per slice."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from medseg_networks.io.dicom.frames import (
    SAME_POSITION_MM,
    Frame,
    group_by_geometry,
    group_by_key,
    group_by_position,
)
from medseg_networks.io.dicom.spacing import MISSING_GAP_RATIO, is_collinear

MIN_STACK_SLICES = 3
OVERLAPPING_SLICE_RATIO = 0.75  # Slices overlap if they are closer than this fraction of their thickness.
ACQUISITION_KEYS: tuple[Callable[[Frame], float], ...] = (
    lambda frame: frame.times.acquisition_number,
    lambda frame: frame.acquisition_seconds,
    lambda frame: frame.thickness,
)


@dataclass(frozen=True)
class FrameGroup:
    """The frames of one scan.

    Attributes:
        acquisition: its number, counted from 1, if its series holds several scans; else 0.
    """

    frames: list[Frame]
    acquisition: int = 0


def group_by_series(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Return the frames by series and skip reason. Without a UID, a series is one directory's frames of one number."""

    def get_key(frame: Frame) -> Hashable:
        series = frame.series or (frame.directory, frame.series_number, frame.description)
        return frame.study, series, frame.modality, frame.skip_reason

    return group_by_key(frames, get_key)


def group_into_scans(series: Iterable[list[Frame]]) -> Iterator[FrameGroup]:
    """Split and join series of CT, MR or ultrasound frames, so that each group is one scan."""
    groups = [group for frames in series for group in _split_by_location(frames)]
    for frames in _join_cardiac_slices(list(_join_single_images(groups))):
        acquisitions = _split_acquisitions(frames)
        for number, acquisition in enumerate(acquisitions, 1):
            yield FrameGroup(acquisition, number if len(acquisitions) > 1 else 0)


def _split_by_location(frames: list[Frame]) -> list[list[Frame]]:
    """Return each ultrasound file apart, and each directory that holds a copy of the series or reuses its UID."""
    if frames[0].modality == "US":
        return group_by_key(frames, lambda frame: frame.file)
    directories = group_by_key(frames, lambda frame: frame.directory)
    contents = [frozenset((frame.position, frame.times) for frame in directory) for directory in directories]
    is_reused = any(
        len({frame.directory for frame in copies}) > 1 and len({frame.sop_instance for frame in copies}) > 1
        for copies in group_by_key(frames, lambda frame: (frame.position, frame.times))
    )
    return directories if len(set(contents)) == 1 or is_reused else [frames]


def _join_single_images(groups: Sequence[list[Frame]]) -> Iterator[list[Frame]]:
    """Join the images to which an anonymiser gave a series UID each, and perhaps a study UID each."""
    singles = [frames[0] for frames in groups if len(frames) == 1 and frames[0].modality != "US"]
    yield from (frames for frames in groups if len(frames) > 1 or frames[0].modality == "US")
    image_counts = Counter(frame.study.uid for frame in singles if frame.study.uid)

    def get_key(frame: Frame) -> Hashable:
        study = frame.study.uid if image_counts[frame.study.uid] > 1 else frame.directory
        return frame.study.patient_id, study, frame.modality, frame.series_number, frame.description

    for candidates in group_by_key(singles, get_key):
        for frames in group_by_geometry(candidates):
            slices = [position[0] for position in group_by_position(frames)]
            is_stack = len(slices) >= MIN_STACK_SLICES and is_collinear(slices)
            if is_stack or (image_counts[frames[0].study.uid] > 1 and len(slices) > 1):
                yield frames
            else:
                yield from ([frame] for frame in frames)


def _join_cardiac_slices(groups: Sequence[list[Frame]]) -> Iterator[list[Frame]]:
    """Join an MR stack that is stored as one series for each slice."""
    slices = []
    for frames in groups:
        if frames[0].modality == "MR" and len(group_by_geometry(frames)) == len(group_by_position(frames)) == 1:
            slices.append(frames)
        else:
            yield frames

    def get_key(frames: list[Frame]) -> Hashable:
        first = frames[0]
        is_identified = first.study.patient_id or first.study.uid
        return first.study if is_identified else first.directory.parent, len({frame.times for frame in frames}) > 1

    for study in group_by_key(slices, get_key):
        for parallel in group_by_geometry(frame for frames in study for frame in frames):
            yield from [parallel] if len(group_by_position(parallel)) > 1 else group_by_series(parallel)


def _split_acquisitions(frames: list[Frame]) -> list[list[Frame]]:
    """Split a series whose acquisitions pass over the same anatomy at different positions.

    Acquisitions at the same positions are the phases of one scan, and consecutive ones are one volume.
    """
    if frames[0].modality == "US":
        return [frames]
    parallel, *others = group_by_geometry(frames)
    if others:
        return _split_geometries(frames, [parallel, *others])
    if _is_one_scan(group_by_position(frames)):
        return [frames]
    for key in ACQUISITION_KEYS:
        passes = _group_into_passes(frames, key)
        if all(len(group_by_position(members)) >= MIN_STACK_SLICES for members in passes) and _has_overlap(passes):
            return passes
    return [frames]


def _has_overlap(passes: Sequence[list[Frame]]) -> bool:
    """Return whether a slice of one pass lies on a slice of another, or between two adjacent ones."""
    normal = passes[0][0].normal
    depths = [np.unique(np.array([frame.position for frame in members]) @ normal) for members in passes]
    for first, second in permutations(depths, 2):
        gaps = np.diff(first)
        is_regular = gaps <= MISSING_GAP_RATIO * np.median(gaps)
        starts = first[:-1][is_regular] - SAME_POSITION_MM
        ends = first[1:][is_regular] + SAME_POSITION_MM
        if (np.searchsorted(second, ends) > np.searchsorted(second, starts)).any():
            return True
    return False


def _split_geometries(frames: list[Frame], geometries: list[list[Frame]]) -> list[list[Frame]]:
    """Split a CT series whose acquisitions are stacks with different fields of view."""
    are_stacks = all(len(group_by_position(members)) >= MIN_STACK_SLICES for members in geometries)
    if frames[0].modality == "CT" and are_stacks:
        return sorted(geometries, key=lambda members: (members[0].times, members[0].spacing, members[0].orientation))
    return [frames]


def _is_one_scan(positions: Sequence[Sequence[Frame]]) -> bool:
    """Return whether the frames are phases, or MR slices that were excited in interleaved order."""
    image_counts = {len({(frame.times, frame.sop_instance, frame.number) for frame in group}) for group in positions}
    if len(positions) == 1 or (len(image_counts) == 1 and image_counts != {1}):
        return True
    if any(len({frame.times[:3] for frame in group}) > 1 for group in positions):
        return True
    first = positions[0][0]
    if first.modality != "MR" or image_counts != {1}:
        return False
    gaps = np.diff(np.array([group[0].position for group in positions]) @ first.normal)
    return bool(gaps.min() >= OVERLAPPING_SLICE_RATIO * first.thickness)


def _group_into_passes(frames: list[Frame], key: Callable[[Frame], float]) -> list[list[Frame]]:
    """Take the frames in blocks of ascending `key`. A block that re-enters the covered range begins a new pass."""
    normal = frames[0].normal
    passes: list[list[Frame]] = []
    covered = (-np.inf, np.inf)
    for block in group_by_key(sorted(frames, key=key), key):
        depths = np.array([frame.position for frame in block]) @ normal
        if depths.min() <= covered[1] + SAME_POSITION_MM and depths.max() >= covered[0] - SAME_POSITION_MM:
            passes.append([])
            covered = (np.inf, -np.inf)
        passes[-1] += block
        covered = (min(covered[0], depths.min()), max(covered[1], depths.max()))
    return passes
