"""The id of an input, which depends on that input alone, and the description of it that a record may hold."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from medseg_networks.datasets.case import Case, Entry, FailedInput, SkippedInput
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import compute_content_digest, to_paths
from medseg_networks.results.records import Row

ID_LENGTH = 16

Input = Case | SkippedInput | FailedInput


def hash_text(text: object) -> str:
    """Return a short digest of a path or a text, which can be stored where the text itself must not be."""
    return hashlib.sha256(os.fsencode(str(text))).hexdigest()[:ID_LENGTH]


def get_source(item: Input) -> Entry | Series | None:
    """Return the files or the DICOM series of an input."""
    return item.image if isinstance(item, Case) else item.source


def resolve_directory(path: Path) -> Path:
    """Resolve the links in a path, except a link to a file: two links to one file are two inputs."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def locate_source(source: Entry | Series) -> Path:
    """Return the path of an input's only file, or the deepest directory that holds all of its files."""
    paths = list({frame.file.path for frame in source.frames}) if isinstance(source, Series) else to_paths(source)
    return resolve_directory(Path(os.path.commonpath([path.absolute() for path in paths])))


def compute_input_id(item: Input, scope: str = "") -> str:
    """Return the id of an input.

    Args:
        item: the input.
        scope: identifies the paths that the run was given. It distinguishes inputs that have no path of their own,
            such as the summary "12 files".

    Returns:
        A digest of the input's location, and for DICOM of its UIDs. It does not change with the input's content.
    """
    source = get_source(item)
    if item.identity:
        return item.identity[:ID_LENGTH]
    if isinstance(source, Series):
        return source.identity[:ID_LENGTH]
    if source is None:
        return hash_text(f"{scope} {item}")
    if len(to_paths(source)) > 1:
        return hash_text(locate_source(source) / PurePosixPath(item.name).name)
    return hash_text(locate_source(source))


def compute_case_ids(cases: Sequence[Case]) -> list[str]:
    """Return the id of each case. DICOM series that share their directory and UIDs are distinguished by content."""
    ids = [compute_input_id(case) for case in cases]
    counts = Counter(ids)
    for index, case in enumerate(cases):
        if counts[ids[index]] > 1 and isinstance(case.image, Series):
            ids[index] = hash_text(ids[index] + compute_content_digest(case.image).hex())
    return ids


def describe_input(item: Input) -> Row:
    """Return the "input" of a record. It has no path of a DICOM file, nor of any file that is marked private."""
    source = get_source(item)
    if isinstance(source, Series):
        return {
            "name": source.name,
            "modality": source.first.modality,
            "study_instance_uid": source.study_uid,
            "series_instance_uids": source.series_uids,
            "series_numbers": sorted({frame.series_number for frame in source.frames}),
            "images": len(source.frames),
        }
    if not isinstance(item, Case) and (item.study_uid or item.series_uid):
        return {"name": item.name, "study_instance_uid": item.study_uid, "series_instance_uids": [item.series_uid]}
    if source is None or item.private:
        return {"name": item.name}
    return {"files": [str(path) for path in to_paths(source)]}
