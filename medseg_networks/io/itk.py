"""Reading NRRD and MetaImage volumes with ITK."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io.itk_header import METAIMAGE_SUFFIXES, NRRD_SUFFIXES, TextHeader, read_text_header
from medseg_networks.io.payload import check_payload
from medseg_networks.io.volume import (
    LPS_TO_RAS,
    UNKNOWN_SPACING_NOTE,
    Volume,
    VoxelBuffer,
    check_affine,
    check_size,
    count_frames,
)

SUFFIXES = (*NRRD_SUFFIXES, *METAIMAGE_SUFFIXES)


def _check_data(reader: Any, header: TextHeader) -> None:
    """Reject a file with less data than it declares. ITK would allocate and fill all of the declared size first."""
    import SimpleITK

    check_size(header.path, (*reader.GetSize(), reader.GetNumberOfComponents()))
    bits = re.search(r"\d+", SimpleITK.GetPixelIDValueAsString(reader.GetPixelID()))
    value_bytes = int(bits[0]) // 8 if bits and not header.is_text else 1
    expected_bytes = prod(reader.GetSize()) * reader.GetNumberOfComponents() * value_bytes
    parts = [(file, 0) for file in header.data_files] or [(header.path, header.length)]
    if (stated := header.get_value("compresseddatasize")).isdecimal():
        check_payload(header.path, parts, int(stated), is_compressed=False)
    skips_bytes = header.get_value("byteskip") not in ("", "0")
    check_payload(header.path, parts, expected_bytes, header.is_compressed, force=skips_bytes)


@contextmanager
def open_itk_file(path: Path) -> Iterator[tuple[Any, TextHeader]]:
    """Yield a `SimpleITK.ImageFileReader` that has read the header, and the header's text. The size is verified."""
    import SimpleITK

    try:
        header = read_text_header(path)
        if not all(file.is_file() for file in header.data_files):
            raise MedsegError(f"{path}: a data file that its header names is missing; copy it beside the header")
        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO("NrrdImageIO" if header.is_nrrd else "MetaImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        _check_data(reader, header)
        yield reader, header
    except (RuntimeError, OSError) as error:
        cause = getattr(error, "strerror", None) or format_error(error).rpartition("): ")[2]
        raise MedsegError(f"{path}: cannot be read ({cause}); copy or export it again") from error


def compute_affine(reader: Any, header: TextHeader) -> np.ndarray:
    """Return the map from indices to RAS mm. ITK ignores the header's units."""
    dimension = reader.GetDimension()
    axes = min(3, dimension)
    affine = np.eye(4)
    affine[:axes, :axes] = (np.reshape(reader.GetDirection(), (dimension, -1)) * reader.GetSpacing())[:axes, :axes]
    affine[:axes, 3] = reader.GetOrigin()[:axes]
    affine[:axes] *= header.get_unit_scales()[:axes, None]
    check_affine(header.path, affine)
    return LPS_TO_RAS @ affine


def read_geometry(path: Path) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the spatial shape and the affine."""
    with open_itk_file(path) as (reader, header):
        return (*reader.GetSize(), 1)[:3], compute_affine(reader, header)


def read_itk_volume(path: Path, channels: int = 1, cine: bool = False) -> Volume:
    """Read a file as `nifti.read_volume` does. 3D Slicer saves a cine's frames as the components of each voxel."""
    import SimpleITK

    with open_itk_file(path) as (reader, header):
        components = reader.GetNumberOfComponents()
        size = (*reader.GetSize(), 1)[: max(3, reader.GetDimension())]
        is_color = components in (3, 4) and reader.GetPixelID() == SimpleITK.sitkVectorUInt8 and channels == 1
        if is_color or "complex" in SimpleITK.GetPixelIDValueAsString(reader.GetPixelID()):
            raise MedsegError(f"{path}: holds colours or complex numbers; export the grey or magnitude image")
        frames = count_frames(path, (*size, components) if components > 1 else size, channels, cine)
        affine = compute_affine(reader, header)
        image = reader.Execute()
    stored = SimpleITK.GetArrayViewFromImage(image).reshape(*size[::-1], components)
    buffer = VoxelBuffer((*size[:3], channels * frames), stored.dtype)
    planes = (plane for component in np.moveaxis(stored, -1, 0) for plane in component.reshape(-1, *size[1::-1]))
    for index, plane in enumerate(planes):
        buffer.write_planes(index, plane.T[..., None])
    notes = [] if header.has_spacing else [UNKNOWN_SPACING_NOTE]
    if (header.get_unit_scales() != 1).any():
        notes.append("its spacing is converted to mm")
    return Volume(
        buffer.voxels, affine, path, header.has_spacing, frames, notes=tuple(notes), oriented=header.has_orientation
    )
