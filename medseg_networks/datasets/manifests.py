"""Lists of cases as CSV or JSON, and what a Decathlon or nnU-Net `dataset.json` states about its data."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from medseg_networks.datasets.case import Case, Entry
from medseg_networks.datasets.columns import Columns, find_columns, get_text, is_header, is_label_column
from medseg_networks.datasets.matching import strip_role
from medseg_networks.datasets.subsets import SUBSETS, TEST, parse_subset, select_strictest_subset
from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io.annotations.definition import LabelDeclaration
from medseg_networks.io.tables import read_table, read_text

__all__ = ["SUBSETS", "Manifest", "describe_missing_file", "is_manifest", "read_manifest"]

SUFFIXES = (".csv", ".tsv", ".txt", ".json")
UNSPLIT_KEYS = ("", "data", "cases", "items", "samples", "dataset", "rows", "files")


@dataclass
class Manifest:
    """The content of a list.

    Attributes:
        entries: its rows, without names. An empty cell among several channels is "".
        declaration: the labels that it names.
        channels: the names of the channels in their order, if it gives them.
        unused_columns: the columns that were not recognised.
    """

    entries: list[Case] = field(default_factory=list)
    declaration: LabelDeclaration = field(default_factory=LabelDeclaration)
    channels: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)


def is_manifest(path: Path) -> bool:
    """Return whether `path` is a file that may list cases."""
    return path.suffix.lower() in SUFFIXES and path.is_file()


def describe_missing_file(manifest: Path, path: Path) -> str:
    """Return the error for a listed `path` that does not exist."""
    hint = "" if str(path).isascii() else ", or save the list as UTF-8"
    return f"{manifest}: lists {path}, which does not exist; correct the path{hint}"


def _resolve_paths(row: Mapping[str, Any], columns: Sequence[str], root: Path) -> list[str]:
    cells = [row.get(column) for column in columns]
    texts = [get_text(item) for cell in cells for item in (cell if isinstance(cell, list) else [cell])]
    return [text and str(root / os.path.expanduser(text.replace("\\", "/"))) for text in texts]


def _to_entry(paths: list[str]) -> Entry | None:
    return None if not any(paths) else paths if len(paths) > 1 else paths[0]


def _split_names(cell: Any) -> tuple[str, ...]:
    items = cell if isinstance(cell, list) else re.split("[,;|]", get_text(cell))
    return tuple(filter(None, map(get_text, items)))


def _convert_row(row: Mapping[str, Any], columns: Columns, file: Path, root: Path) -> Case:
    labelled_columns = [column for column in columns.labels if row.get(column)]
    has_structure_columns = len(columns.labels) > 1
    return Case(
        image=_to_entry(_resolve_paths(row, columns.images, root)),
        label=_to_entry(list(filter(None, _resolve_paths(row, labelled_columns, root)))),
        patient=columns.get_patient(row),
        subset=columns.get_subset(row, file),
        file_structures=tuple(
            strip_role(name) for name in labelled_columns if has_structure_columns and get_text(row[name])
        ),
        labelled_structures=_split_names(row.get(columns.structures)),
        labelled_slices=";".join(_split_names(row.get(columns.slices))),
    )


def _convert_rows(rows: Sequence[Mapping[str, Any]], file: Path, root: Path) -> Manifest:
    columns = find_columns(rows, file, root)
    entries = [_convert_row(row, columns, file, root) for row in rows]
    return Manifest(entries, channels=columns.images if len(columns.images) > 1 else [], unused_columns=columns.unused)


def _parse_declaration(content: Mapping[str, Any]) -> LabelDeclaration:
    """The Decathlon has names by value. nnU-Net has values by name, and a list of values for a region."""
    listed = content.get("labels")
    if not isinstance(listed, Mapping):
        return LabelDeclaration()
    if all(key.isdecimal() and not isinstance(name, int | list) for key, name in listed.items()):
        return LabelDeclaration({int(value): str(name) for value, name in listed.items()})
    values = {name: tuple(map(int, value if isinstance(value, list) else [value])) for name, value in listed.items()}
    # A value belongs to the smallest region that contains it.
    by_size = sorted(values, key=lambda name: -len(values[name]))
    names = {value: name for name in by_size for value in values[name]}
    regions = {name: region for name, region in values.items() if name != "ignore" and any(region)}
    return LabelDeclaration(names, regions if any(len(region) > 1 for region in regions.values()) else {})


def _iter_json_rows(content: Mapping[str, Any], file: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each row with the subset that its key names."""
    for key, items in content.items():
        subset = "" if key.casefold() in UNSPLIT_KEYS else parse_subset(key)
        for item in items if isinstance(items, list) else ():
            row = {name.strip().lower(): cell for name, cell in item.items()} if isinstance(item, dict) else {}
            has_label = any(map(is_label_column, row))
            if subset is None and has_label and "image" in row:
                raise MedsegError(f"{file}: lists cases under {key}; write training, validation or test")
            if subset is not None and has_label:
                yield row, subset
            elif subset not in (None, TEST) and key.casefold() in ("", *SUBSETS, "train", "val"):
                raise ValueError("an entry has no label")  # Only a challenge's test cases have none.


def _read_json(file: Path, root: Path) -> Manifest:
    try:
        content = json.loads(read_text(file))
        content = {"": content} if isinstance(content, list) else content
        rows = list(_iter_json_rows(content, file))
        manifest = _convert_rows([row for row, _ in rows], file, root) if rows else Manifest()
        manifest.entries = [
            replace(entry, subset=select_strictest_subset([entry.subset, subset]))
            for entry, (_, subset) in zip(manifest.entries, rows, strict=True)
        ]
        manifest.declaration = _parse_declaration(content)
        if isinstance(channels := content.get("channel_names") or content.get("modality"), Mapping):
            manifest.channels = [str(channels[key]) for key in sorted(channels, key=int)]
        return manifest
    except MedsegError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise MedsegError(
            f'{file}: not a list of cases ({format_error(error)}); write {{"training": [{{"image": …, "label": …}}], '
            '"validation": […], "test": […]}'
        ) from error


def read_manifest(file: Path, root: Path | None = None) -> Manifest:
    """Read a list of cases.

    Args:
        file: a CSV or JSON file.
        root: the directory that its paths start from. By default it is the list's own.
    """
    if file.suffix.lower() == ".json":
        return _read_json(file, root or file.parent)
    return _convert_rows(read_table(file, is_header), file, root or file.parent)
