"""Deriving a data set's channels from the names of its files."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.matching import find_common_prefix
from medseg_networks.io.formats import get_format, get_stem, to_paths


def get_channel_names(images: Sequence[Path]) -> tuple[str, ...]:
    """Return what distinguishes the files of one scan: their names without the leading parts that all have."""
    stems = [get_stem(image) for image in images]
    return tuple(stem.removeprefix(find_common_prefix(stems)).lower() for stem in stems)


def infer_channels(cases: Sequence[Case]) -> tuple[str, ...]:
    """Return the endings that the files of most cases have. A single file has one only if it is `0000` or its name."""
    file_count, _ = Counter(len(to_paths(case["image"])) for case in cases).most_common(1)[0]
    scans = [to_paths(case["image"]) for case in cases if get_format(to_paths(case["image"])[0])]
    if file_count == 1:
        endings = Counter(re.sub(r".+_(?=0000$)", "", get_stem(paths[0])).lower() for paths in scans)
        return tuple(name for name, count in endings.items() if count == len(cases) and (count > 1 or name == "0000"))
    combinations = Counter(tuple(sorted(get_channel_names(paths))) for paths in scans if len(paths) == file_count)
    names, count = combinations.most_common(1)[0] if combinations else ((), 0)
    return names if count > len(cases) / 2 and len(set(names)) == file_count else ()
