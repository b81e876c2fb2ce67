"""The record, stored with the weights, of the data that they were trained on. It holds hashes and no names."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from medseg_networks.datasets.fingerprints import compute_fingerprint, extend_to_patients
from medseg_networks.errors import MedsegError
from medseg_networks.io.formats import compute_content_digest
from medseg_networks.models.checkpoint import read_records, read_training_settings
from medseg_networks.training.cache import (
    LABEL_DESCRIPTION_KEYS,
    VolumeCache,
    compute_case_fingerprints,
    is_file_source,
)
from medseg_networks.utils.files import expand_user_path

logger = logging.getLogger(__name__)

TRAINED_ON = "trained_on"
DATA_DIGEST = "data_digest"
HELD_OUT_SUBSETS = ("validation", "test")


class NoHeldOutCasesError(MedsegError):
    """The weights were trained on every case that was to be scored as held out."""


def get_cases(dataset: object) -> list[Mapping[str, Any]]:
    """Return the cases of a `VolumeCache` or of a MONAI `Dataset`. Any other data set has none."""
    data = getattr(dataset, "data", ())
    return [case for case in data if isinstance(case, Mapping)] if isinstance(data, Sequence) else []


def list_fingerprints(dataset: object) -> list[dict[str, str]]:
    """Return the fingerprints of the "image" and the "label" of each case in a data set."""
    if isinstance(dataset, VolumeCache):
        return [dataset.get_fingerprints(index) for index in range(len(dataset))]
    return [compute_case_fingerprints(case) for case in get_cases(dataset)]


def collect_training_fingerprints(training_dataset: object, validation_dataset: object) -> set[str]:
    """Return the fingerprints of the training cases. A label that several cases share, as in COCO, identifies none."""
    training = list_fingerprints(training_dataset)
    label_counts = Counter(case.get("label") for case in (*training, *list_fingerprints(validation_dataset)))
    shared_labels = {label for label, count in label_counts.items() if count > 1}
    return {fingerprint for case in training for fingerprint in case.values() if fingerprint not in shared_labels}


def compute_data_digest(datasets: Iterable[object]) -> str:
    """Hash the scans and labels of several data sets, irrespective of their names, order and division.

    Labels are hashed by their bytes, since a fingerprint would not change if a mirrored label were corrected.
    """
    entries = []
    for dataset in datasets:
        for case, fingerprints in zip(get_cases(dataset), list_fingerprints(dataset), strict=True):
            label = compute_content_digest(case["label"], names=False) if is_file_source(case.get("label")) else b""
            description = json.dumps({key: case[key] for key in LABEL_DESCRIPTION_KEYS if key in case}, sort_keys=True)
            entries.append((fingerprints.get("image", ""), label.hex(), description))
    return hashlib.sha256(json.dumps(sorted(entries)).encode()).hexdigest()


def find_training_cases(cases: Sequence[Mapping[str, Any]], weights_path: str | PathLike[str]) -> list[bool]:
    """Determine which cases are not held out from a weights file.

    Args:
        cases: they are identified by the content of their "image", or of their "label" if they have no image.
        weights_path: a single network or an ensemble.

    Returns:
        For each case, whether any member was trained on it or on another of `cases` with the same "patient". All are
        False for weights without a record.
    """
    records = read_records(expand_user_path(weights_path))
    trained_on = {fingerprint for record in records for fingerprint in record.get(TRAINED_ON, ())}
    if not trained_on:
        return [False] * len(cases)
    sources = (case.get("image") or case.get("label") for case in cases)
    return extend_to_patients(
        cases, [source is not None and compute_fingerprint(source) in trained_on for source in sources]
    )


def _is_unrecorded_ensemble(weights_path: str | PathLike[str]) -> bool:
    """Releases before 0.6.0 wrote ensembles without the record."""
    path = expand_user_path(weights_path)
    return "members" in read_training_settings(path) and any(TRAINED_ON not in record for record in read_records(path))


def select_held_out_cases[T: Mapping[str, Any]](
    cases: Sequence[T], weights_path: str | PathLike[str], subset: str
) -> list[T]:
    """Remove the cases that the weights were trained on from a subset that is reported as held out.

    Args:
        cases: the cases of `subset`.
        weights_path: the weights to evaluate.
        subset: only "validation" and "test" are filtered.

    Returns:
        The remaining cases.

    Raises:
        NoHeldOutCasesError: if no case remains.
    """
    if subset not in HELD_OUT_SUBSETS or not cases:
        return list(cases)
    if subset == "validation" and _is_unrecorded_ensemble(weights_path):
        raise NoHeldOutCasesError(
            f"{weights_path}: is an ensemble of folds, which were trained on validation cases and do not record which; "
            "score the subset test, or set fold to score one fold on its own validation cases"
        )
    is_trained = find_training_cases(cases, weights_path)
    if all(is_trained):
        raise NoHeldOutCasesError(
            f"{weights_path}: was trained on the patients of all {len(cases)} {subset} cases, so none is held out; "
            "score another subset, or set fold to score one fold on its own validation cases"
        )
    if any(is_trained):
        logger.warning(
            "%d of %d %s cases are not scored, because the weights were trained on their patients",
            sum(is_trained),
            len(cases),
            subset,
        )
    return [case for case, trained in zip(cases, is_trained, strict=True) if not trained]
