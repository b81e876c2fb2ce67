"""Decoding a series into a volume."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pydicom
from pydicom import Dataset

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.files import DicomFile, Opener, count_pixel_bytes, describe_read_error
from medseg_networks.io.dicom.frames import Frame, get_tissue_regions
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.volume import LUMA, Volume, VoxelBuffer

JPEG_FRAME_MARKER = re.compile(rb"\xff[\xc0-\xc3\xc5-\xc7\xc9-\xcb\xcd-\xcf\xf7]")
JPEG_2000_START = b"\xff\x4f\xff\x51"


def _read_codestream_size(codestream: bytes) -> tuple[int, int] | None:
    """Return the (columns, rows) that a JPEG, JPEG-LS or JPEG 2000 codestream declares."""
    if codestream.startswith(b"\xff\xd8"):
        offset = 2
        while codestream[offset] == 0xFF:
            if JPEG_FRAME_MARKER.match(codestream, offset):
                rows, columns = struct.unpack_from(">HH", codestream, offset + 5)
                return columns, rows
            is_padding = codestream[offset + 1] == 0xFF
            offset += 1 if is_padding else 2 + struct.unpack_from(">H", codestream, offset + 2)[0]
    elif (offset := codestream.find(JPEG_2000_START)) >= 0:
        right, bottom, left, top = struct.unpack_from(">4L", codestream, offset + 8)
        return right - left, bottom - top
    return None


def _check_pixel_data(dataset: Dataset) -> None:
    """Reject pixel data that cannot be decoded or is not of the header's size, before a decoder allocates for it."""
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        pydicom.pixels.get_decoder(syntax)
    except NotImplementedError:
        raise MedsegError("its compression is not supported") from None
    if not syntax.is_encapsulated:
        is_subsampled = dataset.PhotometricInterpretation == "YBR_FULL_422"
        if len(dataset.PixelData) < count_pixel_bytes(dataset) * (2 / 3 if is_subsampled else 1) - 1:
            raise MedsegError("it is truncated")
        return
    expected_count = int(dataset.get("NumberOfFrames") or 1)
    frame_count = 0
    for codestream in pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=expected_count):
        frame_count += 1
        size = None if syntax == pydicom.uid.RLELossless else _read_codestream_size(codestream)
        if size and size[0] * size[1] != dataset.Columns * dataset.Rows:
            raise MedsegError("its compressed image is not of the size that its header declares")
    if frame_count < expected_count:
        raise MedsegError("it is truncated")


def _apply_modality_lut(pixels: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Look up stored values. pydicom's own function overflows for signed ones."""
    table = dataset.ModalityLUTSequence[0]
    _, first_value, bits = table.LUTDescriptor
    if dataset.PixelRepresentation and first_value >= 2**15:  # written as unsigned
        first_value -= 2**16
    if isinstance(table.LUTData, bytes):
        is_packed = bits <= 8 and len(table.LUTData) == table.LUTDescriptor[0]
        byte_order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        entries = np.frombuffer(table.LUTData, "u1" if is_packed else f"{byte_order}u2")
    else:
        entries = np.atleast_1d(table.LUTData)
    return entries.take(pixels.astype(np.int64) - first_value, mode="clip")


def _convert_to_grey(pixels: np.ndarray, dataset: Dataset, frame: Frame) -> np.ndarray:
    """Return the modality's values. pydicom has converted YBR to RGB. A CT is in HU however it is to be displayed."""
    photometric = dataset.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        pixels = pydicom.pixels.apply_color_lut(pixels, dataset)
    if pixels.ndim == 3:
        pixels = (pixels[..., :3] @ LUMA).round()
    elif dataset.get("ModalityLUTSequence"):
        pixels = _apply_modality_lut(pixels, dataset)
        if photometric == "MONOCHROME1" and frame.modality != "CT":
            pixels = 2 ** dataset.ModalityLUTSequence[0].LUTDescriptor[2] - 1 - pixels.astype(np.float32)
        return pixels
    elif photometric == "MONOCHROME1" and frame.modality != "CT":
        pixels = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - pixels.astype(np.float32)
    if regions := get_tissue_regions(dataset):
        is_tissue = np.zeros(pixels.shape, bool)
        for region in regions:
            rows = slice(region.RegionLocationMinY0, region.RegionLocationMaxY1 + 1)
            is_tissue[rows, region.RegionLocationMinX0 : region.RegionLocationMaxX1 + 1] = True
        pixels = pixels * is_tissue
    slope, intercept = frame.rescale
    return pixels if (slope, intercept) == (1, 0) else pixels * np.float32(slope) + np.float32(intercept)


def _iter_pixels(series: Series, file: DicomFile, frames: Sequence[Frame], opener: Opener) -> Iterator[np.ndarray]:
    try:
        dataset = opener.read(file, pixels=True)
        _check_pixel_data(dataset)
        decoded = pydicom.pixels.iter_pixels(dataset, indices=[max(0, frame.number - 1) for frame in frames])
        for frame, pixels in zip(frames, decoded, strict=True):
            yield _convert_to_grey(pixels, dataset, frame)
    except Exception as error:  # Each decoder has its own exceptions.
        is_decoder_error = isinstance(error, RuntimeError | NotImplementedError)
        cause = "it is damaged, or its compression is not supported" if is_decoder_error else describe_read_error(error)
        raise MedsegError(
            f"{series}: the pixels of instance {frames[0].instance_number} cannot be read ({cause}); export it again"
        ) from None


def read_series(series: Series) -> Volume:
    """Return the values (columns, rows, planes) of `series`, with its phases as a fourth axis if there are several."""
    planes: dict[DicomFile, dict[Frame, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, copies in enumerate(copies for phase in series.phases for copies in phase):
        for frame in copies:
            planes[frame.file][frame].append(index)
    phase_count = len(series.phases)
    buffer = VoxelBuffer((*series.shape, phase_count))
    filled: set[int] = set()
    duplicate_count = 0
    with Opener() as opener:
        for file, frames in planes.items():
            decoded = _iter_pixels(series, file, list(frames), opener)
            for (frame, indices), pixels in zip(frames.items(), decoded, strict=True):
                if indices[0] not in filled:
                    for index in indices:
                        buffer.write_planes(index, pixels.T[..., None])
                    filled.add(indices[0])
                elif np.array_equal(buffer.planes[..., indices[0]], pixels.T):
                    duplicate_count += 1
                else:
                    raise MedsegError(
                        f"{series}: instance {frame.instance_number} and another image have the same position and "
                        "time but differ; remove the one that does not belong"
                    )
    notes = (
        *series.notes,
        *([f"{duplicate_count} identical copies of slices are left out"] if duplicate_count else []),
    )
    modality = series.first.modality
    return Volume(
        buffer.voxels,
        series.affine,
        series.name,
        measured=series.measured,
        frames=phase_count,
        modality=modality,
        notes=notes,
        is_2d_image=modality == "US",
    )
