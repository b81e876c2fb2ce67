"""The structures of a bundle, which are its labels and its regions, and the selection of some by name."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from medseg_networks.errors import MedsegError

Structures = dict[str, Sequence[int]]  # The labels that each structure consists of.
Regions = Mapping[str, Sequence[int]] | None
Selection = str | Sequence[str] | None


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def _find_structure(name: str, structures: Structures) -> str:
    if name in structures:
        return name
    matches = [known for known in structures if sorted(_split_words(known)) == sorted(_split_words(name))]
    if len(matches) != 1:
        raise MedsegError(f"structures must be among {', '.join(map(repr, structures))}, got {name!r}")
    return matches[0]


def list_structures(labels: Sequence[str], regions: Regions = None, selection: Selection = None) -> Structures:
    """Return a bundle's structures, or the selected ones, in the bundle's order.

    Args:
        labels: the name of each label, beginning with the background.
        regions: the labels of each named union of labels.
        selection: names, as a list or separated by commas. Letter case, word order and separators do not count, so
            "kidney_left" selects "left kidney". None selects all.

    Returns:
        The labels of each structure.
    """
    structures: Structures = {**{name: [label] for label, name in enumerate(labels) if label}, **(regions or {})}
    if selection is None:
        return structures
    names = selection.split(",") if isinstance(selection, str) else selection
    if not isinstance(names, list | tuple) or not names:
        raise MedsegError(f"structures must be a list of one or more names, got {selection!r}")
    selected = {_find_structure(str(name).strip(), structures) for name in names}
    return {name: values for name, values in structures.items() if name in selected}


def build_lookup_table(structures: Structures) -> np.ndarray:
    """Return a uint8 table that maps the labels of `structures` to themselves, and all other labels to 0."""
    table = np.zeros(256, np.uint8)
    labels = [label for values in structures.values() for label in values]
    table[labels] = labels
    return table


def get_file_stems(names: Sequence[str]) -> dict[str, str]:
    """Return a distinct, portable file stem for each structure, such as "left_kidney"."""
    stems = ["_".join(_split_words(name))[:80] for name in names]
    return {
        name: stem if stem and stems.count(stem) == 1 else f"{stem}-{number}"
        for number, (name, stem) in enumerate(zip(names, stems, strict=True), 1)
    }
