"""The CSV tables of an output directory, and how one is replaced without losing what a user wrote into it."""

import csv
import hashlib
import io
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from charset_normalizer import from_bytes

from medseg_networks.errors import MedsegError
from medseg_networks.io.tables import format_csv
from medseg_networks.results.records import Row
from medseg_networks.utils.files import write_file

logger = logging.getLogger(__name__)

MAX_CELL_LENGTH = 2**31 - 1  # A slide's run-length encoding takes megabytes.


@dataclass(frozen=True)
class Table:
    """The format of one table.

    Attributes:
        name: the file's name.
        key_columns: the columns that identify a row.
        first_columns: the columns that every release has written. A file that lacks one is not this table.
        later_columns: the remaining columns.
    """

    name: str
    key_columns: tuple[str, ...]
    first_columns: tuple[str, ...]
    later_columns: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return self.first_columns + self.later_columns


CASES = Table(
    "cases.csv",
    ("id",),
    ("case", "status", "reason", "flags", "confidence", "bundle", "bundle_version", "input", "mask", "id"),
    (
        "modality",
        "shape",
        "spacing_mm",
        "frames",
        "study_uid",
        "series_uid",
        "series_number",
        "domain_distance",
        "repairs",
    ),
)
VOLUMES = Table(
    "volumes.csv",
    ("case", "frame", "structure"),
    ("case", "frame", "structure", "voxels", "volume_ml", "area_mm2"),
    ("status", "confidence", "mean_intensity", "std_intensity", "bundle"),
)
CARDIAC = Table(
    "cardiac.csv",
    ("case",),
    (
        *("case", "end_diastole", "end_systole", "lv_edv_ml", "lv_esv_ml", "lv_ef_percent"),
        *("rv_edv_ml", "rv_esv_ml", "rv_ef_percent", "myocardial_mass_g"),
    ),
    ("confidence", "bundle"),
)
SLIDES = Table(
    "slides.csv",
    ("case", "structure"),
    ("case", "structure", "count", "mean_area_um2", "tissue_mm2", "count_per_mm2"),
    ("confidence", "bundle"),
)
OBJECTS = Table(
    "objects.csv",
    ("case", "structure", "x", "y"),
    ("case", "structure", "number", "area_um2", "x", "y"),
    ("status", "confidence"),
)
RLE = Table("rle.csv", ("id",), ("id", "predicted"))

Cells = list[list[str]]  # The header, then the rows.


def _decode_text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:  # A spreadsheet has saved the file in a legacy encoding.
        return str(from_bytes(content).best() or "")


def _parse_cells(text: str, table: Table) -> Cells | None:
    """Return the cells of a CSV text, with any delimiter that spreadsheets use, or None if it is not `table`."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        header = next(rows, [])
        if set(header) >= set(table.first_columns):
            cells = [header, *(row for row in rows if any(row))]
            width = max(map(len, cells))
            return [row + [""] * (width - len(row)) for row in cells]
    return None


def read_cells(directory: Path, table: Table) -> Cells | None:
    """Return the cells of a table's file, or None if there is no such file.

    Raises:
        MedsegError: if a file of that name is not this table.
    """
    path = directory / table.name
    if not path.exists():
        return None
    cells = _parse_cells(_decode_text(path.read_bytes()), table)
    if cells is None:
        raise MedsegError(
            f"{table.name}: exists in the output directory and lacks the columns {', '.join(table.first_columns)}; "
            "move it, or use another output directory"
        )
    return cells


def _select_columns(cells: Cells, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each row's cells in those of `columns` that the table has."""
    indices = [cells[0].index(column) for column in columns if column in cells[0]]
    return [tuple(row[index] for index in indices) for row in cells[1:]]


def _hash_generated_cells(cells: Cells, table: Table) -> str:
    return hashlib.sha256(json.dumps(sorted(_select_columns(cells, table.columns))).encode()).hexdigest()


def _contains_rows(cells: Cells, previous: Cells, table: Table) -> bool:
    """Return whether `cells` has every generated row of `previous`. Earlier releases wrote 0.0 for a missing size."""
    columns = [column for column in table.columns if column in previous[0]]
    new_rows, previous_rows = (
        {tuple("" if cell == "0.0" else cell for cell in row) for row in _select_columns(content, columns)}
        for content in (cells, previous)
    )
    return previous_rows <= new_rows


def _copy_user_columns(previous: Cells, cells: Cells, table: Table) -> bool:
    """Append the columns that a user added in `previous` to `cells`. Return whether every value found its row."""
    indices = [index for index, column in enumerate(previous[0]) if column not in table.columns]
    keys = _select_columns(previous, table.key_columns)
    values = {key: [row[index] for index in indices] for key, row in zip(keys, previous[1:], strict=True)}
    new_keys = _select_columns(cells, table.key_columns)
    cells[0] += [previous[0][index] for index in indices]
    for key, row in zip(new_keys, cells[1:], strict=True):
        row += values.pop(key, [""] * len(indices))
    return not any(map(any, values.values()))


def _write_backup(path: Path) -> None:
    backups = (path.with_suffix(f".backup-{number}.csv") for number in count(1))
    backup = next(backup for backup in backups if not backup.exists())
    write_file(backup, path.read_bytes())
    logger.warning("%s may have been edited; its previous content is kept as %s", path.name, backup.name)


def write_table(directory: Path, table: Table, rows: Sequence[Row], previous_digest: str | None) -> str:
    """Replace a table's file. Columns that a user added stay; if any other edit would be lost, a backup is kept.

    Args:
        directory: the output directory.
        table: the table's format.
        rows: its new rows.
        previous_digest: what this function returned when it last wrote the file.

    Returns:
        A digest of the generated cells.
    """
    text = format_csv(table.columns, rows).encode(errors="replace").decode()
    cells = _parse_cells(text, table)
    assert cells is not None
    digest = _hash_generated_cells(cells, table)
    if previous := read_cells(directory, table):
        has_all_values = _copy_user_columns(previous, cells, table)
        is_unedited = _hash_generated_cells(previous, table) == previous_digest
        if not has_all_values or not (is_unedited or _contains_rows(cells, previous, table)):
            _write_backup(directory / table.name)
        buffer = io.StringIO()
        csv.writer(buffer).writerows(cells)
        text = buffer.getvalue()
    write_file(directory / table.name, text.encode())
    return digest
