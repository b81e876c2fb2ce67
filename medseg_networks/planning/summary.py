"""The text that `medseg check` prints."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import prod

import numpy as np

from medseg_networks.datasets.layouts import get_layout
from medseg_networks.datasets.subsets import SUBSETS, TRAINING, group_subsets_by_patient
from medseg_networks.planning.dataset_summary import DatasetSummary

VOLUME_DESCRIPTIONS = {"CT": "CT", "MR": "MR, or another scan with no absolute scale"}

Row = tuple[str, str]


def _format_range(rows: Iterable[Iterable[float]], unit: str = "") -> str:
    """Return the median of each column, and the range if they vary."""
    percentiles: np.ndarray = np.percentile([list(row) for row in rows], (0, 50, 100), axis=0)
    low, median, high = ("×".join(f"{value:.6g}" for value in row.round(3)) for row in percentiles)
    return f"{median}{unit}" + (f" (from {low} to {high})" if low != high else "")


def _iter_case_rows(summary: DatasetSummary) -> Iterator[Row]:
    cases = [entry.case for entry in summary.statistics]
    yield "cases", f"{len(cases)} of {len(summary.patients)} patient(s)"
    subsets = group_subsets_by_patient(cases)
    if any(subsets.values()):
        counts = Counter(subsets[case.patient] or TRAINING for case in cases)
        yield "split", ", ".join(f"{counts[subset]} {subset}" for subset in SUBSETS) + " case(s), as the data states"


def _iter_scan_rows(summary: DatasetSummary) -> Iterator[Row]:
    entries = summary.statistics
    kind = summary.kind
    layout = get_layout(summary.layout)
    axes = (2, 1) if kind.is_streamed else (1, 2, 0)[: kind.spatial_dims]  # horizontal, vertical, through the slices
    is_volume = kind.spatial_dims == 3
    yield "kind", VOLUME_DESCRIPTIONS.get(summary.modality, "CT with other channels") if is_volume else kind.name
    yield (
        "channels",
        ", ".join(layout.sequences) or ("red, green, blue" if layout.colour or kind.is_streamed else "one"),
    )
    yield "size", _format_range(np.take(entry.shape, axes) for entry in entries)
    if is_volume:
        yield "spacing", _format_range((np.take(entry.spacing, axes) for entry in entries), " mm")
    if kind.is_streamed:
        yield "resolution", _format_range((entry.spacing[2:] for entry in entries), " µm per pixel")
    else:
        lows, highs = np.array([entry.intensities for entry in entries]).T
        typical = f"{np.median(lows):.6g} to {np.median(highs):.6g}"
        yield (
            "intensities",
            f"99 % lie within {typical} in a usual scan, and within {lows.min():.6g} to {highs.max():.6g} in all",
        )


def _describe_counts(summary: DatasetSummary, counts: Sequence[int | None]) -> str:
    """`counts` has each case's voxels, or None if the case does not label them."""
    unit = "voxels" if summary.kind.spatial_dims == 3 else "pixels"
    pairs = zip(counts, summary.statistics, strict=True)
    fractions = [count / prod(entry.shape) for count, entry in pairs if count is not None]
    if not (present := list(filter(None, counts))):
        return "in 0 case(s)"
    return f"in {len(present)} case(s), {100 * np.mean(fractions):.3g} % of the {unit}, median {np.median(present):.0f}"


def _iter_label_rows(summary: DatasetSummary) -> Iterator[Row]:
    entries = summary.statistics
    stored_values = dict(enumerate(summary.definition.stored_values, 1))
    for index, name in summary.labels.items():
        counts = [None if index in entry.unlabelled else entry.counts.get(index, 0) for entry in entries]
        yield f"value {stored_values.get(index, index)}", f"{name}: {_describe_counts(summary, counts)}"
    for name, indices in summary.definition.regions.items():
        totals = [sum(entry.counts.get(index, 0) for index in indices) for entry in entries]
        yield "region", f"{name}: {_describe_counts(summary, totals)}"
    if any(entry.ignored_count for entry in entries):
        yield "ignored", _describe_counts(summary, [entry.ignored_count for entry in entries])


def format_summary(summary: DatasetSummary) -> str:
    """Return the overview, the unused files, the warnings and the errors."""
    rows = (
        [*_iter_case_rows(summary), *_iter_scan_rows(summary), *_iter_label_rows(summary)] if summary.statistics else []
    )
    lines = [f"{name:<13} {text}" for name, text in rows]
    sections = {
        "Not used": summary.unused,
        f"{len(summary.warnings)} warning(s){'' if summary.errors else '; training can go ahead'}": summary.warnings,
        f"{len(summary.errors)} error(s)": summary.errors,
    }
    for title, messages in sections.items():
        if messages:
            lines += [f"\n{title}:", *(f"  {message}" for message in messages)]
    if not summary.errors and not summary.warnings:
        lines.append("\nNo problems were found.")
    return "\n".join(lines)
