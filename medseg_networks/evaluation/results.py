"""Scoring many pairs, and writing the evaluation."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from medseg_networks import __version__
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.bootstrap import to_json_number
from medseg_networks.evaluation.files import check_output_directory, write_evaluation
from medseg_networks.evaluation.pairs import Pair, Pairing, ScoredCase, Scorer
from medseg_networks.evaluation.report import PREVIEW_COUNT, format_summary, render_report
from medseg_networks.evaluation.statistics import compute_case_dice, summarize_scores
from medseg_networks.utils.resources import get_cpu_count

logger = logging.getLogger(__name__)

MAX_THREADS = 4  # Each holds a few whole volumes.
HELD_OUT_GROUP = "not trained on"


def describe_inputs(about: Mapping[str, object], *inputs: object) -> dict[str, Any]:
    """Return the entries of `metrics.json` that identify an evaluation.

    Args:
        about: what the report shows.
        inputs: what else distinguishes this evaluation. Only a hash is stored, as paths may name patients.
    """
    digest = hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()
    return {"about": {key: str(value) for key, value in about.items()}, "inputs_sha256": digest}


def evaluate_pairs(
    pairing: Pairing, scorer: Scorer, output_directory: Path, identity: Mapping[str, Any], overwrite: bool = False
) -> dict[str, Any]:
    """Score the pairs, write `metrics.json`, `metrics.csv` and the report, and print the tables.

    Args:
        pairing: the pairs, and the cases that cannot be scored.
        scorer: the structures and the rules.
        output_directory: where to write.
        identity: from `describe_inputs`.
        overwrite: whether to write although the directory has another evaluation or a user's files of those names.

    Returns:
        The contents of `metrics.json`.
    """
    if not overwrite:
        check_output_directory(output_directory, {**identity, **scorer.describe_rules()})
    with ThreadPoolExecutor(min(MAX_THREADS, get_cpu_count())) as pool:
        results = scorer.add_absent_structures(_score_pairs(pairing, scorer, pool))
        results.sort(key=compute_case_dice)
        previews = list(pool.map(scorer.render_preview, [result.pair for result in results[:PREVIEW_COUNT]]))
    metrics = {
        "medseg_networks": __version__,
        **identity,
        **scorer.describe_rules(results),
        "summary": summarize_scores(results, scorer.metrics, scorer.counts),
        "groups": {
            name: summarize_scores(members, scorer.metrics, scorer.counts)
            for name, members in _group_results(results).items()
        },
        "labels_without_prediction": list(pairing.without_prediction),
        "predictions_without_label": list(pairing.without_label),
        "structures_without_prediction": list(pairing.unpredicted_structures),
        "cases": [_serialize_case(result) for result in results],
    }
    page = render_report(metrics, previews, output_directory)
    file_names = write_evaluation(output_directory, metrics, page, overwrite)
    print(f"{format_summary(metrics)}\nwrote {', '.join(file_names)} to {output_directory}")
    return metrics


def _score_pairs(pairing: Pairing, scorer: Scorer, pool: ThreadPoolExecutor) -> list[ScoredCase]:
    """Score all pairs or none, since a mean over only the readable cases is biased. Every error is logged."""
    pairs = pairing.pairs

    def score_or_catch(pair: Pair) -> ScoredCase | MedsegError:
        try:
            return scorer.score_pair(pair)
        except MedsegError as error:
            return error

    outcomes = list(
        tqdm(pool.map(score_or_catch, pairs), "scoring", len(pairs), leave=False, unit="case", disable=None)
    )
    if errors := [outcome for outcome in outcomes if isinstance(outcome, MedsegError)]:
        for error in errors:
            logger.error("%s", pairing.private_paths.redact(str(error)))
        raise MedsegError(f"{len(errors)} of {len(pairs)} cases were rejected for the reasons above; none is scored")
    results = [outcome for outcome in outcomes if isinstance(outcome, ScoredCase)]
    examples = {result.unit: result.pair.case.name for result in results}
    if len(examples) > 1:
        units = " and ".join(f"{name} in {unit}" for unit, name in examples.items())
        raise MedsegError(f"the distances cannot be averaged, with {units}; score each file format separately")
    return results


def _group_results(results: Sequence[ScoredCase]) -> dict[str, list[ScoredCase]]:
    """Return the data set's groups, and the cases that were not trained on if there are both kinds."""
    names = sorted({result.pair.case.group for result in results} - {""})
    groups = {name: [result for result in results if result.pair.case.group == name] for name in names}
    held_out = [result for result in results if not result.pair.trained_on]
    return groups | ({HELD_OUT_GROUP: held_out} if 0 < len(held_out) < len(results) else {})


def _serialize_score(score: object) -> dict[str, Any]:
    return {key: to_json_number(value) if isinstance(value, float) else value for key, value in vars(score).items()}


def _serialize_case(result: ScoredCase) -> dict[str, Any]:
    case = result.pair.case
    return {
        "case": case.name,
        "patient": case.patient,
        "group": case.group,
        "trained_on": result.pair.trained_on,
        "mean_dice": compute_case_dice(result),
        "structures": {name: _serialize_score(score) for name, score in result.scores.items()},
    }
