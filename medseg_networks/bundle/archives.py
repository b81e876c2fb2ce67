"""A bundle as the model zoo shares it: `<name>_v<version>.zip`, with one directory in it and a checksum beside it."""

import hashlib
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo
from zlib import error as ZlibError

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.utils.files import translate_disk_errors, write_file
from medseg_networks.utils.user_directories import create_cache_directory

MAX_BYTES = 2**32


def get_checksum_path(archive: Path) -> Path:
    return archive.with_name(f"{archive.name}.sha256")


def write_archive(path: Path, name: str, files: Mapping[str, bytes]) -> None:
    """Write a zip, and its checksum in the format of `sha256sum`. No time or owner is stored, so it is reproducible.

    Args:
        path: the zip to write.
        name: the name of its top-level directory.
        files: the contents, by their paths relative to that directory.
    """
    content = BytesIO()
    with ZipFile(content, "w") as archive:
        for relative_path in sorted(files):
            entry = ZipInfo(f"{name}/{relative_path}")
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, files[relative_path], ZIP_DEFLATED)
    write_file(path, content.getvalue())
    write_file(get_checksum_path(path), f"{hashlib.sha256(content.getvalue()).hexdigest()}  {path.name}\n".encode())


def _extract_archive(path: Path, destination: Path) -> None:
    destination.parent.mkdir(exist_ok=True)
    with ZipFile(path) as archive, TemporaryDirectory(dir=destination.parent) as scratch:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise MedsegError(f"{path}: unpacks to over {MAX_BYTES:,} bytes, so it is no bundle")
        if not any(name.endswith("/configs/inference.json") for name in archive.namelist()):
            raise MedsegError(f"{path}: has no directory with configs/inference.json, so it is no bundle")
        extracted = Path(scratch, "extracted")
        archive.extractall(extracted)
        if not destination.exists():  # Another process may have extracted it meanwhile.
            extracted.rename(destination)


def unpack_archive(path: Path) -> Path:
    """Extract a bundle into the user's cache, unless it is there already.

    Args:
        path: the zip. If there is a checksum file beside it, that must match.

    Returns:
        The bundle's directory.
    """
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    checksum_path = get_checksum_path(path)
    if checksum_path.is_file() and digest.encode() not in checksum_path.read_bytes().lower():
        raise MedsegError(f"{path}: does not have the checksum in {checksum_path.name}; copy both again")
    destination = create_cache_directory() / "bundles" / digest
    if not destination.exists():
        try:
            with translate_disk_errors(destination):
                _extract_archive(path, destination)
        except (BadZipFile, ZlibError) as error:
            raise MedsegError(f"{path}: cannot be unpacked ({format_error(error)}); copy it again") from error
    configs = list(destination.glob("*/configs/inference.json"))
    if len(configs) != 1:
        raise MedsegError(f"{path}: holds {len(configs)} bundles at its top level; unpack it, and give one directory")
    return configs[0].parents[1]
