"""Matching scans with labels that may consist of one file for each structure.

Each convention names the structure in another part of a label's path. Removing that part gives the path that one label
map would have, which `match_labels` then matches. The convention that explains the most files applies to the data set.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from medseg_networks.datasets.matching import (
    LABEL_WORD,
    LAST_PART,
    MASK_NUMBER,
    SEPARATORS,
    Match,
    match_labels,
    strip_role,
    to_match_name,
)
from medseg_networks.datasets.subsets import DIRECTORY_NAME
from medseg_networks.io.formats import get_format, get_stem

Matching = tuple[list[Match], list[Path]]  # as `match_labels` returns
Convention = Callable[[Path, Path, Collection[str]], tuple[Path, str]]  # (label, root, case names) → (path, structure)


def get_case_stem(path: Path) -> str:
    """Return the name of a scan's or a label's file without its suffix."""
    return get_stem(path) if get_format(path) else re.sub(r"(?i)\.(dcm|zip|json)$", "", path.name)


def _split_file_name(label: Path, _root: Path, case_names: Collection[str]) -> tuple[Path, str]:
    """`p1/segmentations/liver.nii`, `labels/p1/liver.nii` or `p1/liver_mask.nii`."""
    name = strip_role(get_case_stem(label))
    return (label, "") if name.casefold() in case_names else (label.with_name("label"), name)


def _split_directory_name(label: Path, root: Path, _case_names: Collection[str]) -> tuple[Path, str]:
    """`labels/liver/p1.nii` or `liver_masks/p1.nii`."""
    parts = list(label.relative_to(root).parts)
    for index in reversed(range(len(parts) - 1)):
        if (name := strip_role(parts[index])) and not DIRECTORY_NAME.fullmatch(name):
            return root.joinpath(*parts[:index], "labels", *parts[index + 1 : -1], get_case_stem(label)), name
    return label, ""


def _split_name_suffix(label: Path, _root: Path, case_names: Collection[str]) -> tuple[Path, str]:
    """`labels/p1_liver.nii` or `p1_liver_mask.nii`."""
    stem = strip_role(get_case_stem(label))
    ends = [match.start() for match in re.finditer(f"[{SEPARATORS}]|$", stem)]
    end = next((end for end in reversed(ends) if stem[:end].casefold() in case_names), len(stem))
    name = stem[end:].strip(SEPARATORS)
    return (label.with_name(stem[:end]), name) if name else (label, "")


def _match_by_convention(
    images: Sequence[Path], labels: Sequence[Path], root: Path, convention: Convention
) -> Matching | None:
    """Return None unless a structure's name recurs, as otherwise the names are probably those of other cases."""
    stems = {to_match_name(get_case_stem(image)) for image in images}
    case_names = stems.union(parts[1] for stem in stems if (parts := LAST_PART.fullmatch(stem))) - {""}
    members = defaultdict(list)
    for label in labels:
        path, structure = convention(label, root, case_names)
        members[path].append((label, f"mask {structure}" if structure.isdecimal() else structure))
    matches, unmatched = match_labels(images, members, root, get_case_stem, channels=True)
    for match in matches:
        files = [member for path in match.labels for member in members[path]]
        match.labels = [label for label, _ in files]
        match.structures = [structure for _, structure in files] if all(structure for _, structure in files) else []
    counts = Counter(name.casefold() for match in matches if match.images for name in {*match.structures})
    if not counts or (max(counts.values()) < 2 and len(images) > 1):
        return None
    if len(counts) == 1:  # One file for each case is a label map, whatever its name.
        for match in matches:
            match.structures = []
    return matches, unmatched


def is_one_label(match: Match) -> bool:
    """Return whether the label files of `match` are parts of one label, and not alternative labels."""
    if match.structures:
        return len({name.casefold() for name in match.structures}) == len(match.structures)
    stems = [file.with_name(get_case_stem(file)) for file in match.labels]
    return (
        len(set(stems)) == len(stems) and len({stem.with_name(MASK_NUMBER.sub("", stem.name)) for stem in stems}) == 1
    )


def _score_matching(matching: Matching) -> tuple[int, int]:
    complete = [match for match in matching[0] if match.images and is_one_label(match)]
    return len(complete), sum(len(match.labels) for match in complete)


def _has_recurring_file_names(labels: Sequence[Path]) -> bool:
    """Return whether the labels have a few names, and only their directories mark them as labels."""
    stems = {get_case_stem(label) for label in labels}
    return 2 <= len(stems) < len(labels) and not any(map(LABEL_WORD.search, stems))


def match_label_files(images: Sequence[Path], labels: Sequence[Path], root: Path) -> Matching:
    """Return the matches of the `labels` under `root`, and the `images` that have no label."""
    plain = match_labels(images, labels, root, get_case_stem, channels=True)
    for match in plain[0]:
        numbers = [MASK_NUMBER.search(get_case_stem(label)) for label in match.labels]
        match.structures = [f"mask {number[1]}" for number in numbers if number] if all(numbers) else []
    prefers_file_names = _has_recurring_file_names(labels)
    if _score_matching(plain)[1] == len(labels) and not prefers_file_names:
        return plain
    by_file_name, *others = (
        _match_by_convention(images, labels, root, convention)
        for convention in (_split_file_name, _split_directory_name, _split_name_suffix)
    )
    candidates = [by_file_name, plain] if prefers_file_names else [plain, by_file_name]
    return max(filter(None, [*candidates, *others]), key=_score_matching)
