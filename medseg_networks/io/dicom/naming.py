"""The identity and the case name of a DICOM scan."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from medseg_networks.io.dicom.files import Opener
from medseg_networks.io.dicom.frames import Frame
from medseg_networks.io.dicom.privacy import compute_digest

BY_SERIES = "series"
BY_DIRECTORY = "directory"
BY_PATIENT_ID = "patient-id"
NAMING_SCHEMES = (BY_SERIES, BY_DIRECTORY, BY_PATIENT_ID)
MAX_PREFIX_BYTES = 100
# Directories and files that exports name in the same way for every patient.
GENERIC_NAME = re.compile(
    r"(dicoms?|dicomdir|dicomobj|dcm|data|files|raw|resources|scans?|ima?g?|images?|se|ser|series|st|study|ct|mri?|us)"
    r"[\W_]*\d*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SeriesName:
    """How a scan is referred to.

    Attributes:
        name: its case name.
        identity: a digest of its UIDs and directory. It depends neither on other inputs nor on the naming scheme, and
            stays the same if a slice is lost.
        patient: the part of `name` that identifies the patient, if the naming scheme has one.
    """

    name: str
    identity: str
    patient: str = ""


def get_scan_uids(frames: Sequence[Frame]) -> list[str]:
    """Return the sorted series UIDs or, for ultrasound, where each file is a scan, the instance UID."""
    return sorted({frame.sop_instance if frame.modality == "US" else frame.series for frame in frames})


def get_common_directory(frames: Sequence[Frame]) -> Path:
    """Return the deepest directory, or zip, that contains all of the frames."""
    return Path(os.path.commonpath({os.path.abspath(directory) for directory in {frame.directory for frame in frames}}))


def _compute_identity(frames: Sequence[Frame], acquisition: int) -> str:
    first = frames[0]
    uids = get_scan_uids(frames)
    if len(uids) > 1:  # The set of UIDs of a joined scan changes with every lost slice.
        is_cine = len({frame.times for frame in frames}) > 1
        numbers = {frame.series_number for frame in frames}
        geometry = [round(value, 2) + 0.0 for value in (*first.size, *first.spacing, *first.orientation)]
        key: object = (geometry, is_cine, numbers if len(numbers) == 1 else None)
    else:
        key = uids[0] or (first.series_number, first.description, first.modality == "US" and first.file.full_path.name)
    study_uids = {frame.study.uid for frame in frames}
    study = (first.study.patient_id, study_uids if len(study_uids) == 1 else None)
    directory = get_common_directory(frames).resolve()
    return compute_digest(directory, study, key, first.modality, acquisition, first.skip_reason)


def _compute_name_digest(frames: Sequence[Frame], opener: Opener) -> str:
    """Return a digest of the UIDs or, if they are blank, of the files' contents."""
    if all(uids := get_scan_uids(frames)):
        return compute_digest(*uids)
    return compute_digest(*sorted(opener.compute_digest(file).hex() for file in {frame.file for frame in frames}))


def _get_directory_parts(frames: Sequence[Frame], roots: Sequence[Path]) -> list[str]:
    """Return the specific names in the scan's path below its input directory, or else the nearest one above."""
    is_one_file = len({frame.file for frame in frames}) == 1
    path = Path(os.path.abspath(frames[0].file.full_path)) if is_one_file else get_common_directory(frames)
    root_length = max((len(root.parts) for root in roots if path.is_relative_to(root)), default=len(path.parts))
    names = [re.sub(r"(?i)\.(dcm|zip)$", "", part) for part in path.parts]
    specific = {
        index: name
        for index, name in enumerate(names)
        if index and not GENERIC_NAME.fullmatch(name) and name.casefold() != frames[0].description.casefold()
    }
    return [name for index, name in specific.items() if index >= root_length] or [*specific.values()][-1:]


def make_series_name(
    frames: Sequence[Frame], acquisition: int, name_by: str, roots: Sequence[Path], opener: Opener
) -> SeriesName:
    """Return the name `<prefix>_<digest>` and the identity of a scan.

    Args:
        frames: the scan's frames.
        acquisition: its number among the scans of its series, or 0 if it is the only one.
        name_by: one of `NAMING_SCHEMES`. By series, the prefix is the modality and the series number.
        roots: the absolute paths that the user gave.
        opener: reads the files of a scan whose UIDs are blank.
    """
    parts = []
    if name_by == BY_DIRECTORY:
        parts = _get_directory_parts(frames, roots)
    elif name_by == BY_PATIENT_ID:
        parts = [frames[0].study.patient_id]
    prefix = re.sub(r'[\x00-\x1f/\\:*?"<>|]+', "-", "_".join(parts)).strip(". ")
    prefix = os.fsencode(prefix)[:MAX_PREFIX_BYTES].decode(errors="ignore")
    series_number = min((frame.series_number for frame in frames), key=lambda number: (len(number), number))
    name = f"{prefix or frames[0].modality + series_number}_{_compute_name_digest(frames, opener)[:8]}"
    if acquisition:
        name += f"_acquisition{acquisition}"
    return SeriesName(name, _compute_identity(frames, acquisition), parts[0] if parts else "")
