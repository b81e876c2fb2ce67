"""The problems of a data set that show only when its cases are compared."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

from medseg_networks.datasets.layouts import get_layout
from medseg_networks.datasets.subsets import TRAINING, group_subsets_by_patient
from medseg_networks.io.formats import to_paths
from medseg_networks.planning.dataset_summary import DatasetSummary
from medseg_networks.planning.statistics import MAX_STRAY_VOXELS, CaseStatistics

MIN_CASES_FOR_RARITY = 10
MAX_LISTED_NAMES = 5
MAX_FOREGROUND_FRACTION = 0.75


def abbreviate_list(names: Sequence[str]) -> str:
    """Return the first few `names` as text, with the number of the others."""
    omitted = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + omitted


def _list_case_names(entries: Sequence[CaseStatistics]) -> str:
    return abbreviate_list([entry.case.name for entry in entries])


def _get_label_path(entry: CaseStatistics) -> Path:
    return to_paths(entry.case["label"])[0]


def _iter_structure_warnings(summary: DatasetSummary, index: int, name: str) -> Iterator[str]:
    present = [entry for entry in summary.statistics if index in entry.counts]
    if not present:
        yield f"{name}: occurs in no case, so it will never be found; label it, or leave it out"
    elif len(present) == 1 and len(summary.statistics) >= MIN_CASES_FOR_RARITY:
        yield f"{_get_label_path(present[0])}: is alone in having {name}; correct it if that is a mistake"
    elif len(present) <= len(summary.statistics) / 2 and all(
        entry.counts[index] <= MAX_STRAY_VOXELS for entry in present
    ):
        yield f"{_list_case_names(present)}: {name} has at most {MAX_STRAY_VOXELS} voxels; remove it if they are strays"
    if present and all(entry.counts[index] > MAX_FOREGROUND_FRACTION * prod(entry.shape) for entry in present):
        yield f"{name}: covers most of every scan; if it is the background, invert the masks"
    if present and (unlabelled := [entry for entry in summary.statistics if index in entry.unlabelled]):
        yield (
            f"{_list_case_names(unlabelled)}: {name} is not labelled, so these {len(unlabelled)} case(s) count in "
            "neither its loss nor its scores; if it is absent there, set the option missing_structures to background"
        )


def _iter_label_warnings(summary: DatasetSummary) -> Iterator[str]:
    entries = summary.statistics
    for index, name in summary.labels.items():
        yield from _iter_structure_warnings(summary, index, name)
    present = [name for index, name in summary.labels.items() if any(index in entry.counts for entry in entries)]
    if len(present) > 1 and all(len(entry.counts) < 2 for entry in entries):
        yield f"{summary.data}: no case has two of {abbreviate_list(present)}; if they are one structure, merge them"
    if empty := [entry for entry in entries if not entry.counts]:
        yield (
            f"{_list_case_names(empty)}: {len(empty)} label(s) are empty, and train the absence of every structure; "
            "remove any that are unfinished"
        )
    if sparse := [entry for entry in entries if entry.has_isolated_slices]:
        yield (
            f"{_list_case_names(sparse)}: only separate slices have structures, and the others are trained as "
            "background; if they are not labelled, give --labelled-slices nonempty"
        )
    limit = summary.compute_speck_limit()
    for entry in entries:
        if count := sum(area <= limit for area in entry.object_areas):
            yield f"{_get_label_path(entry)}: has {count} object(s) of at most {limit:.0f} pixels; remove any strays"


def _check_channels(summary: DatasetSummary) -> None:
    """A mask among the channels is an error if it reproduces the label, as the network would only learn to copy it."""
    names = list(get_layout(summary.layout).sequences)
    mask_counts = Counter(index for entry in summary.statistics for index in entry.mask_channels)
    for index, count in mask_counts.items():
        copies = [entry for entry in summary.statistics if entry.mask_channels.get(index)]
        advice = "name it as a label, such as X_mask, or move it out of the data"
        if len(copies) > len(summary.statistics) / 2:
            summary.errors.append(
                f"{_list_case_names(copies)}: the channel {names[index]} is a copy of the label; {advice}"
            )
        elif count > len(summary.statistics) / 2:
            summary.warnings.append(f"the channel {names[index]} looks like a mask; unless it is an input, {advice}")


def _check_duplicates(summary: DatasetSummary) -> None:
    cases_by_digest = defaultdict(list)
    for entry in summary.statistics:
        cases_by_digest[entry.digest].append(entry.case)
    for first, *others in cases_by_digest.values():
        for other in others:
            summary.duplicated_patients |= {first.patient, other.patient}
            message = f"{to_paths(other['image'])[0]}: is the same scan as {first.name}"
            subsets = {first.subset or TRAINING, other.subset or TRAINING}
            if len(subsets) > 1 and first.patient != other.patient:
                summary.errors.append(f"{message}, but they are in {' and '.join(sorted(subsets))}; remove one")
            else:
                summary.warnings.append(f"{message}; remove one")


def _iter_case_warnings(summary: DatasetSummary) -> Iterator[str]:
    subsets = group_subsets_by_patient(entry.case for entry in summary.statistics)
    moved = [
        entry
        for entry in summary.statistics
        if (entry.case.subset or TRAINING) != (subsets[entry.case.patient] or TRAINING)
    ]
    if moved:
        yield f"{_list_case_names(moved)}: the patient also has a held-out case, so these are held out with it"
    if 0 < len(unoriented := [entry for entry in summary.statistics if not entry.oriented]) < len(summary.statistics):
        yield f"{_list_case_names(unoriented)}: the header has no orientation, unlike the others; export them again"


def diagnose_dataset(summary: DatasetSummary) -> None:
    """Add to `summary` the errors and warnings that follow from its statistics."""
    if not summary.statistics:
        return
    if any(entry.counts for entry in summary.statistics):
        summary.warnings += _iter_label_warnings(summary)
    else:
        summary.errors.append(f"{summary.data}: every label is empty; check the labels")
    summary.warnings += _iter_case_warnings(summary)
    _check_channels(summary)
    _check_duplicates(summary)
