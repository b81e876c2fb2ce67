"""The summary of many cases' scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from medseg_networks.evaluation.bootstrap import PatientBootstrap
from medseg_networks.evaluation.pairs import STATUSES, ScoredCase
from medseg_networks.evaluation.protocols import METRICS


def summarize_scores(
    results: Sequence[ScoredCase], metrics: Sequence[str] = METRICS, counts: Sequence[str] = ()
) -> dict[str, Any]:
    """Summarize each structure, and all structures together.

    Args:
        results: scored cases, all with the same structures.
        metrics: the scores to average, with bootstrap intervals over the patients.
        counts: the scores to sum.

    Returns:
        The "summary" of `metrics.json`.
    """
    bootstrap = PatientBootstrap([result.pair.case.patient for result in results])

    def summarize_structures(names: Sequence[str]) -> dict[str, Any]:
        rows = [[result.scores[name] for name in names] for result in results]
        scores = [score for row in rows for score in row]
        summary: dict[str, Any] = {}
        for metric in metrics:
            values = np.array([[getattr(score, metric) for score in row] for row in rows], float)
            summary[metric] = bootstrap.estimate_mean(values)
        summary |= {status: sum(score.status == status for score in scores) for status in STATUSES}
        return summary | {key: sum(getattr(score, key) for score in scores) for key in counts}

    structures = list(results[0].scores)
    return {
        "cases": len(results),
        "patients": bootstrap.patient_count,
        "structures": {name: summarize_structures([name]) for name in structures},
        "mean": summarize_structures(structures),
    }


def compute_case_dice(result: ScoredCase) -> float:
    """Return the mean Dice of the structures that count, or 1 if the case correctly has none."""
    scores = [score.dice for score in result.scores.values() if not np.isnan(score.dice)]
    return float(np.mean(scores)) if scores else 1.0
