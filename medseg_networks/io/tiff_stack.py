"""Reading a multi-page TIFF as a volume, as ImageJ, OME-TIFF and tifffile write it."""

from functools import lru_cache
from math import prod
from pathlib import Path

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPageSeries

from medseg_networks.errors import MedsegError
from medseg_networks.io.diagnostics import capture_log_messages
from medseg_networks.io.tiff import SUFFIXES, open_complete_tiff, read_voxel_size
from medseg_networks.io.volume import (
    LPS_TO_RAS,
    UNKNOWN_SPACING_NOTE,
    Volume,
    VoxelBuffer,
    check_affine,
    check_image_size,
    check_size,
    count_frames,
)

DEPTH_AXES = "ZIQTC"  # tifffile's axes that can be a stack's depth, in order of preference. I and Q are unnamed.


def _find_depth_axis(series: TiffPageSeries) -> int | None:
    """Return the index of the axis that runs across slices. Up to four channels, or three tiled pages, are colours."""
    page = series.keyframe
    if page.samplesperpixel > 1 or series.is_pyramidal:
        return None
    for axis in DEPTH_AXES:
        size = series.shape[series.axes.index(axis)] if axis in series.axes else 1
        if size > (4 if axis == "C" else 1) and not (axis != "Z" and size == 3 and page.is_tiled):
            return series.axes.index(axis)
    return None


def _get_stack_series(tiff: TiffFile) -> list[TiffPageSeries]:
    """Return the series that form the stack: the first, or each of the equal planes that were written one by one."""
    first = tiff.series[0]
    are_planes = first.ndim == 2 and all((s.shape, s.dtype) == (first.shape, first.dtype) for s in tiff.series)
    return list(tiff.series) if are_planes else [first]


@lru_cache(2**16)
def _is_stack(path: Path, modified_ns: int, byte_count: int) -> bool:
    with capture_log_messages("tifffile"), TiffFile(path) as tiff:
        return len(_get_stack_series(tiff)) > 1 or _find_depth_axis(tiff.series[0]) is not None


def is_tiff_stack(path: Path) -> bool:
    """Return whether `path` is a readable TIFF with several grey pages of one size."""
    if not path.name.lower().endswith(SUFFIXES):
        return False
    try:
        status = path.stat()
        return _is_stack(path, status.st_mtime_ns, status.st_size)
    except Exception:  # A damaged file can raise any exception. Its reader reports it.
        return False


def _get_layout(stack: list[TiffPageSeries]) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the shape (X, Y, Z, …), and the index of each page among the volume's planes."""
    series = stack[0]
    leading = series.shape[:-2] if len(stack) == 1 else (len(stack),)
    depth_axis = _find_depth_axis(series) or 0
    others = [size for axis, size in enumerate(leading) if axis != depth_axis]
    indices = np.arange(prod(leading)).reshape(*others, leading[depth_axis])
    shape = (series.shape[-1], series.shape[-2], leading[depth_axis], *(size for size in others if size > 1))
    return shape, np.moveaxis(indices, -1, depth_axis).ravel()


def _read_affine(series: TiffPageSeries, path: Path) -> np.ndarray | None:
    sizes = read_voxel_size(series)
    if sizes is None or sizes[2] is None:
        return None
    check_affine(path, affine := LPS_TO_RAS @ np.diag([*np.array(sizes, float) / 1000, 1]))
    return affine


def read_geometry(path: Path) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the spatial shape and the affine."""
    with open_complete_tiff(path) as tiff:
        affine = _read_affine(tiff.series[0], path)
        return _get_layout(_get_stack_series(tiff))[0][:3], LPS_TO_RAS if affine is None else affine


def read_stack(path: Path, channels: int = 1, cine: bool = False) -> Volume:
    """Read a file as `nifti.read_volume` does. Its axes are columns, rows and pages, with no anatomical orientation."""
    with open_complete_tiff(path) as tiff:
        stack = _get_stack_series(tiff)
        series = stack[0]
        page = series.keyframe
        if series.dtype.kind not in "buif" or series.is_multifile:
            raise MedsegError(f"{path}: holds complex numbers, or is one of several files; export one grey stack")
        check_size(path, series.shape)
        shape, plane_indices = _get_layout(stack)
        frames = count_frames(path, shape, channels, cine)
        check_image_size(path, shape[:2])
        check_image_size(path, page.chunks)
        pages = [page for part in stack for page in part.pages if page is not None]
        is_paged = len(pages) == len(plane_indices)  # ImageJ describes only the first page of a very large stack.
        planes = (page.asarray() for page in pages) if is_paged else series.asarray().reshape(-1, *shape[1::-1])
        buffer = VoxelBuffer((*shape[:3], channels * frames), series.dtype)
        # ImageJ marks an inverted display so, without changing the values.
        is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and not tiff.is_imagej and series.dtype.kind == "u"
        for index, plane in zip(plane_indices.tolist(), planes, strict=True):
            values = plane.reshape(shape[1::-1]).T[..., None]
            buffer.write_planes(index, 2**page.bitspersample - 1 - values if is_inverted else values)
        affine = _read_affine(series, path)
    if affine is None:
        return Volume(buffer.voxels, LPS_TO_RAS, path, False, frames, notes=(UNKNOWN_SPACING_NOTE,), oriented=False)
    return Volume(buffer.voxels, affine, path, frames=frames, oriented=False)
