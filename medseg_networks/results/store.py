"""The files of an output directory, and the locks under which processes share it.

<case>_seg.json                  the record of a segmented case
report_parts/<case>.json         its large table cells; the existence of this file lists the case in the store
report_parts/<case>.js           its preview images, which the report loads on demand
report_parts/.store/names.json   the id of the input that each case name is assigned to
report_parts/.store/tables.json  a digest of each table as it was last written
report_parts/.store/unsegmented/<id>.json   the record of a skipped or rejected input
report_parts/.store/writing/<id>            exists while a case's files may disagree with its record
report_parts/.store/locks/       the lock of the store, and one lock for each case
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from medseg_networks.io.masks import MASK_SUFFIX
from medseg_networks.results.records import Record, list_output_files
from medseg_networks.utils.files import write_file

PARTS_DIRECTORY = "report_parts"
RECORD_KEYS = {"case", "weights_sha256", "outputs"}


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if the file is missing or holds anything else."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def write_json(path: Path, content: object, indent: int | None = None, durable: bool = False) -> None:
    """Replace a JSON file atomically."""
    write_file(path, json.dumps(content, indent=indent).encode(), durable=durable)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ResultStore:
    """Reads and writes the records of one output directory.

    Args:
        directory: the output directory. It is created by the first write.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.parts_directory = directory / PARTS_DIRECTORY
        self.state_directory = self.parts_directory / ".store"

    def create_lock(self, name: str = "store") -> BaseFileLock:
        """Return the lock of the names and views or, given a case's id, of that case. Any thread may release it."""
        return FileLock(self.state_directory / "locks" / f"{name}.lock", thread_local=False)

    def get_record_path(self, name: str) -> Path:
        return self.directory / f"{name}{MASK_SUFFIX}.json"

    def get_part_path(self, name: str) -> Path:
        return self.parts_directory / f"{name}.json"

    def get_preview_path(self, name: str) -> Path:
        return self.parts_directory / f"{name}.js"

    def get_unsegmented_path(self, case_id: str) -> Path:
        return self.state_directory / "unsegmented" / f"{case_id}.json"

    def get_marker_path(self, case_id: str) -> Path:
        return self.state_directory / "writing" / case_id

    def read_names(self) -> dict[str, str]:
        """Return the id of the input that each case name is assigned to."""
        return read_json(self.state_directory / "names.json") or {}

    def write_names(self, names: dict[str, str]) -> None:
        write_json(self.state_directory / "names.json", names, indent=0, durable=True)

    def read_record(self, name: str) -> Record | None:
        """Return the record of the case with this name, or None if there is none."""
        record = read_json(self.get_record_path(name))
        return record if record and record.keys() >= RECORD_KEYS else None

    def write_record(self, record: Record) -> None:
        write_json(self.get_record_path(record["case"]), record, indent=2)

    def iter_records(self) -> Iterator[Record]:
        """Yield the record of each segmented case, whether or not its files are complete."""
        for path in sorted(self.parts_directory.rglob("*.json")):
            name = path.relative_to(self.parts_directory).as_posix().removesuffix(".json")
            if not path.is_relative_to(self.state_directory) and (record := self.read_record(name)):
                yield record

    def iter_unsegmented_records(self) -> Iterator[Record]:
        """Yield the record of each skipped or rejected input."""
        paths = sorted(self.state_directory.glob("unsegmented/[!.]*.json"))
        yield from filter(None, map(read_json, paths))

    def is_complete(self, record: Record) -> bool:
        """Return whether all files of a segmented case exist and none is being replaced."""
        paths = [self.get_part_path(record["case"]), *(self.directory / name for name in record["outputs"])]
        is_being_written = "id" in record and self.get_marker_path(record["id"]).exists()
        return all(path.exists() for path in paths) and not is_being_written

    def describe_file(self, name: str) -> dict[str, Any]:
        """Return the entry of an output file in a record's "files", by which a later edit is detected."""
        path = self.directory / name
        return {"sha256": compute_file_digest(path), "modified_ns": path.stat().st_mtime_ns}

    def find_edited_files(self, record: Record, trust_timestamps: bool = False) -> list[str]:
        """Return the output files of a case whose content has changed since they were written.

        Args:
            record: the record of a segmented case.
            trust_timestamps: whether to take a file with its recorded modification time as unchanged, unread.
        """
        edited = []
        for name, recorded in record.get("files", {}).items():
            path = self.directory / name
            if not path.exists() or (trust_timestamps and path.stat().st_mtime_ns == recorded["modified_ns"]):
                continue
            if compute_file_digest(path) != recorded["sha256"]:
                edited.append(name)
        return edited

    def remove_case(self, record: Record) -> None:
        """Delete a segmented case's output files, record and preview."""
        name = record["case"]
        for output in list_output_files(record):
            self.remove_output(output)
        for path in (self.get_record_path(name), self.get_part_path(name), self.get_preview_path(name)):
            path.unlink(missing_ok=True)

    def remove_output(self, name: str) -> None:
        """Delete a file that a record lists, unless its path leads out of the output directory."""
        if not Path(name).is_absolute() and ".." not in Path(name).parts:
            (self.directory / name).unlink(missing_ok=True)
