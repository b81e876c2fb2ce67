"""Paired differences between evaluations of several models on the same cases."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import false_discovery_control, wilcoxon

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.evaluation.bootstrap import PatientBootstrap
from medseg_networks.evaluation.protocols import PROTOCOLS

MEAN = "mean"
SIGNIFICANCE_LEVEL = 0.05
PERFECT_SCORES = {"dice": 1.0, "hd95": 0.0, "surface_dice": 1.0, "precision": 1.0, "recall": 1.0}
RULE_KEYS = ("protocol", "distance_unit", "tolerance")
DIFFERENCE_DECIMALS = 12  # Rounding errors must not break the ties of a rank test.


@dataclass(frozen=True)
class Evaluation:
    """A model's name, its `metrics.json`, and that file's cases by name."""

    name: str
    metrics: Mapping[str, Any]
    cases: Mapping[str, Mapping[str, Any]]

    def get_score(self, case: str, structure: str) -> Mapping[str, Any]:
        """Return a structure's scores in a case. An evaluation without names omits label values that never occur."""
        if structure in self.cases[case]["structures"]:
            return self.cases[case]["structures"][structure]
        protocol = PROTOCOLS.get(self.metrics["protocol"])
        scores = protocol.scores["absent"] if protocol else ()
        return {"status": "absent", **dict(zip(("dice", "hd95", "surface_dice"), scores, strict=False))}


@dataclass(frozen=True)
class Difference:
    """One score of one structure: `model` minus the reference, over the cases in which both have that score.

    Attributes:
        model: the name of the model.
        structure: the name of the structure, or `MEAN` for the mean over the structures.
        metric: the key of the score.
        reference_mean: the reference's mean.
        model_mean: the model's mean.
        difference: the mean of the paired differences.
        interval: its 95 % bootstrap interval, or None with one patient.
        patient_differences: the mean difference of each patient.
        p_value: of the two-sided Wilcoxon signed-rank test on `patient_differences`.
        adjusted_p_value: after the Benjamini-Hochberg correction over all tests of the comparison.
    """

    model: str
    structure: str
    metric: str
    reference_mean: float
    model_mean: float
    difference: float
    interval: Sequence[float] | None
    patient_differences: Sequence[float]
    p_value: float
    adjusted_p_value: float = nan

    @property
    def is_significant(self) -> bool:
        return self.adjusted_p_value < SIGNIFICANCE_LEVEL


def read_evaluation(path: Path, name: str) -> Evaluation:
    """Read `path`, an evaluation's directory or its `metrics.json`, as the model `name`."""
    file = path if path.is_file() else path / "metrics.json"
    if not file.is_file():
        raise MedsegError(f"{path}: has no metrics.json; give the --output directory of medseg evaluate")
    try:
        metrics = json.loads(file.read_bytes())
        cases = {case["case"]: case for case in metrics["cases"]}
        if not cases or not {"medseg_networks", "protocol", "summary"} <= metrics.keys():
            raise ValueError("it has no scored cases")
    except (ValueError, KeyError, TypeError) as error:
        raise MedsegError(f"{file}: is not a result of medseg evaluate ({format_error(error)})") from error
    return Evaluation(name, metrics, cases)


def list_structures(evaluations: Sequence[Evaluation]) -> list[str]:
    """Return the structures that any of `evaluations` scores."""
    return list(dict.fromkeys(name for each in evaluations for name in each.metrics["summary"]["structures"]))


def _get_label_size(score: Mapping[str, Any]) -> int:
    return score.get("label_voxels") or score.get("label_pixels") or 0


def check_comparable(reference: Evaluation, other: Evaluation) -> None:
    """Raise a `MedsegError` unless both evaluations have the same rules, cases and labels."""
    both = f"{reference.name} and {other.name}"
    for key in RULE_KEYS:
        if reference.metrics.get(key) != other.metrics.get(key):
            raise MedsegError(
                f"{both} differ in {key}, {reference.metrics.get(key)} and {other.metrics.get(key)}; evaluate both "
                "with the same options"
            )
    if unshared := sorted(reference.cases.keys() ^ other.cases.keys()):
        raise MedsegError(
            f"{both} were scored on different cases: {len(unshared)} are in only one, such as {unshared[0]}; evaluate "
            "both on the same cases"
        )
    for structure in list_structures([reference, other]):
        for case in reference.cases:
            sizes = [_get_label_size(each.get_score(case, structure)) for each in (reference, other)]
            if sizes[0] != sizes[1]:
                raise MedsegError(
                    f"{both} were scored against different labels: {structure} of {case} has {sizes[0]} and "
                    f"{sizes[1]} voxels; evaluate both with the same labels and --bundle"
                )


def _get_paired_values(scores: Sequence[Mapping[str, Any]], metric: str) -> list[float]:
    """Return both models' values, or two NaN if the pair does not count.

    The standard protocol does not count a structure that is correctly absent. If the other model has a false positive
    there, dropping the pair would hide that error, so the correct model gets the perfect score.
    """
    values = [nan if score.get(metric) is None else score[metric] for score in scores]
    if not np.isnan(values).all():
        is_unscored = [
            score["status"] == "absent" and np.isnan(value) for score, value in zip(scores, values, strict=True)
        ]
        values = np.where(is_unscored, PERFECT_SCORES[metric], values).tolist()
    return [nan, nan] if np.isnan(values).any() else values


def collect_paired_scores(
    reference: Evaluation, other: Evaluation, structures: Sequence[str], metric: str
) -> np.ndarray:
    """Return the scores of `reference` and `other` as (2, cases, structures), with cases in sorted order."""
    pairs = [
        [
            _get_paired_values([reference.get_score(case, name), other.get_score(case, name)], metric)
            for name in structures
        ]
        for case in sorted(reference.cases)
    ]
    return np.moveaxis(np.array(pairs, float), 2, 0)


def _compute_difference(
    model: str, structure: str, metric: str, scores: np.ndarray, bootstrap: PatientBootstrap
) -> Difference:
    differences = scores[1] - scores[0]
    estimate = bootstrap.estimate_mean(differences)
    reference_mean, model_mean = np.ma.masked_invalid(scores).mean(1).mean(1).tolist()
    patient_differences = bootstrap.compute_patient_means(differences).round(DIFFERENCE_DECIMALS)
    nonzero = patient_differences[patient_differences != 0]
    return Difference(
        model,
        structure,
        metric,
        reference_mean,
        model_mean,
        model_mean - reference_mean,
        estimate["interval"],
        patient_differences.tolist(),
        _compute_p_value(nonzero),
    )


def _compute_p_value(nonzero_differences: np.ndarray) -> float:
    """Return the Wilcoxon test's p-value. One patient or none is no evidence of a difference."""
    return float(wilcoxon(nonzero_differences).pvalue) if len(nonzero_differences) > 1 else 1.0


def group_cases_by_patient(evaluations: Sequence[Evaluation]) -> PatientBootstrap:
    """Return the bootstrap for the sorted cases, with the coarsest grouping into patients that an evaluation has."""
    groupings = [[each.cases[case]["patient"] for case in sorted(each.cases)] for each in evaluations]
    return PatientBootstrap(min(groupings, key=lambda patients: len(set(patients))))


def compare_evaluations(evaluations: Sequence[Evaluation]) -> list[Difference]:
    """Compare each evaluation with the first.

    Args:
        evaluations: the reference, then the other models.

    Returns:
        A difference for each other model, metric and structure that has paired scores, and for the structures' mean.
    """
    reference, *others = evaluations
    for other in others:
        check_comparable(reference, other)
    structures = list_structures(evaluations)
    columns = [(name, slice(index, index + 1)) for index, name in enumerate(structures)]
    columns += [(MEAN, slice(None))] if len(structures) > 1 else []
    bootstrap = group_cases_by_patient(evaluations)
    differences = []
    for other in others:
        for metric in PERFECT_SCORES:
            scores = collect_paired_scores(reference, other, structures, metric)
            differences += [
                _compute_difference(other.name, name, metric, scores[:, :, column], bootstrap)
                for name, column in columns
                if not np.isnan(scores[:, :, column]).all()
            ]
    if not differences:
        raise MedsegError("no structure has a score in these evaluations, so there is nothing to compare")
    adjusted = false_discovery_control([difference.p_value for difference in differences])
    return [replace(each, adjusted_p_value=float(p)) for each, p in zip(differences, adjusted, strict=True)]
