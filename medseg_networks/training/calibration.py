"""Recording what quality control needs in trained weights: the training data's features, and the confidence's scale."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from os import PathLike

import numpy as np
import torch
from torch import nn

from medseg_networks.inference.confidence import Structure
from medseg_networks.inference.domain import DomainStatistics, select_rows
from medseg_networks.inference.quality import Calibration
from medseg_networks.inference.windows import WindowInferer
from medseg_networks.models.checkpoint import load_weights, write_domain_statistics
from medseg_networks.training.cache import VolumeCache
from medseg_networks.training.probes import Probe, Sample, ScoredStructure, create_probe

logger = logging.getLogger(__name__)

MIN_CASE_COUNT = 24  # of the training cases that are sampled, if there are so many
MAX_CASE_COUNT = 400
ROW_COUNT = 1500  # Beyond the minimum, cases are added until they give so many slices or windows.
VALIDATION_PIXELS = 2**28  # Validation cases are added until they have so many stored pixels.
MAX_VALIDATION_COUNT = 200
EXPONENTS = np.geomspace(1 / 32, 32, 301)
PRIOR_WEIGHT = 4  # A structure's exponent is drawn to the common one as if by so many further cases.

Cases = VolumeCache | Sequence[Sample]


def _iter_shuffled(dataset: Cases, limit: int) -> Iterator[Sample]:
    return (dataset[index] for index in np.random.default_rng(0).permutation(len(dataset))[:limit].tolist())


def fit_domain(probe: Probe, dataset: Cases) -> DomainStatistics | None:
    """Fit the features of a sample of the training cases; None if the network gives none."""
    random = np.random.default_rng(0)
    cases: list[list[np.ndarray]] = []
    row_count = 0
    for sample in _iter_shuffled(dataset, MAX_CASE_COUNT):
        views = [select_rows(features) for features in probe.extract_features(sample, random)]
        if not views:
            return None
        cases.append(views)
        row_count += sum(map(len, views))
        if len(cases) >= MIN_CASE_COUNT and row_count >= ROW_COUNT:
            break
    return DomainStatistics.fit_cases(cases, probe.max_rank) if cases else None


def _fit_exponent(scores: Sequence[ScoredStructure]) -> float:
    soft_dices, dices = np.array([(score.confidence, score.dice) for score in scores]).T
    return float(EXPONENTS[np.square(soft_dices ** EXPONENTS[:, None] - dices).sum(1).argmin()])


def fit_exponents(scores: Sequence[ScoredStructure]) -> dict[Structure, float]:
    """Return for each structure the power of the soft Dice that best estimates the true Dice, by least squares."""
    if not scores:
        return {}
    grouped = defaultdict(list)
    for score in scores:
        grouped[score.structure].append(score)
    common = _fit_exponent(scores) ** (len(scores) / (len(scores) + 1))
    return {
        structure: round(common * (_fit_exponent(group) / common) ** (len(group) / (len(group) + PRIOR_WEIGHT)), 3)
        for structure, group in grouped.items()
    }


def score_validation_cases(probe: Probe, dataset: Cases) -> list[ScoredStructure]:
    """Return the soft and the true Dice of what is found in a sample of the validation cases."""
    scores = []
    pixel_count = 0
    for sample in _iter_shuffled(dataset, MAX_VALIDATION_COUNT):
        scores += probe.score_structures(sample)[1]
        pixel_count += sample["label"].numel()
        if pixel_count >= VALIDATION_PIXELS:
            break
    return scores


def calibrate_weights(
    path: str | PathLike[str],
    network: nn.Module,
    inferer: object,
    training_dataset: Cases,
    validation_dataset: Cases,
) -> Calibration:
    """Measure the weights in a file on their data, and add the results to that file.

    Args:
        path: the weights.
        network: of the weights' architecture, on the device to use. It is not modified.
        inferer: that of validation. With a third-party inferer, nothing is recorded.
        training_dataset: the output of `train#preprocessing` for each case. It gives the domain statistics.
        validation_dataset: the output of `validate#preprocessing` for each case. It calibrates the confidence.

    Returns:
        What was recorded.
    """
    if not isinstance(inferer, WindowInferer):
        return Calibration()
    network = deepcopy(network).eval()
    load_weights(network, path)
    unverified = copy(inferer)
    unverified.verify = False
    probe = create_probe(unverified, network, next(network.parameters(), torch.empty(0)).device)
    calibration = Calibration(
        fit_domain(probe, training_dataset), fit_exponents(score_validation_cases(probe, validation_dataset))
    )
    write_domain_statistics(path, calibration.to_bytes())
    if calibration.domain:
        logger.info("recorded the features of %d training cases for check_domain", calibration.domain.case_count)
    else:
        logger.warning("network_def has no convolution to take features from, so check_domain will have no effect")
    return calibration
