"""Sorting what a scanner or a PACS has exported into scans, with the reason for each series that is left out."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from pydicom.uid import UID

from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io.dicom.classification import SCAN_MODALITIES, get_modality
from medseg_networks.io.dicom.files import DicomFile, Opener, describe_read_error
from medseg_networks.io.dicom.frames import Frame, group_by_key, iter_frames
from medseg_networks.io.dicom.grouping import FrameGroup, group_by_series, group_into_scans
from medseg_networks.io.dicom.naming import BY_DIRECTORY, BY_SERIES, NAMING_SCHEMES, SeriesName, make_series_name
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.dicom.selection import SeriesSelection, is_selected, parse_selection
from medseg_networks.io.dicom.series import NotAVolumeError, Series, build_clip, build_series, sanitize_uid

MAX_FRAMES = 50_000  # in one file
ANNOTATION_MODALITIES = ("SEG", "RTSTRUCT")
SHOW_PATHS_HINT = "--name-by directory shows its path"


@dataclass(frozen=True)
class ExcludedInput:
    """A series or a file that did not become a scan. Its text is a message that identifies no patient.

    Attributes:
        identity, study_uid, series_uid: those of the series, or "" for a file that could not be read.
        path: the file that could not be read. It must not appear in a message.
    """

    name: str
    reason: str
    identity: str = ""
    study_uid: str = ""
    series_uid: str = ""
    path: Path | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


@dataclass
class DicomInventory:
    """The contents of an export.

    Attributes:
        scans: the series that can be segmented.
        skipped: what was never a suitable scan.
        failed: what should have been one.
        used: the files and zips that any of the three came from.
        annotations: the SEG and RTSTRUCT files outside zips, by modality.
        private_paths: the paths that messages must not show.
    """

    scans: list[Series] = field(default_factory=list)
    skipped: list[ExcludedInput] = field(default_factory=list)
    failed: list[ExcludedInput] = field(default_factory=list)
    used: set[Path] = field(default_factory=set)
    annotations: dict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    private_paths: PrivatePaths = field(default_factory=PrivatePaths)

    @property
    def segs(self) -> set[Path]:
        return self.annotations["SEG"]


def _iter_file_frames(file: DicomFile, opener: Opener) -> Iterator[Frame]:
    """Yield the frames of a scan's file, or the first frame of any other DICOM file."""
    if not opener.is_dicom(file):
        if file.full_path.suffix.lower() == ".dcm":
            raise MedsegError("it is not DICOM")
        return
    header = opener.read(file)
    if "DirectoryRecordSequence" in header:  # DICOMDIR only lists the other files.
        return
    sop_class = UID(header.get("SOPClassUID") or "")
    is_identified = "SeriesInstanceUID" in header or sop_class.name.endswith("SR Storage")
    if "BitsAllocated" not in header and ("Image Storage" in sop_class.name or not is_identified):
        raise MedsegError("it is truncated")
    if get_modality(header) not in SCAN_MODALITIES:
        yield from islice(iter_frames(header, file), 1)
    elif 0 < (frame_count := int(header.get("NumberOfFrames") or 1)) <= MAX_FRAMES:
        yield from iter_frames(header, file)
    else:
        raise MedsegError(f"it declares {frame_count} frames; the limit is {MAX_FRAMES:,}")


def read_headers(paths: Iterable[Path], opener: Opener) -> tuple[list[Frame], dict[DicomFile, str]]:
    """Return the frames in the files and zips, and the cause for each file that cannot be read."""
    frames: list[Frame] = []
    errors: dict[DicomFile, str] = {}
    for path in paths:
        try:
            for file in opener.iter_members(path) if path.suffix.lower() == ".zip" else [DicomFile(path)]:
                try:
                    frames += list(_iter_file_frames(file, opener))
                except Exception as error:  # A damaged header can raise any exception.
                    errors[file] = describe_read_error(error)
        except Exception as error:
            errors[DicomFile(path)] = describe_read_error(error)
    return frames, errors


def _find_private_paths(dicom_files: set[Path], roots: Sequence[Path]) -> PrivatePaths:
    """Return the `roots` that contain DICOM files, and the directories of DICOM files under no root."""
    directories = {Path(os.path.abspath(directory)) for directory in {file.parent for file in dicom_files}}
    ancestors = directories.union(*(directory.parents for directory in directories))
    exports = [root for root in roots if root in ancestors]
    covered = PrivatePaths(exports)
    others = {file.parent for file in dicom_files}
    return PrivatePaths([*exports, *(directory for directory in others if not covered.is_private(directory))])


def _create_exclusion(name: SeriesName | Series, frame: Frame, reason: str) -> ExcludedInput:
    return ExcludedInput(name.name, reason, name.identity, sanitize_uid(frame.study.uid), sanitize_uid(frame.series))


def _get_study_skip_reason(scan: Series, study: Sequence[Series]) -> str:
    """Beside a stack, single slices are planning or long-axis views. Beside a cine, still MR series are surveys."""
    stacks = [other for other in study if other.shape[2] > 1]
    if scan.shape[2] == 1 and stacks and scan.first.modality != "US":
        return "it is a single slice, and its study has a stack"
    if scan.first.modality == "MR" and not scan.heartbeat and any(other.heartbeat for other in stacks):
        return "it is a still series, and its study has a cine stack"
    return ""


def _make_names_unique(names: Sequence[SeriesName]) -> list[SeriesName]:
    """Append a part of the identity to the names that several scans have, in any letter case."""
    counts = Counter(entry.name.casefold() for entry in names)
    return [
        replace(entry, name=f"{entry.name}_{entry.identity[:6]}") if counts[entry.name.casefold()] > 1 else entry
        for entry in names
    ]


def _iter_groups(frames: list[Frame], modality: str | None, terms: Sequence[str]) -> Iterator[tuple[FrameGroup, str]]:
    """Yield each group of frames with the reason to skip it, which is "" for a scan."""
    suitable = []
    for members in group_by_series(frames):
        first = members[0]
        if first.skip_reason:
            yield FrameGroup(members), first.skip_reason
        elif modality not in (None, first.modality):
            yield FrameGroup(members), f"it is {first.modality}, and this bundle is for {modality}"
        else:
            suitable.append(members)
    for group in group_into_scans(suitable):
        yield group, "" if is_selected(group.frames, terms) else "it is not selected by --series"


def _add_scan(inventory: DicomInventory, group: FrameGroup, name: SeriesName) -> None:
    first = group.frames[0]
    notes = ["its series holds several acquisitions, and each is a case"] if group.acquisition else []
    try:
        is_clip = first.modality == "US"
        inventory.scans.append(build_clip(name, group.frames) if is_clip else build_series(name, group.frames, notes))
    except MedsegError as error:
        excluded = inventory.skipped if isinstance(error, NotAVolumeError) else inventory.failed
        excluded.append(_create_exclusion(name, first, str(error).removeprefix(f"{name.name}: ")))


def _skip_secondary_scans(inventory: DicomInventory) -> None:
    def get_study_key(scan: Series) -> object:
        return scan.first.study[:2] if scan.first.study.uid else (scan.first.study.patient_id, scan.first.directory)

    studies = group_by_key(inventory.scans, get_study_key)
    inventory.scans = []
    for study in studies:
        for scan in study:
            if reason := _get_study_skip_reason(scan, study):
                inventory.skipped.append(_create_exclusion(scan, scan.first, f"{reason}; --series selects it"))
            else:
                inventory.scans.append(scan)


def _describe_unreadable_file(file: DicomFile, cause: str, private_paths: PrivatePaths) -> ExcludedInput:
    hint = f" ({SHOW_PATHS_HINT})" if private_paths.is_private(file.path) else ""
    reason = f"cannot be read ({cause}); export it again{hint}"
    return ExcludedInput(private_paths.describe(file.full_path), reason, path=file.full_path)


def discover_series(
    paths: Iterable[Path],
    modality: str | None = None,
    *,
    roots: Sequence[Path] = (),
    name_by: str = BY_SERIES,
    series: SeriesSelection = None,
) -> DicomInventory:
    """Find the scans in DICOM files and zips.

    Args:
        paths: the files to examine. Those that are not DICOM are ignored.
        modality: the modality of the scans, or None for any.
        roots: the files and directories that the user gave. A directory that contains DICOM is private as a whole.
        name_by: "series", "directory" or "patient-id". With "directory", no path is private.
        series: the numbers, descriptions or UIDs of the series to select, or None for all suitable ones.

    Returns:
        The scans, and the series and files that are skipped or have failed.
    """
    check_choice("name_by", name_by, NAMING_SCHEMES)
    terms = parse_selection(series)
    roots = [Path(os.path.abspath(root)) for root in roots]
    with Opener() as opener:
        frames, errors = read_headers(paths, opener)
        inventory = DicomInventory(used={file.path for file in (*errors, *(frame.file for frame in frames))})
        groups = []
        for group, skip_reason in _iter_groups(frames, modality, terms):
            name = make_series_name(group.frames, group.acquisition, name_by, roots, opener)
            if skip_reason:
                inventory.skipped.append(_create_exclusion(name, group.frames[0], skip_reason))
            else:
                groups.append((group, name))

    if name_by != BY_DIRECTORY:
        inventory.private_paths = _find_private_paths(inventory.used, roots)
    inventory.failed = [_describe_unreadable_file(*error, inventory.private_paths) for error in errors.items()]
    for frame in frames:
        if frame.modality in ANNOTATION_MODALITIES and not frame.file.member:
            inventory.annotations[frame.modality].add(frame.file.path)
    for (group, _), name in zip(groups, _make_names_unique([name for _, name in groups]), strict=True):
        _add_scan(inventory, group, name)
    if not terms:
        _skip_secondary_scans(inventory)
    return inventory
