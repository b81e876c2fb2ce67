"""CSV files: read as spreadsheets save them, and written so that users' text stays text."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from charset_normalizer import from_path

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # by precedence, as valid UTF-8 is usually valid Windows-1252 too
MAX_HEADER_LINE = 20
MAX_CELL_LENGTH = 2**31 - 1  # The runs of a slide take megabytes.


def _escape_formula(cell: Any) -> Any:
    """A spreadsheet would evaluate a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Return a header of `columns`, and those entries of each of the `rows`, as CSV."""
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_escape_formula(row.get(column)) for column in columns] for row in rows)])
    return text.getvalue()


def read_text(path: Path) -> str:
    """Decode a file in UTF-8, UTF-16 or Windows-1252. A file in none of them gives ""."""
    matches = from_path(path, cp_isolation=ENCODINGS, threshold=100, preemptive_behaviour=False)
    return str(min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=""))


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> list[dict[str, str]]:
    """Read the rows of a CSV file with any usual separator.

    Args:
        path: the file.
        is_header: recognises the header by its names in lower case. Lines above it are skipped.

    Returns:
        The rows that are not empty, by those names. A file without such a header has none.
    """
    lines = io.StringIO(read_text(path), newline="").readlines()
    csv.field_size_limit(MAX_CELL_LENGTH)
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        for separator in ",;\t|":
            rows = csv.reader(chain([line], lines[index + 1 :]), delimiter=separator, skipinitialspace=True)
            if is_header(header := [name.strip().lower() for name in next(rows)]):
                cells = ([cell.strip() for cell in row] for row in rows)
                return [dict(zip(header, chain(row, repeat("")), strict=False)) for row in cells if any(row)]
    return []
