"""Selecting a slide's reader, and determining its resolution."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.raster import read_colours
from medseg_networks.io.slides.kaggle import get_kaggle_mpp
from medseg_networks.io.slides.names import PHOTO_SUFFIXES, TIFF_SUFFIXES, get_slide_name
from medseg_networks.io.slides.slide import RegionReader, Slide, from_pixels, remove_alpha
from medseg_networks.io.slides.tiff import open_tiff
from medseg_networks.io.slides.vendors import is_vendor_format, open_vendor_slide
from medseg_networks.io.tiff import open_complete_tiff

PLAUSIBLE_MPP = (0.05, 10.0)
MICRONS_PER_INCH = 25400

Mpp = float | Mapping[str, float] | None


def _is_plausible(mpp: object) -> bool:
    return isinstance(mpp, int | float) and not isinstance(mpp, bool) and PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]


def check_mpp(mpp: Mpp) -> None:
    """Reject an `mpp` option that is, or maps to, no plausible resolution."""
    for value in mpp.values() if isinstance(mpp, Mapping) else [] if mpp is None else [mpp]:
        if not _is_plausible(value):
            raise MedsegError(
                f"mpp must be from {PLAUSIBLE_MPP[0]} to {PLAUSIBLE_MPP[1]:g} µm per pixel, got {value!r}"
            )


def open_slide(path: Path) -> Slide:
    """Open a slide with the resolution that its file states, even an implausible one."""
    if not path.is_file():
        raise MedsegError(f"{path}: no such file; check the path")
    if path.name.lower().endswith(PHOTO_SUFFIXES):
        pixels, (x_dpi, y_dpi) = read_colours(path)
        mpp = (MICRONS_PER_INCH / y_dpi, MICRONS_PER_INCH / x_dpi) if x_dpi and y_dpi else None
        return from_pixels(remove_alpha(pixels), path, mpp)
    if not path.name.lower().endswith(TIFF_SUFFIXES):
        return open_vendor_slide(path)
    if not is_vendor_format(path):
        return open_tiff(path)
    with open_complete_tiff(path):
        return open_vendor_slide(path)


def resolve_mpp(slide: Slide, mpp: Mpp = None) -> Slide:
    """Return `slide` with a resolution: `mpp` or its entry for the slide's name, a Kaggle slide's, or the file's."""
    name = get_slide_name(Path(slide.source))
    stated = slide.mpp if all(map(_is_plausible, slide.mpp or [None])) else None
    if isinstance(mpp, Mapping):
        mpp = next((value for key, value in mpp.items() if name == str(key) or fnmatchcase(name, str(key))), None)
    if override := mpp or get_kaggle_mpp(name, slide.shape):
        notes = slide.notes
        if stated and not np.allclose(stated, override, rtol=0.02):
            notes += (f"it is read at {override:g} µm per pixel, though it states {stated[1]:.4g}",)
        return replace(slide, mpp=(override, override), notes=notes)
    if not stated:
        description = f"an implausible {slide.mpp[1]:.4g} µm per pixel" if slide.mpp else "no resolution"
        raise MedsegError(f"{slide.source}: states {description}; give its µm per pixel with --mpp")
    return slide


def pseudonymize_slide(slide: Slide, private_paths: PrivatePaths) -> Slide:
    """Return `slide` with a `source` that messages may show, and with the errors of its reads redacted."""
    levels = [replace(level, read=_redact_reads(level.read, private_paths)) for level in slide.levels]
    return replace(slide, source=private_paths.redact(str(slide.source)), levels=levels)


def _redact_reads(read: RegionReader, private_paths: PrivatePaths) -> RegionReader:
    def read_region(rows: slice, columns: slice) -> np.ndarray:
        with private_paths.redact_errors():
            return read(rows, columns)

    return read_region
