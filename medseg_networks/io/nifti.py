"""Reading NIfTI volumes, and writing masks that lie exactly on them."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import HeaderDataError, SpatialImage

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io.payload import MAX_SURPLUS_BYTES, check_payload
from medseg_networks.io.volume import (
    Volume,
    VoxelBuffer,
    check_affine,
    check_image_size,
    check_size,
    count_frames,
    from_array,
)

Header = nib.Nifti1Header

SUFFIXES = (".nii.gz", ".nii")
SLAB_VOXELS = 2**22
MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI's spatial unit code: metre, micron
READ_ERRORS: tuple[Any, ...] = (OSError, ValueError, EOFError, OverflowError, zlib.error, IsalError, HeaderDataError)
FREE_TEXT_FIELDS = ("aux_file", "db_name", "intent_name")


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def _open_stream(path: Path, mode: str) -> Iterator[Any]:
    """ISA-L's gzip is several times as fast as nibabel's. A written gzip header gets no name and no time."""
    with (
        path.open(mode) as file,
        igzip.IGzipFile("", mode, fileobj=file, mtime=0) if _is_compressed(path) else file as stream,
    ):
        yield stream


@contextmanager
def _open_nifti(path: Path) -> Iterator[tuple[Header, Any]]:
    """Yield the header and the stream. Header extensions are not parsed: nibabel would allocate any declared size."""
    if not path.name.lower().endswith(SUFFIXES):
        raise MedsegError(f"{path}: only NIfTI volumes (.nii, .nii.gz) are read; convert it first")
    try:
        with _open_stream(path, "rb") as stream:
            block = stream.read(nib.Nifti2Header.sizeof_hdr)
            kinds = [kind for kind in (nib.Nifti1Header, nib.Nifti2Header) if kind.may_contain_header(block)]
            if not kinds:
                raise HeaderDataError("it has no NIfTI header")
            yield kinds[0](block[: kinds[0].sizeof_hdr]), stream
    except MedsegError:
        raise
    except READ_ERRORS as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else format_error(error)
        raise MedsegError(f"{path}: cannot be read as NIfTI ({cause}); copy or export it again") from error


def _read_voxels(path: Path, header: Header, stream: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return the scaled voxels as `shape` (X, Y, Z, volumes)."""
    dtype = header.get_data_dtype()
    if dtype.kind not in "uif":
        raise MedsegError(f"{path}: holds colours or complex numbers; export the grey or magnitude image")
    offset = header.get_data_offset() or header.single_vox_offset
    if offset > MAX_SURPLUS_BYTES:
        raise MedsegError(
            f"{path}: has {offset:,} bytes of header extensions, but the limit is {MAX_SURPLUS_BYTES:,}; remove them"
        )
    check_image_size(path, shape[:2])
    check_payload(path, [(path, 0)], offset + prod(shape) * dtype.itemsize, _is_compressed(path))
    slope, intercept = header.get_slope_inter()
    planes = ArrayProxy(stream, ((*shape[:2], prod(shape[2:])), dtype, offset, slope or 1, intercept or 0), mmap=False)
    buffer = VoxelBuffer(shape, dtype)
    step = max(1, SLAB_VOXELS // prod(shape[:2]))
    for start in range(0, planes.shape[2], step):  # Scaled all at once, a large scan would be held as float64.
        buffer.write_planes(start, planes[:, :, start : start + step])
    stream.read(1)  # gzip tests its checksum only at the end of the stream.
    return buffer.voxels


def read_volume(path: Path, channels: int = 1, cine: bool = False) -> Volume:
    """Read a NIfTI file, with its slope and intercept applied.

    Args:
        path: a slice, a 3D volume or a 4D file.
        channels: the number of channels that it must have.
        cine: whether a fourth axis may be time.
    """
    with _open_nifti(path) as (header, stream):
        shape = header.get_data_shape()
        frames = count_frames(path, shape, channels, cine)
        affine = _convert_affine(header.get_best_affine(), header, path)
        voxels = _read_voxels(path, header, stream, (*(*shape, 1, 1)[:3], channels * frames))
    notes = tuple(_collect_header_warnings(header, affine))
    return Volume(voxels, affine, path, frames=frames, notes=notes, oriented=_has_orientation(header))


def convert_nibabel_image(image: SpatialImage) -> Volume:
    """Convert an image in memory, and interpret its header as that of a file."""
    source = image.get_filename() or "the image"
    check_size(source, image.shape)
    if image.affine is None:
        raise MedsegError(f"{source}: has no affine; create it with one")
    voxels = np.asanyarray(image.dataobj)
    if not isinstance(image, nib.Nifti1Pair):
        is_analyze = isinstance(image, nib.AnalyzeImage)  # The format has no orientation.
        return replace(from_array(voxels, image.affine), source=source, oriented=not is_analyze)
    affine = _convert_affine(image.affine, image.header, source)
    volume = from_array(voxels[..., 0] if voxels.shape[3:] == (1,) else voxels, affine)
    notes = tuple(_collect_header_warnings(image.header, affine))
    return replace(volume, source=source, notes=notes, oriented=_has_orientation(image.header))


def _has_orientation(header: Header) -> bool:
    return bool(header["sform_code"] or header["qform_code"])


def _convert_affine(stored: np.ndarray, header: Header, source: Path | str) -> np.ndarray:
    """Return the `stored` sform or qform in millimetres."""
    affine = np.array(stored, dtype=float)
    check_affine(source, affine)
    if np.allclose(nib.affines.voxel_sizes(affine), 1):  # The ACDC download has a unit sform and its spacing in pixdim.
        affine[:3, :3] *= np.where(header["pixdim"][1:4] > 0, header["pixdim"][1:4], 1)
    affine[:3] *= MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return affine


def _collect_header_warnings(header: Header, affine: np.ndarray) -> Iterator[str]:
    if header["sform_code"] and header["qform_code"] and np.linalg.det(affine) * header["pixdim"][0] < 0:
        yield "its qform and its sform are mirror images, so left and right are in doubt; the sform is used"
    if int(header["xyzt_units"]) % 8 in MILLIMETRES_PER_UNIT:
        yield "its spacing is converted to mm"


def read_signature(path: Path) -> str:
    """Return the header's description, in which a generated mask has its signature."""
    with _open_nifti(path) as (header, _):
        return header["descrip"].item().decode(errors="replace")


def read_extension_bytes(path: Path) -> bytes:
    """Return the bytes between the header and the voxels, up to the size limit of extensions."""
    with _open_nifti(path) as (header, stream):
        stream.seek(header.sizeof_hdr)
        return stream.read(max(0, min(header.get_data_offset(), MAX_SURPLUS_BYTES) - header.sizeof_hdr))


def copy_header(shape: tuple[int, ...], source: Path) -> Header:
    """Return the header of `source` for a mask of `shape` on its grid, without its free text and extensions."""
    with _open_nifti(source) as (header, _):
        scan_shape = header.get_data_shape()
    if prod(scan_shape[3:]) != prod(shape[3:]):  # several sequences, and one mask
        header.set_data_shape(scan_shape[:3])
    for field in set(FREE_TEXT_FIELDS) & set(header.keys()):
        header[field] = b""
    header["cal_min"] = header["cal_max"] = 0
    return header


def create_header(shape: tuple[int, ...], affine: np.ndarray) -> Header:
    """Return a header for `shape` and `affine`. A qform cannot hold a shear, so it is set only where there is none."""
    header = nib.Nifti1Image(np.broadcast_to(np.uint8(0), shape), affine).header
    header.set_sform(affine, "scanner")
    header.set_qform(affine, "scanner")
    if not np.allclose(header.get_qform(), affine, atol=1e-3):
        header["qform_code"] = 0
    header.set_xyzt_units("mm")
    return header


def write_nifti_mask(path: Path, mask: np.ndarray, header: Header, signature: str, slope: float = 1.0) -> None:
    """Write `mask` in the narrowest unsigned type that holds its values, which readers multiply by `slope`."""
    dtype = np.dtype(np.uint8) if mask.itemsize == 1 else np.min_scalar_type(int(mask.max()))
    header["descrip"] = signature.encode()
    header.set_data_dtype(dtype)
    kind = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    image = kind(mask.astype(dtype, copy=False).reshape(header.get_data_shape()), None, header)
    image.header.set_slope_inter(slope, 0)  # With a slope in the header, nibabel writes the values unscaled.
    with _open_stream(path, "wb") as file:
        image.to_stream(file)
