"""Distinguishing labels from scans by the words in their paths, and finding which belong together."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from os.path import commonpath
from pathlib import Path

_LABEL = r"(?:label(?:map)?|mask|seg(?:mentation)?|annotation|gt|(?:ground[ _-]?)?truth)s?(?:Tr|Ts|Va)?"
_IMAGE = r"(?:image|img|imaging|volume|scan|slide|dicom)s?(?:Tr|Ts|Va)?"
SEPARATORS = " _.-"

Directory = tuple[str, ...]
Key = tuple[Directory | None, str | None]  # None stands for any directory, or any name.


def _compile_word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"[{SEPARATORS}]?(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


LABEL_WORD = _compile_word(_LABEL)
IMAGE_WORD = _compile_word(_IMAGE)
ROLE_WORD = _compile_word(f"{_LABEL}|{_IMAGE}")
LAST_PART = re.compile(rf"(.+)[{SEPARATORS}][^{SEPARATORS}]+")
MASK_NUMBER = re.compile(r"(?<=[^a-z]mask)_(\d)$", re.IGNORECASE)  # as BUSI names an image's second lesion
RULE_COUNT = 5


def strip_role(name: str) -> str:
    """Return `name` without the words that mark a scan or a label, such as `0001` for `img0001` and `label0001`."""
    return ROLE_WORD.sub("", name).strip(SEPARATORS)


def to_match_name(name: str) -> str:
    """Return the form in which the names of files and directories are compared."""
    return strip_role(name).casefold()


def find_common_prefix(names: Sequence[str]) -> str:
    """Return the leading parts that all of the `names` have, with the separator after them."""
    columns = takewhile(lambda characters: len(set(characters)) == 1, zip(*names, strict=False))
    return re.sub(rf"[^/{SEPARATORS}]+$", "", "".join(characters[0] for characters in columns))


def find_label_files(files: Sequence[Path]) -> set[Path]:
    """Return the `files` that are named as labels, or that are in a directory so named.

    A directory's name does not count if all the files are in it, or if it has labels by name, as `Dataset_with_GT`
    does. Where there are directories `images` and `labels`, a file's own name does not count.
    """
    if not files:
        return set()
    root = Path(commonpath([file.parent for file in files]))
    parents = {file: [root / part for part in file.relative_to(root).parents[:-1]] for file in files}
    has_label_directory = any(LABEL_WORD.fullmatch(parent.name) for chain in parents.values() for parent in chain)

    def is_in_image_directory(file: Path) -> bool:
        return has_label_directory and any(IMAGE_WORD.fullmatch(parent.name) for parent in parents[file])

    by_name = {file for file in files if LABEL_WORD.search(file.name) and not is_in_image_directory(file)}
    mixed = {parent for file in by_name for parent in parents[file] if not LABEL_WORD.fullmatch(parent.name)}

    def is_in_label_directory(file: Path) -> bool:
        nearest = next(
            (parent for parent in parents[file] if ROLE_WORD.search(parent.name) and parent not in mixed), None
        )
        return bool(nearest and LABEL_WORD.search(nearest.name))

    return by_name | set(filter(is_in_label_directory, files))


@dataclass
class Match:
    """The files of one case. `structures` has the structure of each label, if each is the mask of one."""

    labels: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    structures: list[str] = field(default_factory=list)


def _get_directory(file: Path, root: Path) -> Directory:
    return tuple(filter(None, map(to_match_name, file.parent.relative_to(root).parts)))


def _locate_case(directory: Directory, stem: str) -> tuple[Directory, str]:
    """A file that is named only `image` or `label` has the name of its directory."""
    name = to_match_name(stem)
    return (directory, name) if name or not directory else (directory[:-1], directory[-1])


def match_labels(
    images: Iterable[Path], labels: Iterable[Path], root: Path, get_stem: Callable[[Path], str], channels: bool
) -> tuple[list[Match], list[Path]]:
    """Find the images of each label.

    An image goes to the label of its name; else, as a channel, to that of its name less the last part; else to the only
    label of its directory. A label that has images by one rule takes none by a later one. A name in another directory
    counts if it is unique.

    Args:
        images, labels: files under `root`.
        root: the data set's directory.
        get_stem: returns a file's name without its suffix.
        channels: whether a scan may consist of several files.

    Returns:
        A match for each label or group of numbered masks, and the images that have no label.
    """
    matches: dict[tuple[Directory, str], Match] = {}
    index: dict[Key, list[Match]] = defaultdict(list)
    for label in labels:
        location = _locate_case(_get_directory(label, root), MASK_NUMBER.sub("", get_stem(label)))
        if location not in matches:
            matches[location] = Match()
            for key in (location, (None, location[1]), (_get_directory(label, root), None)):
                index[key].append(matches[location])
        matches[location].labels.append(label)

    def list_keys(image: Path) -> list[Key | None]:
        parent = _get_directory(image, root)
        directory, name = _locate_case(parent, get_stem(image))
        case = split[1] if channels and (split := LAST_PART.fullmatch(name)) else None
        ancestors = (parent[:depth] for depth in range(len(parent), 0, -1))
        labelled_ancestor = next((ancestor for ancestor in ancestors if (ancestor, None) in index), parent)
        by_case: list[Key | None] = [(directory, case), (None, case)] if case else [None, None]
        return [(directory, name), by_case[0], (None, name), by_case[1], (labelled_ancestor, None)]

    unmatched = {image: list_keys(image) for image in images}
    for rule in range(RULE_COUNT):
        candidates: dict[Key, list[Path]] = defaultdict(list)
        for image, keys in unmatched.items():
            if (rule_key := keys[rule]) and len(index.get(rule_key, ())) == 1 and not index[rule_key][0].images:
                candidates[rule_key].append(image)
        for candidate_key, files in candidates.items():
            if channels or len(files) == 1 or candidate_key[1] is not None:
                index[candidate_key][0].images += [image for image in files if unmatched.pop(image)]
    return list(matches.values()), list(unmatched)
