"""Verifying that a file holds as many bytes as its header declares, before memory is allocated for them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from isal import isal_zlib
from isal.igzip_lib import IsalError

from medseg_networks.errors import MedsegError

CHUNK_BYTES = 2**20
MAX_SURPLUS_BYTES = 2**26  # What a file may hold besides its voxels: its header, extensions or padding.
TRUSTED_BYTES = 2**25  # A smaller declared size, or a lower ratio to the file's size, is safe to allocate unverified.
TRUSTED_RATIO = 8
ZLIB_OR_GZIP = 32 + 15  # the window bits that select the container by its header


def _iter_inflated_sizes(path: Path, offset: int) -> Iterator[int]:
    """Yield the length of each chunk that the zlib stream or the gzip members at `offset` expand to."""
    inflater = isal_zlib.decompressobj(ZLIB_OR_GZIP)
    with path.open("rb") as file:
        file.seek(offset)
        data = b""
        while True:
            data = data or file.read(CHUNK_BYTES)
            chunk = inflater.decompress(data, CHUNK_BYTES)
            yield len(chunk)
            if inflater.eof:
                data = inflater.unused_data + file.read(2)
                if not data.startswith(b"\x1f\x8b"):
                    return
                inflater = isal_zlib.decompressobj(ZLIB_OR_GZIP)
            elif not data and not chunk:
                return
            else:
                data = inflater.unconsumed_tail


def count_payload_bytes(path: Path, offset: int, is_compressed: bool, limit: int) -> int:
    """Return the decompressed size of the file from `offset` on. Counting stops once it exceeds `limit`."""
    if not is_compressed:
        return path.stat().st_size - offset
    total = 0
    with suppress(IsalError):  # type: ignore[arg-type]  # The bytes before any damage are all that the file holds.
        for size in _iter_inflated_sizes(path, offset):
            total += size
            if total > limit:
                break
    return total


def check_payload(
    source: Path, parts: list[tuple[Path, int]], expected_bytes: int, is_compressed: bool, force: bool = False
) -> None:
    """Reject a scan whose data is shorter than its header declares.

    Args:
        source: the scan's file.
        parts: the path of each file with its voxels, and the offset at which they begin.
        expected_bytes: the size that the header declares.
        is_compressed: whether the parts are zlib or gzip streams. They are counted only if the size is suspicious.
        force: whether to count them in any case, because the reader would expand all of them.
    """
    stored_bytes = sum(path.stat().st_size for path, _ in parts)
    if is_compressed and not force and expected_bytes <= max(TRUSTED_BYTES, TRUSTED_RATIO * stored_bytes):
        return
    limit = expected_bytes + MAX_SURPLUS_BYTES
    actual_bytes = sum(count_payload_bytes(path, offset, is_compressed, limit) for path, offset in parts)
    if actual_bytes < expected_bytes:
        raise MedsegError(
            f"{source}: cannot be read (it is truncated: its header declares {expected_bytes:,} bytes, but it holds "
            f"{actual_bytes:,}); copy or export it again"
        )
    if is_compressed and actual_bytes > limit:
        raise MedsegError(
            f"{source}: holds far more than the {expected_bytes:,} bytes that it declares; export it again"
        )
