"""Measures a bundle's quality control: both rejection rates, and how well its confidence estimates Dice.

    python -m benchmarks.quality_control BUNDLE SETS.yaml [--weights FILE]

SETS.yaml maps the name of each set of scans to the fields of `ScanSet`:

    test cases: {dataset_dir: /data/btcv, subset: test}
    other hospital: {images: /data/liver/images/*, label_names: [images, labels], label_values: {1: 5}}
    head: {images: /data/head/*, is_valid: false}
"""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path
from typing import Any

import fire
import numpy as np
import torch
import yaml
from scipy.stats import spearmanr

from medseg_networks import Predictor
from medseg_networks.bundle.registry import locate_bundle
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.errors import MedsegError, unwrap_user_errors
from medseg_networks.inference.quality import REVIEW_FRACTION
from medseg_networks.training.probes import ScoredStructure, create_probe

WORST_FRACTION = 0.1
REVIEWED_FRACTION = 0.2


@dataclass(frozen=True)
class ScanSet:
    """Scans of one origin.

    Attributes:
        dataset_dir, subset: labelled cases, selected by the bundle's split.
        images: otherwise, a glob pattern for the scans.
        label_names: a regular expression and its replacement, which turn a scan's path into its label's.
        label_values: the bundle's value for each stored value, if only some structures are labelled.
        is_valid: whether the bundle should accept the scans.
        limit: the largest number of scans, which are evenly spaced in name order.
        options: override the bundle's options, such as `mpp`.
    """

    dataset_dir: str | None = None
    subset: str = "test"
    images: str = ""
    label_names: Sequence[str] = ()
    label_values: Mapping[int, int] = field(default_factory=dict)
    is_valid: bool = True
    limit: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Measurements:
    """The domain distances of a set's scans, how many other checks rejected, and the scores of what was found."""

    distances: list[float] = field(default_factory=list)
    invalid_count: int = 0
    scores: list[ScoredStructure] = field(default_factory=list)


def list_cases(scans: ScanSet, get_entry: Any) -> list[Mapping[str, Any]]:
    if scans.dataset_dir:
        cases = list(get_entry("split").cases(scans.subset))
    else:
        cases = [{"image": path} for path in sorted(glob(scans.images))]
    if scans.label_names:
        pattern, replacement = scans.label_names
        cases = [{**case, "label": re.sub(pattern, replacement, case["image"])} for case in cases]
    count = min(len(cases), scans.limit or len(cases))
    return [cases[index * len(cases) // count] for index in range(count)]


def renumber_label(sample: dict[str, Any], values: Mapping[int, int], label_count: int) -> dict[str, Any]:
    if not values:
        return sample
    label = torch.zeros_like(sample["label"])
    for stored, value in values.items():
        label[sample["label"] == stored] = value
    return {
        **sample,
        "label": label,
        "labelled": torch.isin(torch.arange(label_count), torch.tensor([*values.values()])),
    }


def measure_set(bundle: str, scans: ScanSet, weights: str | None) -> Measurements:
    predictor = Predictor(bundle, check_domain=False, weights=weights, **scans.options)
    workflow = build_workflow(
        locate_bundle(bundle), "train", logs=False, dataset_dir=scans.dataset_dir, **scans.options
    )
    get_entry = workflow.parser.get_parsed_content
    probe = create_probe(predictor.inferer, predictor.network, predictor.device)
    measurements = Measurements()
    for case in list_cases(scans, get_entry):
        try:
            with unwrap_user_errors():
                if "label" in case:
                    sample = get_entry("validate#preprocessing")(dict(case))
                    quality, scores = probe.score_structures(
                        renumber_label(sample, scans.label_values, len(predictor.labels))
                    )
                    distance = quality.domain_distance
                    measurements.scores += scores
                else:
                    distance = predictor(case["image"]).domain_distance
        except MedsegError:
            measurements.invalid_count += 1
            continue
        if distance is not None:
            measurements.distances.append(distance)
    return measurements


def format_rejections(name: str, results: Sequence[Measurements]) -> str:
    distances = np.array([distance for result in results for distance in result.distances])
    spread = " / ".join(f"{value:.2f}" for value in np.quantile(distances, [0, 0.5, 1])) if len(distances) else ""
    flagged_count = np.count_nonzero((distances > REVIEW_FRACTION) & (distances <= 1))
    invalid_count = sum(result.invalid_count for result in results)
    return f"| {name} | {len(distances)} | {(distances > 1).sum()} | {flagged_count} | {spread} | {invalid_count} |"


def format_confidence(name: str, scores: Sequence[ScoredStructure]) -> str:
    confidences, dices = np.array([(score.confidence, score.dice) for score in scores]).T
    worst = np.argsort(dices, kind="stable")[: max(1, round(WORST_FRACTION * len(scores)))]
    reviewed = np.argsort(confidences, kind="stable")[: max(1, round(REVIEWED_FRACTION * len(scores)))]
    return (
        f"| {name} | {len(scores)} | {dices.mean():.3f} | {confidences.mean():.3f} | "
        f"{np.abs(confidences - dices).mean():.3f} | {spearmanr(confidences, dices).statistic:.2f} | "
        f"{np.isin(worst, reviewed).sum()} of {len(worst)} |"
    )


def format_tables(sets: Mapping[str, ScanSet], results: Mapping[str, Measurements]) -> Iterator[str]:
    yield "| set | scans | rejected | flagged | distance: min / median / max | rejected earlier by other checks |"
    yield "|---" * 6 + "|"
    for title, is_valid in (("all valid", True), ("all of other anatomy", False)):
        names = [name for name in sets if sets[name].is_valid == is_valid]
        yield from (format_rejections(name, [results[name]]) for name in names)
        yield format_rejections(f"**{title}**", [results[name] for name in names])
    yield "\n| set | structures | Dice | confidence | mean error | rank correlation | worst tenth in lowest fifth |"
    yield "|---" * 7 + "|"
    yield from (format_confidence(name, result.scores) for name, result in results.items() if result.scores[1:])


def run_benchmark(bundle: str, sets_file: str, weights: str | None = None) -> None:
    """Print the two tables as Markdown.

    Args:
        bundle: the bundle's name or directory.
        sets_file: the YAML file that describes the sets of scans.
        weights: replaces the bundle's `models/model.pt`.
    """
    logging.getLogger("medseg_networks").setLevel(logging.ERROR)
    sets = {name: ScanSet(**fields) for name, fields in yaml.safe_load(Path(sets_file).read_bytes()).items()}
    results = {name: measure_set(bundle, scans, weights) for name, scans in sets.items()}
    print("\n".join(format_tables(sets, results)))


if __name__ == "__main__":
    fire.Fire(run_benchmark)
