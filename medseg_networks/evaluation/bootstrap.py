"""Means over cases with percentile bootstrap intervals over patients."""

import warnings
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

RESAMPLE_COUNT = 5000


class Estimate(TypedDict):
    """A mean and its 95 % interval. Either is None if too few scores count."""

    mean: float | None
    interval: list[float] | None


def to_json_number(value: float) -> float | None:
    """Return None for NaN, which JSON lacks."""
    return None if np.isnan(value) else float(value)


class PatientBootstrap:
    """Seeded resamplings of the patients. One patient's cases are not independent, so they are drawn together.

    Args:
        patients: the patient of each case.
    """

    def __init__(self, patients: Sequence[str]) -> None:
        names, self.patient_indices = np.unique(patients, return_inverse=True)
        self.patient_count = len(names)
        probabilities = np.full(self.patient_count, 1 / self.patient_count)
        draws = np.random.default_rng(0).multinomial(self.patient_count, probabilities, RESAMPLE_COUNT)
        self._case_weights = draws[:, self.patient_indices].astype(float)

    def estimate_mean(self, scores: np.ndarray) -> Estimate:
        """Return the mean of the column means of `scores`, (cases, structures), in which NaN does not count."""
        is_counted = ~np.isnan(scores)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A column may be all NaN.
            mean = np.nanmean(np.nanmean(scores, axis=0))
            column_means = self._case_weights @ np.nan_to_num(scores) / (self._case_weights @ is_counted)
            resampled_means = np.nanmean(column_means, axis=1)
        has_interval = len(set(self.patient_indices[is_counted.any(1)])) > 1
        interval = np.nanpercentile(resampled_means, (2.5, 97.5)).tolist() if has_interval else None
        return {"mean": to_json_number(float(mean)), "interval": interval}

    def compute_patient_means(self, scores: np.ndarray) -> np.ndarray:
        """Return the mean of each patient's `scores`, (cases, structures), for the patients that have any."""
        is_counted = ~np.isnan(scores)
        sums = np.bincount(self.patient_indices, np.nan_to_num(scores).sum(1))
        counts = np.bincount(self.patient_indices, is_counted.sum(1))
        return sums[counts > 0] / counts[counts > 0]
