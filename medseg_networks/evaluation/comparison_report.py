"""`medseg compare`: a comparison as a terminal table, `comparison.csv` and an HTML page."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from medseg_networks import __version__
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.comparison import (
    SIGNIFICANCE_LEVEL,
    Difference,
    Evaluation,
    collect_paired_scores,
    compare_evaluations,
    group_cases_by_patient,
    list_structures,
    read_evaluation,
)
from medseg_networks.evaluation.outputs import encode_text, is_generated_page, select_page_name, write_reports
from medseg_networks.evaluation.report import HEADINGS, format_columns, format_score
from medseg_networks.io.tables import format_csv
from medseg_networks.rendering import render_page

TITLE = "Model comparison"
CSV_FILE = "comparison.csv"
SHOWN_CASE_COUNT = 10
MIN_PATIENTS_FOR_SIGNIFICANCE = 6  # The smallest two-sided p-value of n signed ranks is 2 / 2**n.
AXIS_LIMITS = (0.2, 0.4, 1, 2, 4, 10, 20, 40, 60, 80, 100)  # in Dice points


@dataclass(frozen=True)
class CaseDifference:
    """A case's mean Dice for the reference and a model, and the structure in which they differ most."""

    case: str
    reference_dice: float
    model_dice: float
    structure: str
    structure_difference: float

    @property
    def difference(self) -> float:
        return self.model_dice - self.reference_dice


def _count_common_components(paths: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda components: len(set(components)) == 1, zip(*paths, strict=False))))


def derive_model_names(directories: Sequence[Path]) -> list[str]:
    """Return each path without the leading and trailing components that all paths have in common."""
    paths = [Path(os.path.abspath(directory)).parts for directory in directories]
    shortest = min(map(len, paths))
    start = min(_count_common_components(paths), shortest - 1)
    end = min(_count_common_components([path[::-1] for path in paths]), shortest - start - 1)
    return ["/".join(path[start : len(path) - end]) for path in paths]


def find_most_different_cases(reference: Evaluation, other: Evaluation) -> list[CaseDifference]:
    """Return the cases with the largest absolute difference in mean Dice, the largest first."""
    structures = list_structures([reference, other])
    scores = collect_paired_scores(reference, other, structures, "dice")
    cases = []
    for name, (reference_dice, model_dice) in zip(sorted(reference.cases), scores.swapaxes(0, 1), strict=True):
        differences = np.nan_to_num(model_dice - reference_dice)
        if differences.any():
            index = np.abs(differences).argmax()
            means = [float(np.nanmean(dice)) for dice in (reference_dice, model_dice)]
            cases.append(CaseDifference(name, means[0], means[1], structures[index], float(differences[index])))
    return sorted(cases, key=lambda case: -abs(case.difference))[:SHOWN_CASE_COUNT]


def _format_difference(value: float, metric: str = "dice") -> str:
    return format_score(value, metric, "+.2f")


def _build_table(differences: Sequence[Difference], reference: str) -> list[list[str]]:
    rows = [["structure", reference, differences[0].model, "difference", "95 % interval", "adjusted p"]]
    for each in differences:
        interval = " to ".join(_format_difference(end, each.metric) for end in each.interval or ()) or "–"
        p_value = "< 0.001" if each.adjusted_p_value < 0.001 else f"{each.adjusted_p_value:.3f}"
        rows.append(
            [
                each.structure,
                format_score(each.reference_mean, each.metric),
                format_score(each.model_mean, each.metric),
                _format_difference(each.difference, each.metric),
                interval,
                p_value + (" *" if each.is_significant else ""),
            ]
        )
    return rows


def _build_section(reference: Evaluation, other: Evaluation, differences: Sequence[Difference]) -> dict[str, Any]:
    """Return what the page shows for one model: a table for each metric, the plotted rows, and cases."""
    by_metric: dict[str, list[Difference]] = {}
    for each in differences:
        if each.model == other.name:
            by_metric.setdefault(each.metric, []).append(each)
    return {
        "model": other.name,
        "tables": {
            HEADINGS[metric].format(**reference.metrics): _build_table(rows, reference.name)
            for metric, rows in by_metric.items()
        },
        "plotted": by_metric.get("dice", []),
        "cases": find_most_different_cases(reference, other),
    }


def _select_axis_limit(differences: Sequence[Difference]) -> float:
    """Return the half-width of an axis that holds every patient's Dice difference, as a fraction."""
    largest = max(
        (abs(value) for each in differences if each.metric == "dice" for value in each.patient_differences), default=0
    )
    return next(limit / 100 for limit in AXIS_LIMITS if largest <= limit / 100)


def _collect_warnings(evaluations: Sequence[Evaluation], patient_count: int) -> list[str]:
    warnings = []
    for evaluation in evaluations:
        if count := sum(bool(case.get("trained_on")) for case in evaluation.cases.values()):
            warnings.append(f"{evaluation.name} was trained on {count} of these cases, so they are not held out.")
    if patient_count < MIN_PATIENTS_FOR_SIGNIFICANCE:
        warnings.append(
            f"With {patient_count} patient(s), no difference can reach p < {SIGNIFICANCE_LEVEL}, and the intervals are "
            "too narrow."
        )
    return warnings


def _format_comparison_csv(differences: Sequence[Difference], reference: str) -> str:
    rows = [
        {
            "reference": reference,
            "model": each.model,
            "structure": each.structure,
            "metric": each.metric,
            "patients": len(each.patient_differences),
            "reference_mean": each.reference_mean,
            "model_mean": each.model_mean,
            "difference": each.difference,
            "interval_low": each.interval[0] if each.interval else None,
            "interval_high": each.interval[1] if each.interval else None,
            "p_value": each.p_value,
            "adjusted_p_value": each.adjusted_p_value,
        }
        for each in differences
    ]
    return format_csv(list(rows[0]), rows)


def _assign_file_names(directory: Path, csv_text: str, page: str, overwrite: bool) -> dict[str, str]:
    """Return the texts by file name, or raise a `MedsegError` if a name holds other content."""
    csv_path = directory / CSV_FILE
    page_path = directory / select_page_name(directory, TITLE, "comparison.html")
    conflicts = [csv_path] if csv_path.exists() and csv_path.read_bytes() != encode_text(csv_text) else []
    conflicts += [page_path] if page_path.exists() and not is_generated_page(page_path, TITLE) else []
    if conflicts and not overwrite:
        raise MedsegError(
            f"{conflicts[0]}: exists and is not a result of this comparison; give another --output, or --overwrite"
        )
    return {csv_path.name: csv_text, page_path.name: page}


def _read_evaluations(directories: Sequence[Path], names: Sequence[str]) -> list[Evaluation]:
    if len(directories) < 2:
        raise MedsegError(f"medseg compare requires at least 2 evaluation directories, got {len(directories)}")
    names = names or derive_model_names(directories)
    if len(set(names)) != len(directories) or len(names) != len(directories):
        raise MedsegError(
            f"the {len(directories)} evaluations require {len(directories)} distinct directories and --names, got "
            f"{', '.join(names)}"
        )
    return list(map(read_evaluation, directories, names))


def compare_directories(
    directories: Sequence[Path], output_directory: Path, names: Sequence[str] = (), overwrite: bool = False
) -> list[Difference]:
    """Compare evaluations with the first, print the Dice tables, and write `comparison.csv` and `report.html`.

    Args:
        directories: the output directories of the evaluations.
        output_directory: where to write.
        names: a name for each model; by default derived from `directories`.
        overwrite: whether to write although the files exist with other content, which is kept in `previous/`.

    Returns:
        The rows of `comparison.csv`.
    """
    evaluations = _read_evaluations(directories, names)
    reference, *others = evaluations
    differences = compare_evaluations(evaluations)
    sections = [_build_section(reference, other, differences) for other in others]
    patient_count = group_cases_by_patient(evaluations).patient_count
    warnings = _collect_warnings(evaluations, patient_count)
    page = render_page(
        "comparison.html",
        reference=reference,
        sections=sections,
        warnings=warnings,
        patient_count=patient_count,
        test_count=len(differences),
        significance_level=SIGNIFICANCE_LEVEL,
        axis_limit=_select_axis_limit(differences),
        version=__version__,
        format_score=format_score,
        format_difference=_format_difference,
    )
    csv_text = _format_comparison_csv(differences, reference.name)
    file_names = write_reports(
        output_directory, lambda: _assign_file_names(output_directory, csv_text, page, overwrite)
    )
    for section in sections:
        for heading, table in list(section["tables"].items())[:1]:
            print(f"{section['model']} against {reference.name}: {heading}\n{format_columns(table)}\n")
    print(*warnings, f"wrote {', '.join(file_names)} to {output_directory}", sep="\n")
    return differences
