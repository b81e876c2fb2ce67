"""Recognising the inputs that are DICOM exports, in which every path may name a patient."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from medseg_networks.io.dicom.files import DicomFile, Opener
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.dicom.results import is_generated_dicom
from medseg_networks.io.formats import FilePath, get_format, iter_files


def _is_patient_dicom(path: Path, opener: Opener) -> bool:
    """Return whether a file is DICOM, even if damaged, or a zip of DICOM. This package's results do not count."""
    if get_format(path) or not path.is_file():
        return False
    is_dicom = path.suffix.lower() == ".dcm"
    with suppress(Exception):  # A damaged file can raise any exception.
        if path.suffix.lower() == ".zip":
            return any(map(opener.is_dicom, opener.iter_members(path)))
        is_dicom = is_dicom or opener.is_dicom(DicomFile(path))
        return is_dicom and not is_generated_dicom(path)
    return is_dicom


def find_private_paths(inputs: Iterable[FilePath]) -> PrivatePaths:
    """Find the paths that messages, case names and records must not show.

    Args:
        inputs: the files and directories that the user gave.

    Returns:
        Each directory that has DICOM anywhere under it, and the directory of each file that is or lies beside DICOM.
    """
    paths = [Path(path) for path in inputs]
    directories = {path: iter_files(path) for path in paths if path.is_dir()}
    parents = {path.parent for path in paths if path.is_file() and os.access(path.parent, os.R_OK)}
    with Opener() as opener:
        roots = [root for root, files in directories.items() if any(_is_patient_dicom(file, opener) for file in files)]
        exports = {root for root in parents if any(_is_patient_dicom(file, opener) for file in root.iterdir())}
    return PrivatePaths([*roots, *exports, *(path for path in paths if path.is_file() and path.parent in exports)])
