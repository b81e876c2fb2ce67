"""The vocabulary of a case's record, the JSON object from which every table and the report are derived."""

from typing import Any

Record = dict[str, Any]
Row = dict[str, Any]

# The status of a case.
SEGMENTED = "segmented"
SKIPPED = "skipped"
REJECTED = "rejected"

# The status of a structure.
OK = "ok"
TRUNCATED = "truncated"
NOT_FOUND = "not_found"

NOTHING_FOUND = "nothing was found in it"


def is_slide_record(record: Record) -> bool:
    """Return whether the record of a segmented case describes a slide, as opposed to a volume or a 2D image."""
    return "mpp" in record


def list_output_files(record: Record) -> list[str]:
    """Return every file of a segmented case, relative to the output directory. Earlier releases have no "files"."""
    return list(record.get("files") or record["outputs"])


def format_model(record: Record) -> str:
    """Return the name and version of the bundle that made a record."""
    return f"{record['bundle']} {record['bundle_version']}"
