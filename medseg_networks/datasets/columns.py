"""Recognising the columns of a list of cases."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medseg_networks.datasets.matching import IMAGE_WORD, LABEL_WORD, strip_role
from medseg_networks.datasets.subsets import SUBSET_WORDS, parse_subset, select_strictest_subset
from medseg_networks.errors import MedsegError
from medseg_networks.io.formats import get_format

# These match a column's name without its spaces and punctuation.
PATIENT_COLUMN = re.compile(
    r"(anon(ymi[sz]ed)?|study|id)?(patient|subject|participant|donor|person|animal|pat|subj?)"
    r"(u?id|no|nr|num|number|name|code|key|identifier)?|pid|mrn"
)
SUBSET_COLUMN = re.compile(r".*(split|subset|partition)(name|type|id)?|set")
SUBSET_FLAG_COLUMN = re.compile(rf"(?:is|in|for)?({'|'.join(SUBSET_WORDS.values())})(set)?")
STRUCTURES_COLUMN = re.compile(r"(labell?ed|annotated)(structures|organs|classes)")
SLICES_COLUMN = re.compile(r"(labell?ed|annotated)slices")
PATH_SUFFIX = re.compile(r"(?<=[a-z])(file)?(path|file|name)s?$")
MISSING_VALUES = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-")
FALSE_VALUES = ("", "0", "0.0", "false", "no", "n", "f")

Row = Mapping[str, Any]


def get_text(cell: Any) -> str:
    """Return a cell as text, or "" if it marks a missing value. JSON's 7.0 is "7"."""
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
    return "" if text.casefold() in MISSING_VALUES else text


def is_label_column(name: str) -> bool:
    """Return whether a column's lower-case `name` has a word for a label, as "mask_path" and "maskfile" do."""
    return bool(LABEL_WORD.search(PATH_SUFFIX.sub("", name)))


def is_header(names: Sequence[str]) -> bool:
    """Return whether a row of a CSV file is its header."""
    return len(list(filter(None, names))) > 1 and any(is_label_column(name) and "." not in name for name in names)


def has_subset_column(names: Sequence[str]) -> bool:
    """Return whether a row of a CSV file is a header with a column such as "split"."""
    return len(names) > 1 and any(SUBSET_COLUMN.fullmatch(_compact_name(name)) for name in names)


def _compact_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


@dataclass(frozen=True)
class Columns:
    """The names of a list's columns, by their meaning. A column that the list lacks is "".

    Attributes:
        images: one for each channel.
        labels: one, or one for each structure.
        patients: in the order of preference.
        subsets: those whose cells name a subset.
        subset_flags: those that are named after a subset, and are true for its cases.
        structures, slices: those that declare what a case labels.
        unused: all others.
    """

    images: list[str]
    labels: list[str]
    patients: list[str]
    subsets: list[str]
    subset_flags: dict[str, str]
    structures: str
    slices: str
    unused: list[str]

    def get_patient(self, row: Row) -> str:
        """Return the patient that `row` states, or ""."""
        patient = next(filter(None, (get_text(row.get(column)) for column in self.patients)), "")
        return "" if patient.casefold() in ("unknown", "?") else patient

    def get_subset(self, row: Row, file: Path) -> str:
        """Return the strictest subset that `row` of the list `file` states, or ""."""
        subsets = []
        for column in self.subsets:
            if (subset := parse_subset(text := get_text(row.get(column)))) is None:
                raise MedsegError(f"{file}: the column {column} must be train, validation or test, got {text}")
            subsets.append(subset)
        for column, flagged_subset in self.subset_flags.items():
            if get_text(row.get(column)).casefold() not in FALSE_VALUES:
                subsets.append(flagged_subset)
        return select_strictest_subset(subsets)


def _list_cells(rows: Sequence[Row], column: str) -> list[str]:
    cells = (row.get(column) for row in rows)
    return [text for cell in cells for item in (cell if isinstance(cell, list) else [cell]) if (text := get_text(item))]


def _has_files(cells: Sequence[str], root: Path) -> bool:
    paths = (root / os.path.expanduser(cell.replace("\\", "/")) for cell in cells)
    return any(get_format(path) or os.path.isfile(path) for path in paths)


def _has_subset_names(cells: Sequence[str]) -> bool:
    """Return whether most cells are a subset's name, whatever the column is called."""
    names = [cell for cell in cells if re.fullmatch(r"[A-Za-z _-]{3,14}", cell) and parse_subset(cell)]
    is_abbreviated = {cell.casefold() for cell in cells} == {"tr", "te"}
    return len(names) > len(cells) / 2 or is_abbreviated


def find_columns(rows: Sequence[Row], file: Path, root: Path) -> Columns:
    """Recognise the columns of `rows` by their lower-case names and their cells.

    Args:
        rows: the rows of the list.
        file: the list, for errors.
        root: the directory that its paths start from.
    """
    header = list(dict.fromkeys(name for row in rows for name in row if name))
    cells = {name: _list_cells(rows, name) for name in header}

    def select_columns(pattern: re.Pattern[str]) -> list[str]:
        return [name for name in header if pattern.fullmatch(_compact_name(name))]

    patients = sorted(select_columns(PATIENT_COLUMN), key=lambda name: "name" in name)
    structures = select_columns(STRUCTURES_COLUMN)
    slices = select_columns(SLICES_COLUMN)
    others = [name for name in header if name not in (*patients, *structures, *slices)]
    subsets = [name for name in others if name in select_columns(SUBSET_COLUMN) or _has_subset_names(cells[name])]
    flags = {
        name: parse_subset(match[1]) or ""
        for name in others
        if (match := SUBSET_FLAG_COLUMN.fullmatch(_compact_name(name)))
        and {cell.casefold() for cell in cells[name]} <= {*FALSE_VALUES, "1", "1.0", "true", "yes", "y", "t", "x"}
    }
    others = [name for name in others if name not in (*subsets, *flags)]
    with_files = [name for name in others if _has_files(cells[name], root)]
    labels = [name for name in with_files if is_label_column(name)] or list(filter(is_label_column, others))
    others = [name for name in others if not is_label_column(name)]
    images = [name for name in others if name in with_files]
    images = images or [name for name in others if IMAGE_WORD.search(PATH_SUFFIX.sub("", name))]
    if not labels or not images or (len(labels) > 1 and not all(map(strip_role, labels))):
        raise MedsegError(
            f"{file}: needs a header with a column named image or one for each channel, and one named label or one for "
            f"each structure, such as liver_mask; it has {', '.join(header) or 'none'}"
        )
    used = {*images, *labels, *patients, *subsets, *flags, *structures[:1], *slices[:1]}
    unused = [name for name in header if name not in used]
    return Columns(images, labels, patients, subsets, flags, "".join(structures[:1]), "".join(slices[:1]), unused)
