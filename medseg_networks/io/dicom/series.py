"""Ordering the frames of one scan in space and in time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.frames import (
    ABSENT,
    Frame,
    compute_depths,
    group_by_geometry,
    group_by_key,
    group_by_position,
)
from medseg_networks.io.dicom.naming import SeriesName, get_common_directory, get_scan_uids
from medseg_networks.io.dicom.privacy import compute_digest
from medseg_networks.io.dicom.spacing import check_no_slice_missing, count_planes, find_nearest_slices, is_collinear
from medseg_networks.io.volume import LPS_TO_RAS, check_affine, check_image_size, check_size

MAX_CARDIAC_CYCLE_MS = 3000
MAX_CINE_SECONDS = 5  # The phases of a cine's slice share their acquisition; those of a dynamic series follow in time.

Copies = list[Frame]  # Frames with the same position and time. They must have the same pixels.


class NotAVolumeError(MedsegError):
    """The frames were never meant to be one scan, so skipping them is no failure."""


def sanitize_uid(uid: str) -> str:
    """Return `uid` if it has the form of a UID, and else "": some anonymisers write text there."""
    return uid if re.fullmatch(r"[\d.]+", uid) else ""


@dataclass(frozen=True)
class Series:
    """One scan.

    Attributes:
        name: stands for the scan in every file name and message.
        identity, patient: see `SeriesName`.
        phases: the frames by phase and then by plane. An ultrasound clip's frames are its phases. Planes are evenly
            spaced, so a slice of an unevenly spaced series may fill several.
        affine: from (column, row, plane) to RAS mm. For ultrasound it has only the pixel size, and only if `measured`.
        heartbeat: whether the phases are those of a cardiac cycle.
        notes: what was repaired or assumed.
    """

    name: str
    identity: str
    patient: str
    phases: Sequence[Sequence[Copies]] = field(repr=False)
    affine: np.ndarray
    measured: bool
    heartbeat: bool
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return self.name

    @property
    def frames(self) -> list[Frame]:
        return list(dict.fromkeys(frame for phase in self.phases for copies in phase for frame in copies))

    @property
    def first(self) -> Frame:
        return self.phases[0][0][0]

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.first.size, len(self.phases[0]))

    @property
    def directory(self) -> Path:
        """The directory that holds the scan's files. It may name the patient."""
        return get_common_directory(self.frames)

    @property
    def study_uid(self) -> str:
        return sanitize_uid(self.first.study.uid)

    @property
    def series_uids(self) -> list[str]:
        return sorted({sanitize_uid(frame.series) for frame in self.frames})

    @property
    def uid_digest(self) -> str:
        """The 8 hex digits that end the series' name in the output directories of release 0.5.0 and earlier."""
        return compute_digest(*get_scan_uids(self.frames))[:8]


def _group_by_time(frames: Sequence[Frame], use_numbers: bool) -> list[Copies]:
    def get_key(frame: Frame) -> tuple[float, ...]:
        return (*frame.times, frame.instance_number, frame.number) if use_numbers else frame.times

    return group_by_key(sorted(frames, key=get_key), get_key)


def _sort_frames(name: str, frames: Sequence[Frame], notes: list[str]) -> list[list[Copies]]:
    """Return the frames by position and then by phase."""
    positions = group_by_position(frames)
    by_time = [_group_by_time(position, use_numbers=False) for position in positions]
    by_number = [_group_by_time(position, use_numbers=True) for position in positions]
    # Anonymisers remove the times. Images that repeat equally often at every position are phases nevertheless.
    if len({len(phases) for phases in by_number}) == 1 and len(by_number[0]) > len(by_time[0]):
        notes.append("its phases have no times, so they are in the order of their numbers")
        return by_number
    if len(counts := {len(phases) for phases in by_time}) > 1:
        raise MedsegError(
            f"{name}: its positions have from {min(counts)} to {max(counts)} images each; export all phases of every "
            "slice, and no slice that was repeated"
        )
    return by_time


def _is_cardiac_cycle(phases: Sequence[Frame]) -> bool:
    """Return whether the images of one position sample a heartbeat, and are no dynamic series or relaxation map."""
    if len(phases) < 2 or len({frame.inversion_ms for frame in phases}) > 1:
        return False
    if len({frame.times.cardiac_percentage for frame in phases}) == len(phases):
        return True
    seconds = [frame.acquisition_seconds for frame in phases if frame.acquisition_seconds != ABSENT]
    triggers = {frame.times.trigger_ms for frame in phases}
    if max(triggers) > MAX_CARDIAC_CYCLE_MS or (seconds and np.ptp(seconds) > MAX_CINE_SECONDS):
        return False
    is_ordered = len({frame.times.temporal_position for frame in phases}) == len(phases)
    return len(triggers) == len(phases) or (is_ordered and phases[0].cardiac_phase_count == len(phases))


def _select_parallel_frames(name: str, frames: Sequence[Frame], notes: list[str]) -> list[Frame]:
    parallel, *others = group_by_geometry(frames)
    if len(frames) - len(parallel) > 1 or (others and len(parallel) < 3):
        raise NotAVolumeError(f"{name}: its images differ in orientation or size, so it is not a volume")
    if others:
        notes.append("one image of another orientation, such as a reformat's reference image, is left out")
    if (series_count := len({frame.series for frame in parallel})) > 1:
        notes.append(f"it is joined from {series_count} series of one slice each")
    return parallel


def _compute_affine(slices: Sequence[Frame], plane_count: int) -> np.ndarray:
    first = slices[0]
    if plane_count > 1:
        step = np.subtract(slices[-1].position, first.position) / (plane_count - 1)
    else:
        step = (first.thickness or 1) * first.normal
    affine = np.eye(4)
    affine[:3] = np.column_stack([*first.pixel_steps, step, first.position])
    return LPS_TO_RAS @ affine


def build_series(series_name: SeriesName, frames: Sequence[Frame], notes: Sequence[str] = ()) -> Series:
    """Return CT or MR `frames` as a volume, or as a volume for each phase."""
    name = series_name.name
    notes = list(notes)
    frames = _select_parallel_frames(name, frames, notes)
    check_image_size(name, frames[0].size)
    check_affine(name, _compute_affine(frames, 1))
    positions = _sort_frames(name, frames, notes)
    heartbeat = _is_cardiac_cycle([copies[0] for copies in positions[0]])
    if len(positions) == 1 and len({frame.sop_instance for frame in frames}) > 1 and not heartbeat:
        raise NotAVolumeError(f"{name}: its {len(frames)} images are all at one position, so it is not a volume")

    slices = [position[0][0] for position in positions]
    check_no_slice_missing(name, slices)
    if not is_collinear(slices):
        raise MedsegError(f"{name}: its slices are shifted against one another; export an evenly stacked series")
    depths = compute_depths(slices)
    plane_count = count_planes(depths)
    check_size(name, (*frames[0].size, plane_count, len(positions[0])))
    affine = _compute_affine(slices, plane_count)
    check_affine(name, affine)
    if plane_count != len(slices):
        positions = [positions[index] for index in find_nearest_slices(depths, plane_count)]
        notes.append(
            f"its {len(slices)} slices are {np.diff(depths).min():.3g} to {np.diff(depths).max():.3g} mm apart, so "
            f"they are resampled to {plane_count} planes {np.ptp(depths) / (plane_count - 1):.3g} mm apart"
        )
    phases = list(zip(*positions, strict=True))
    return Series(name, series_name.identity, series_name.patient, phases, affine, True, heartbeat, tuple(notes))


def build_clip(series_name: SeriesName, frames: Sequence[Frame]) -> Series:
    """Return the `frames` of one ultrasound file as a series."""
    name = series_name.name
    spacing = frames[0].spacing
    check_image_size(name, frames[0].size)
    check_size(name, (*frames[0].size, len(frames)))
    affine = LPS_TO_RAS @ np.diag([*(spacing or (1, 1)), 1, 1])
    notes = () if spacing else ("it has no single pixel size, so areas are in pixels",)
    phases = [[[frame]] for frame in frames]
    return Series(name, series_name.identity, series_name.patient, phases, affine, bool(spacing), False, notes)
