"""Writing reports into a directory that may contain other results or a user's files."""

from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path

from filelock import FileLock

from medseg_networks.rendering import GENERATOR_TAG
from medseg_networks.utils.files import translate_disk_errors, write_file

PREVIOUS_DIRECTORY = "previous"
LOCK_FILE = ".reports.lock"
HEAD_BYTES = 1024  # The generator tag and the title of a page lie within these.


def encode_text(text: str) -> bytes:
    """Return the bytes of a report. A file name that is not valid Unicode gets question marks."""
    return text.encode(errors="replace")


def is_generated_page(path: Path, title: str) -> bool:
    """Return whether `path` is a page with this `title` that medseg-networks rendered."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES).decode(errors="replace")
    return GENERATOR_TAG in head and f"<title>{title}</title>" in head


def select_page_name(directory: Path, title: str, alternative: str) -> str:
    """Return "report.html", or `alternative` if a page of another kind or a user's file has that name."""
    path = directory / "report.html"
    is_available = is_generated_page(path, title) if path.exists() else not (directory / alternative).exists()
    return path.name if is_available else alternative


def write_reports(directory: Path, create_texts: Callable[[], Mapping[str, str]]) -> list[str]:
    """Write text files, after moving the files that they would change to `previous/<time>/`.

    Args:
        directory: the output directory.
        create_texts: returns the text for each file name. It runs under the directory's lock, so what it has checked
            about existing files still holds when they are written.

    Returns:
        The file names.
    """
    with translate_disk_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / LOCK_FILE):
        contents = {directory / name: encode_text(text) for name, text in create_texts().items()}
        existing = {path: path.read_bytes() for path in contents if path.exists()}
        if any(content != contents[path] for path, content in existing.items()):
            backup_directory = directory / PREVIOUS_DIRECTORY / f"{datetime.now():%Y%m%d_%H%M%S_%f}"
            for path, content in existing.items():
                write_file(backup_directory / path.name, content)
            print(f"kept the earlier {', '.join(path.name for path in existing)} in {backup_directory}")
        for path, content in contents.items():
            write_file(path, content)
    return [path.name for path in contents]
