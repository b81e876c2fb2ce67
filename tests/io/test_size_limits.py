"""Small files that declare or expand to gigabytes are rejected without allocating them."""

import gzip
import struct
import sys
import zipfile
import zlib
from io import BytesIO

import h5py
import nibabel as nib
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from tests import dicom
from tests.helpers import run_python

CHUNK = bytes(2**24)
CHUNK_COUNT = 120  # 1.9 GiB
MEMORY_CAP = 2**29  # above what the imports have taken
READ_UNDER_CAP = f"""
import resource, sys
from pathlib import Path
import psutil, SimpleITK
from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.discovery import discover_series
from medseg_networks.io.dicom.pixels import read_series
from medseg_networks.io.formats import get_format, read_scan

limit = psutil.Process().memory_info().data + {MEMORY_CAP}
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for path in map(Path, sys.argv[1:]):
    try:
        if get_format(path):
            read_scan(path)
        else:
            inventory = discover_series([path])
            if inventory.failed:
                raise MedsegError(str(inventory.failed[0]))
            read_series(inventory.scans[0])
        print("was read")
    except MedsegError as error:
        print(error)
"""


def deflate_with_zeros(prefix):
    """Return a raw deflate stream of `prefix` and 1.9 GiB of zeros. Flushed blocks are independent, so they repeat."""
    compressor = zlib.compressobj(wbits=-15)
    start, zeros = (compressor.compress(data) + compressor.flush(zlib.Z_FULL_FLUSH) for data in (prefix, CHUNK))
    return start + zeros * CHUNK_COUNT + compressor.flush()


def encode_dicom(file):
    file.save_as(buffer := BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def make_slice(**values):
    return dicom.copy_with_values(dicom.make_stack([0])[0], **values)


def make_deflated_dicom(tag):
    """Return a deflated file that ends in an element of 1.9 GiB."""
    file = make_slice()
    del file.PixelData
    file.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    content = encode_dicom(file)
    start = 144 + struct.unpack_from("<L", content, 140)[0]
    element = struct.pack("<HH2sxxL", *tag, b"OB", len(CHUNK) * CHUNK_COUNT)
    return content[:start] + deflate_with_zeros(zlib.decompress(content[start:], -15) + element)


def make_lying_codestream():
    file = make_slice()
    Image.new("L", (6, 4)).save(buffer := BytesIO(), "JPEG2000", no_jp2=True)
    codestream = bytearray(buffer.getvalue())
    struct.pack_into(">2L", codestream, 8, 40_000, 40_000)
    file.PixelData = encapsulate([bytes(codestream)])
    file["PixelData"].VR = "OB"
    file.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    return encode_dicom(file)


def make_nifti_header(shape, **fields):
    header = nib.Nifti1Header()
    header.set_data_dtype(np.int16)
    header.set_data_shape(shape)
    for name, value in {"vox_offset": 352, **fields}.items():
        header[name] = value
    return header.binaryblock


def make_zip(name, content, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := BytesIO(), "w", compression) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def make_npy_header(shape):
    np.lib.format.write_array_header_1_0(buffer := BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def make_sparse_hdf5():
    with h5py.File(buffer := BytesIO(), "w") as file:
        file.create_dataset("image", (1000, 1000, 1000), "f4", chunks=True)
    return buffer.getvalue()


def make_lying_tiff(page_count):
    tifffile.imwrite(buffer := BytesIO(), np.zeros((page_count, 8, 8), "u2"), compression="zlib", metadata=None)
    buffer.seek(0)
    with tifffile.TiffFile(buffer) as file:
        for page in file.pages:
            for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                page.tags[name].overwrite(20_000)
    return buffer.getvalue()


def make_bombs():
    """Return the content of each file, and a part of the expected message."""
    zeros = gzip.compress(CHUNK) * CHUNK_COUNT
    nrrd = "NRRD0004\ntype: short\ndimension: 3\nendian: little\nsizes: {}\nencoding: {}\n\n"
    large = "1024 1024 1023"
    metaimage = (
        f"NDims = 3\nDimSize = {large}\nElementType = MET_SHORT\nCompressedData = {{}}\nElementDataFile = LOCAL\n"
    )
    extension = struct.pack("<4B2L", 1, 0, 0, 0, len(CHUNK) * CHUNK_COUNT, 6)
    lying_element = struct.pack("<HH2sxxL", 0x0029, 0x1010, b"OB", 2**32 - 2)
    clip = dicom.make_image(np.zeros((4, 6), "u2"), "US", Rows=1000, Columns=1000, NumberOfFrames=1000)
    return {
        "gzip.nrrd": (nrrd.format(large, "gzip").encode() + gzip.compress(bytes(128)), "truncated"),
        "raw.nrrd": (nrrd.format(large, "raw").encode() + bytes(128), "truncated"),
        "text.nrrd": (nrrd.format(large, "ascii").encode() + b"1 2 3", "truncated"),
        "skip.nrrd": (nrrd.format("4 4 4\nbyte skip: -1", "gzip").encode() + zeros, "far more"),
        "zlib.mha": (metaimage.format(True).encode() + zlib.compress(bytes(128)), "truncated"),
        "raw.mha": (metaimage.format(False).encode() + bytes(128), "truncated"),
        "extension.nii.gz": (
            gzip.compress(make_nifti_header((4, 4, 4), vox_offset=2**31) + extension) + zeros,
            "limit",
        ),
        "short.nii.gz": (gzip.compress(make_nifti_header((1024, 1024, 1023)) + bytes(2**24)), "truncated"),
        "short.nii": (make_nifti_header((1024, 1024, 1023)) + bytes(128), "truncated"),
        "private.dcm": (make_deflated_dicom((0x0029, 0x1010)), "limit"),
        "pixels.dcm": (make_deflated_dicom((0x7FE0, 0x0010)), "more pixel data"),
        "wide.dcm": (encode_dicom(make_slice(Rows=30_000, Columns=30_000)), "limit"),
        "frames.dcm": (encode_dicom(clip), "truncated"),
        "length.dcm": (encode_dicom(make_slice()).partition(b"\xe0\x7f\x10\0")[0] + lying_element, "truncated"),
        "codestream.dcm": (make_lying_codestream(), "not of the size"),
        "bzip2.zip": (make_zip("a", CHUNK[:99], zipfile.ZIP_BZIP2), "must be unpacked"),
        "nested.zip": (make_zip("a", make_deflated_dicom((0x0029, 0x1010))), "limit"),
        "slice.npz": (make_zip("image.npy", make_npy_header((8000, 8000))), "more data than it holds"),
        "sparse.h5": (make_sparse_hdf5(), "more data than it holds"),
        "image.tif": (make_lying_tiff(1), "limit"),
        "stack.tif": (make_lying_tiff(2), "limit"),
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mapped memory only on Linux")
def test_every_kind_of_size_bomb_is_rejected_under_a_memory_cap(tmp_path):
    bombs = make_bombs()
    for name, (content, _) in bombs.items():
        (tmp_path / name).write_bytes(content)
    result = run_python("-c", READ_UNDER_CAP, *(tmp_path / name for name in bombs))
    assert result.returncode == 0, result.stderr
    messages = dict(zip(bombs, result.stdout.splitlines(), strict=True))
    assert not {name: message for name, message in messages.items() if bombs[name][1] not in message}
