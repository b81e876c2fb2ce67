"""Finding files, and selecting a file's reader."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io import itk, nifti, raster, tiff, tiff_stack, transunet
from medseg_networks.io.dicom.files import DicomFile, Opener
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.itk_header import read_text_header
from medseg_networks.io.volume import Volume

NIFTI = "NIfTI"
ITK = "NRRD or MetaImage"
RASTER = "2D image"
TIFF_STACK = "TIFF stack"
TRANSUNET = "TransUNet"
VOLUME_FORMATS = (NIFTI, ITK, TIFF_STACK)
SUFFIXES = {
    NIFTI: nifti.SUFFIXES,
    ITK: itk.SUFFIXES,
    RASTER: raster.SUFFIXES,
    TIFF_STACK: tiff.SUFFIXES,
    TRANSUNET: transunet.SUFFIXES,
}

FilePath = str | os.PathLike[str]
Files = FilePath | Sequence[FilePath]


def to_paths(files: Files) -> list[Path]:
    """Return a case's scan or label, which is one file or a list of them, as a list."""
    return [Path(files)] if isinstance(files, str | os.PathLike) else [Path(file) for file in files]


def get_format(path: Path) -> str | None:
    """Return a file's format by its suffix, or None. Only a TIFF is opened, to distinguish a stack from a 2D image."""
    if tiff_stack.is_tiff_stack(path):
        return TIFF_STACK
    return next((name for name, suffixes in SUFFIXES.items() if path.name.lower().endswith(suffixes)), None)


def format_suffixes(formats: Sequence[str]) -> str:
    """Return the suffixes of `formats` as text for a message."""
    return ", ".join("multi-page .tif" if name == TIFF_STACK else ", ".join(SUFFIXES[name]) for name in formats)


def get_stem(path: Path) -> str:
    """Return the file's name without its format's suffix. Other dots stay."""
    suffixes = (suffix for known in SUFFIXES.values() for suffix in known if path.name.lower().endswith(suffix))
    return path.name[: len(path.name) - len(next(suffixes, ""))]


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that sorts slice999 before slice1000."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def iter_files(directory: Path, formats: Sequence[str] | None = None) -> Iterator[Path]:
    """Yield the files under `directory`, or those of `formats`. Links are followed, and hidden files are ignored."""
    if not directory.is_dir():
        raise MedsegError(f"{directory}: no such file or directory; check the path")
    visited = set()
    for parent, children, files in os.walk(directory, followlinks=True):
        visited.add(Path(parent).resolve())
        visible = (name for name in children if not name.startswith("."))
        children[:] = sorted(name for name in visible if Path(parent, name).resolve() not in visited)
        paths = (Path(parent, name) for name in sorted(files, key=get_natural_sort_key) if not name.startswith("."))
        yield from (path for path in paths if formats is None or get_format(path) in formats)


def list_data_files(path: Path) -> list[Path]:
    """Return the detached data files of a NRRD or MetaImage header. Any other or unreadable file has none."""
    if path.name.lower().endswith(itk.SUFFIXES):
        with suppress(OSError, MedsegError):
            return [file for file in read_text_header(path).data_files if file.is_file()]
    return []


def read_volume_file(path: Path, channels: int = 1, cine: bool = False) -> Volume:
    """Read a file in any of `VOLUME_FORMATS`. The arguments are those of `nifti.read_volume`."""
    readers = {ITK: itk.read_itk_volume, TIFF_STACK: tiff_stack.read_stack}
    return readers.get(get_format(path) or "", nifti.read_volume)(path, channels, cine)


def read_geometry(path: Path) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the spatial shape and the affine of a NRRD file, a MetaImage file or a TIFF stack."""
    return tiff_stack.read_geometry(path) if get_format(path) == TIFF_STACK else itk.read_geometry(path)


def read_scan(files: Files, channels: int = 1, cine: bool = False) -> Volume:
    """Read one file, or the slices of a TransUNet case. A volume's file may hold several `channels`, or be a `cine`."""
    paths = to_paths(files)
    if get_format(paths[0]) == TRANSUNET:
        return transunet.read_transunet(paths, "image")
    if len(paths) > 1:
        raise MedsegError(f"{paths[0]}: is one of {len(paths)} files for a scan, but this bundle takes one")
    if get_format(paths[0]) == RASTER:
        return raster.read_raster(paths[0])
    return read_volume_file(paths[0], channels, cine)


def read_label(files: Files) -> Volume:
    """Read a label's values as they are stored. Several masks of one scan are merged by their maximum."""
    paths = to_paths(files)
    if get_format(paths[0]) == TRANSUNET:
        return transunet.read_transunet(paths, "label")
    label, *others = (
        raster.read_raster_label(path) if get_format(path) == RASTER else read_volume_file(path) for path in paths
    )
    for other in others:
        label = replace(label, voxels=np.maximum(label.voxels, other.align_to(label)))
    return label


def compute_content_digest(source: Files | Series, names: bool = True) -> bytes:
    """Return a digest of a scan's files and, with `names`, of their names, which may state a sequence or numbering."""
    if isinstance(source, Series):
        files = list(dict.fromkeys(frame.file for frame in source.frames))
    else:
        entries = [
            [*iter_files(path)] if path.is_dir() else [path, *list_data_files(path)] for path in to_paths(source)
        ]
        files = [DicomFile(path) for paths in entries for path in paths]
    digest = hashlib.sha256()
    with Opener() as opener:
        for file in files:
            digest.update(os.fsencode(file.full_path.name) * names)
            digest.update(opener.compute_digest(file))
    return digest.digest()
