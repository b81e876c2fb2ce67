"""Reading DICOM files from disk or from a zip, with bounded memory. A zip is never unpacked."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import BytesIO
from math import prod
from pathlib import Path, PurePosixPath
from typing import IO, Self
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.tag import BaseTag
from pydicom.uid import DeflatedExplicitVRLittleEndian, ImplicitVRLittleEndian

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.privacy import suppress_pydicom_messages

MAX_MEMBER_BYTES = 2**32
MAX_COMPRESSED_HEADER_BYTES = 2**25  # after decompression
FIRST_READ_BYTES = 2**16
SMALL_FILE_BYTES = 2**21  # A smaller file is parsed in one pass.
PIXEL_MARGIN_BYTES = 2**20
PIXEL_DATA_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)


@dataclass(frozen=True)
class DicomFile:
    """The file at `path`, or its `member` if it is a zip."""

    path: Path
    member: str = ""

    @property
    def full_path(self) -> Path:
        """The path that the file would have if its zip were a directory."""
        return self.path / self.member.lstrip("/")


class Opener(ExitStack):
    """Opens DICOM files. Within its context, zips stay open and pydicom's messages are suppressed."""

    def __enter__(self) -> Self:
        self._archives: dict[Path, ZipFile] = {}
        self.enter_context(suppress_pydicom_messages())
        return self

    def _get_archive(self, path: Path) -> ZipFile:
        if path not in self._archives:
            self._archives[path] = self.enter_context(ZipFile(path))
        return self._archives[path]

    def iter_members(self, path: Path) -> Iterator[DicomFile]:
        """Yield the files in the zip at `path`, except hidden ones."""
        for member in self._get_archive(path).infolist():
            if member.file_size > MAX_MEMBER_BYTES:
                raise MedsegError(f"it holds a file of {member.file_size:,} bytes; the limit is {MAX_MEMBER_BYTES:,}")
            if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # zipfile expands the others without a bound.
                raise MedsegError("it is not compressed with deflate, so it must be unpacked")
            if not member.is_dir() and not PurePosixPath(member.filename).name.startswith("."):
                yield DicomFile(path, member.filename)

    def open(self, file: DicomFile) -> IO[bytes]:
        """Return the file's binary stream."""
        return self._get_archive(file.path).open(file.member) if file.member else file.path.open("rb")

    def compute_digest(self, file: DicomFile) -> bytes:
        """Return the SHA-256 digest of the file's content, or no bytes if it is unreadable. Its reader reports that."""
        with suppress(OSError, BadZipFile, zlib.error), self.open(file) as stream:
            return hashlib.file_digest(stream, "sha256").digest()  # type: ignore[call-overload]
        return b""

    def is_dicom(self, file: DicomFile) -> bool:
        """Test the content, as exports omit suffixes. Old files lack the marker and begin with group 8."""
        with self.open(file) as stream:
            start = stream.read(132)
        return start[128:] == b"DICM" or start[:4] in (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0")

    def read(self, file: DicomFile, pixels: bool = False) -> Dataset:
        """Return the file's header and, with `pixels`, its pixel data.

        pydicom allocates whatever length an element declares, and inflates a deflated file whole. So it is given only
        a prefix of the file, which is as long as the header or the header's image size requires.
        """
        if not hasattr(pydicom, "pixels"):
            raise MedsegError("DICOM needs pydicom 3, which MONAI Label rules out; convert the series to NIfTI")
        if pixels and (prefix := self._read_prefix(file, SMALL_FILE_BYTES)).is_complete:
            return prefix.parse_until(PIXEL_DATA_TAGS[-1] + 1)
        header, header_bytes = self._read_header(file)
        if not pixels:
            return header
        prefix = self._read_prefix(file, header_bytes + 2 * count_pixel_bytes(header) + PIXEL_MARGIN_BYTES)
        dataset = prefix.parse_until(PIXEL_DATA_TAGS[-1] + 1)
        if prefix.is_exhausted:
            raise MedsegError("it holds more pixel data than its header declares")
        return dataset

    def _read_header(self, file: DicomFile) -> tuple[Dataset, int]:
        """Return the header, and an upper bound of its length in bytes."""
        byte_count = FIRST_READ_BYTES
        while True:
            prefix = self._read_prefix(file, byte_count)
            try:
                header = prefix.parse_until(PIXEL_DATA_TAGS[0])
                if not prefix.is_exhausted:
                    return header, byte_count
            except Exception:
                if prefix.is_complete:
                    raise
            if (file.member or prefix.deflated_meta) and byte_count >= MAX_COMPRESSED_HEADER_BYTES:
                raise MedsegError(f"its header expands to more than the limit of {MAX_COMPRESSED_HEADER_BYTES:,} bytes")
            byte_count *= 8

    def _read_prefix(self, file: DicomFile, byte_count: int) -> "_Prefix":
        with self.open(file) as stream:
            data = _read_at_most(stream, byte_count)
        buffer = BytesIO(data)
        if DeflatedExplicitVRLittleEndian.encode() in data:
            read_preamble(buffer, force=True)
            meta = read_dataset(buffer, False, True, stop_when=lambda tag, *_: tag.group != 2)
            if meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
                inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(buffer.read(), byte_count)
                return _Prefix(inflated, max(len(data), len(inflated)) < byte_count, FileMetaDataset(meta))
        return _Prefix(data, len(data) < byte_count)


@dataclass
class _Prefix:
    """The first bytes of a file or, if it has a `deflated_meta`, of its inflated data set.

    Attributes:
        is_complete: whether the file ends within `data`.
        is_exhausted: whether the last `parse_until` needed more of the file than `data`.
    """

    data: bytes
    is_complete: bool
    deflated_meta: FileMetaDataset | None = None
    is_exhausted: bool = False

    def parse_until(self, stop_tag: int) -> Dataset:
        """Return the elements that precede `stop_tag`."""
        self.is_exhausted = not self.is_complete

        def is_stop_tag(tag: BaseTag, vr: str | None, length: int) -> bool:
            if int(tag) >= stop_tag or not tag:  # Tag 0 is padding.
                self.is_exhausted = False
                return True
            return False

        if self.deflated_meta:
            dataset = read_dataset(BytesIO(self.data), False, True, stop_when=is_stop_tag)
            dataset.file_meta = self.deflated_meta
        else:
            dataset = read_partial(BytesIO(self.data), is_stop_tag, force=True)
        dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian)
        return dataset


def _read_at_most(stream: IO[bytes], byte_count: int) -> bytes:
    """Read in chunks, because `stream.read(byte_count)` allocates `byte_count` bytes even for a shorter file."""
    buffer = BytesIO()
    while chunk := stream.read(min(byte_count - buffer.tell(), 2**22)):
        buffer.write(chunk)
    return buffer.getvalue()


def count_pixel_bytes(header: Dataset) -> int:
    """Return the size of the uncompressed pixel data that `header` declares."""
    keywords = ("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "BitsAllocated")
    return prod(int(header.get(keyword) or 1) for keyword in keywords) // 8


def describe_read_error(error: Exception) -> str:
    """Return the cause of a failure to read a DICOM file. A library's own text may quote a header value or a path."""
    if isinstance(error, MedsegError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return "out of memory" if isinstance(error, MemoryError) else "it is truncated or damaged"
