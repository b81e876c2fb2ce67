"""Identifying a scan or a label by its content, without its name."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from medseg_networks.datasets.case import Entry
from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.pixels import read_series
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import compute_content_digest, get_format, read_scan, to_paths

FINGERPRINT_BYTES = 8
MAX_DECODED_FILE_BYTES = 2**30
SLIDE_SUFFIXES = (".tif", ".tiff")  # A TIFF file may be a whole slide, which must not be decoded.


def _compute_voxel_digest(voxels: np.ndarray) -> bytes:
    """Hash the sums over the planes along each axis, in a form that flips and transpositions do not change."""
    # The integer sum of the bit patterns is exact in any order. Adding 0 converts -0.0 to 0.0.
    bits = np.add(voxels.squeeze(), 0, dtype=np.float32).view(np.uint32)
    profiles = []
    for axis in range(bits.ndim):
        sums = bits.sum(tuple(other for other in range(bits.ndim) if other != axis), dtype=np.uint64)
        profiles.append(min(sums.astype("<u8").tobytes(), sums[::-1].astype("<u8").tobytes()))
    return hashlib.sha256(b"".join(sorted(profiles))).digest()


def _is_decodable(path: Path) -> bool:
    if not path.is_file() or get_format(path) is None or path.suffix.lower() in SLIDE_SUFFIXES:
        return False
    return path.stat().st_size <= MAX_DECODED_FILE_BYTES


def _decode_voxels(source: Entry | Series) -> np.ndarray | None:
    """Return the voxels of a series or of the first file, or None if that is no single volume or 2D image."""
    with suppress(MedsegError):
        if isinstance(source, Series):
            return read_series(source).voxels
        if _is_decodable(path := to_paths(source)[0]):
            return read_scan(path).voxels
    return None


def compute_fingerprint(source: Entry | Series) -> str:
    """Compute a hash that identifies a scan or a label.

    For a volume or a 2D image it depends on the voxel values only, so a copy has the same fingerprint under another
    name, format, data type or axis order. For other sources it depends on the bytes of the files.

    Args:
        source: a file, several files, a directory or a DICOM series.

    Returns:
        16 hexadecimal digits, or "" for a constant array, such as an empty mask, which identifies no case.
    """
    voxels = _decode_voxels(source)
    if voxels is not None:
        if voxels.min() != voxels.max():
            return _compute_voxel_digest(voxels)[:FINGERPRINT_BYTES].hex()
        if isinstance(source, Series) or len(to_paths(source)) == 1:
            return ""
    return compute_content_digest(source, names=False)[:FINGERPRINT_BYTES].hex()


def extend_to_patients(cases: Sequence[Mapping[str, Any]], flags: Sequence[bool]) -> list[bool]:
    """Return, for each case, whether its own flag or that of another case of the same "patient" is set."""
    patients = {case.get("patient") for case, flag in zip(cases, flags, strict=True) if flag} - {None, ""}
    return [flag or case.get("patient") in patients for case, flag in zip(cases, flags, strict=True)]
