"""How far a scan lies from the training data, as a Mahalanobis distance between the network's features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from medseg_networks.inference.features import Features

RIDGE = 0.1  # added to the diagonal of the correlation matrix
MIN_RELATIVE_CONTENT = 0.5  # Nearly blank slices look alike in every scan, so they are not judged.
BEST_FRACTION = 0.25
MAX_FOLD_COUNT = 8
TYPICAL_QUANTILE = 0.95


def select_rows(features: Features) -> np.ndarray:
    """Return the features (rows, features) of the slices or windows that are not nearly blank."""
    return features.values[features.contents >= MIN_RELATIVE_CONTENT * features.contents.max()].numpy()


def summarize_distances(distances: np.ndarray, max_rank: int | None) -> float:
    """Return a scan's distance: the lower quartile of its rows', or the one at `max_rank` if that is lower.

    The limit on the rank makes the best-fitting slices decide, however much other anatomy a scan also covers.
    """
    rank = int(BEST_FRACTION * len(distances))
    return float(np.sort(distances)[min(rank, max_rank or rank)])


@dataclass(frozen=True)
class Gaussian:
    """A normal distribution of features.

    Attributes:
        mean: (features,).
        scale: (features,), the standard deviations.
        whitening: (features, features), which decorrelates the standardised features.
    """

    mean: np.ndarray
    scale: np.ndarray
    whitening: np.ndarray

    @staticmethod
    def fit_rows(rows: np.ndarray) -> "Gaussian":
        """Fit (rows, features)."""
        mean = rows.mean(0)
        deviations = rows.std(0)
        scale = deviations + 0.01 * deviations.mean() + 1e-6  # A constant feature must not decide alone.
        standardised = ((rows - mean) / scale).astype(np.float64)
        correlation = standardised.T @ standardised / len(rows) + RIDGE * np.eye(len(mean))
        return Gaussian(mean, scale, np.linalg.inv(np.linalg.cholesky(correlation)).astype(np.float32))

    def compute_distances(self, rows: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distance of each of (rows, features)."""
        return np.linalg.norm(((rows - self.mean) / self.scale) @ self.whitening.T, axis=1)


@dataclass(frozen=True)
class DomainStatistics:
    """The features of the training data, and how far cases of the same kind lie from them.

    Attributes:
        gaussian: the distribution of the training rows.
        scan_distance: the distance that few held-out scans exceed.
        row_distance: the same for single rows, which scatter more.
        case_count: the number of cases from which these were estimated.
    """

    gaussian: Gaussian
    scan_distance: float
    row_distance: float
    case_count: int

    @staticmethod
    def fit_cases(cases: Sequence[Sequence[np.ndarray]], max_rank: int | None) -> "DomainStatistics":
        """Fit the distribution, and measure held-out distances by cross-validation over the cases.

        Args:
            cases: for each, the rows of the unmodified scan, and then those of its perturbed copies. A single case
                is represented by these copies in the cross-validation.
            max_rank: see `summarize_distances`.

        Returns:
            The statistics.
        """
        case_count = len(cases)
        cases = cases if case_count > 1 else [[rows] for rows in cases[0]]
        fold_count = min(MAX_FOLD_COUNT, len(cases))
        held_out = []
        for fold in range(fold_count):
            kept = [rows for index, case in enumerate(cases) if index % fold_count != fold for rows in case]
            gaussian = Gaussian.fit_rows(np.concatenate(kept))
            held_out += [gaussian.compute_distances(case[0]) for case in cases[fold::fold_count]]
        scan_distances = [summarize_distances(distances, max_rank) for distances in held_out]
        return DomainStatistics(
            Gaussian.fit_rows(np.concatenate([rows for case in cases for rows in case])),
            float(np.quantile(scan_distances, TYPICAL_QUANTILE)),
            float(np.quantile(np.concatenate(held_out), TYPICAL_QUANTILE)),
            case_count,
        )

    def compute_relative_distance(self, features: Features, max_rank: int | None) -> float:
        """Return a scan's distance, as a multiple of that which few held-out scans with as many rows exceed."""
        distances = self.gaussian.compute_distances(select_rows(features))
        expected = self.scan_distance + max(0, self.row_distance - self.scan_distance) / len(distances)
        return summarize_distances(distances, max_rank) / max(expected, 1e-6)
