"""Comparing the names of structures."""

import re
import unicodedata
from collections.abc import Iterable

BACKGROUND_NAME = "background"
IGNORE_NAME = "ignore"
PLACEHOLDER_NAME = re.compile(r"(segment|label|mask)[ _]?\d+", re.IGNORECASE)


def normalize_name(name: str) -> str:
    """Return a key that is equal for `Left Kidney`, `kidney_left` and `kidneyLeft`.

    Letter case, separators and the order of the words are ignored. The order of numbers is not.
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", name)).casefold()
    words = re.findall(r"[^\W\d_]+", text)
    return " ".join([*sorted(words), *re.findall(r"\d+|\+|-(?!\w)", text)])


def is_structure_name(name: str) -> bool:
    """Return whether `name` denotes a structure, and neither the background nor ignored voxels."""
    return normalize_name(name) not in ("", BACKGROUND_NAME, IGNORE_NAME)


def are_placeholders(names: Iterable[str]) -> bool:
    """Return whether all of the names only number their structures, as `Segment_1` and `label 2` do."""
    return all(PLACEHOLDER_NAME.fullmatch(name) for name in names)


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return the first spelling of each structure's name, in order."""
    spellings: dict[str, str] = {}
    for name in filter(is_structure_name, names):
        spellings.setdefault(normalize_name(name), name)
    return list(spellings.values())
