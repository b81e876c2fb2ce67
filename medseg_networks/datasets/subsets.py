"""The subsets of a data set, and the words by which lists and directories name them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.io.formats import to_paths

TRAINING = "training"
VALIDATION = "validation"
TEST = "test"
SUBSETS = (TRAINING, VALIDATION, TEST)  # from the least to the most strictly held out
SUBSET_WORDS = {
    TRAINING: "tr|train|training|trainval",
    VALIDATION: "va|val|valid|validate|validation|dev|tune|tuning",
    TEST: "te|ts|test|testing|holdout|heldout",
}
DIRECTORY_NAME = re.compile(
    r"(?:(?:instances|images|masks|labels|annotations)[ _-]?)?(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)"
    r"(?:[ _-]?(?:set|data|images|masks|labels|\d{4}))?",
    re.IGNORECASE,
)
DECATHLON_DIRECTORIES = {"labelsTs": TEST, "labelsVa": VALIDATION}


def select_strictest_subset(subsets: Iterable[str]) -> str:
    """Return the most strictly held out of `subsets`, or "" if all are ""."""
    return max(filter(None, subsets), key=SUBSETS.index, default="")


def parse_subset(text: str) -> str | None:
    """Return the subset that `text` names, as in "Val" or "internal test set". That is "" for no text, else None."""
    normalized = unicodedata.normalize("NFKC", text).casefold()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=h[oe]ld)[ _-](?=out)", "", normalized))
    named = (
        subset for subset, pattern in SUBSET_WORDS.items() for word in words if re.fullmatch(f"({pattern})(set)?", word)
    )
    return select_strictest_subset(named) or (None if text.strip() else "")


def _find_directory_subset(case: Case, root: Path) -> str:
    label = to_paths(case["label"])[0].relative_to(root)
    names = [*to_paths(case["image"])[0].relative_to(root).parts[:-1], *label.parts[:-1]]
    names += [label.stem] if label.suffix.lower() == ".json" else []
    matches = (DIRECTORY_NAME.fullmatch(name) for name in names)
    return select_strictest_subset(parse_subset(match[1]) or "" for match in matches if match)


def assign_directory_subsets(cases: Sequence[Case], root: Path) -> list[Case]:
    """Give the cases under `root` the subsets that their directories name, unless all are in the same one."""
    subsets = [_find_directory_subset(case, root) for case in cases]
    assigned = []
    for case, subset in zip(cases, subsets if len(set(subsets)) > 1 else [""] * len(cases), strict=True):
        decathlon = (DECATHLON_DIRECTORIES.get(part, "") for part in to_paths(case["label"])[0].parts)
        assigned.append(replace(case, subset=select_strictest_subset([case.subset, subset, *decathlon])))
    return assigned


def group_subsets_by_patient(cases: Iterable[Case]) -> dict[str, str]:
    """Return, for each patient, the strictest subset that any of their cases states, or ""."""
    subsets: dict[str, str] = {}
    for case in cases:
        subsets[case.patient] = select_strictest_subset([subsets.get(case.patient, ""), case.subset])
    return subsets
