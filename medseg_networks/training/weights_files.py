"""Replacing a bundle's weights: backups, locks, and the ensemble of the cross-validation folds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from medseg_networks.errors import MedsegError
from medseg_networks.models.checkpoint import read_records, read_training_settings, save_ensemble
from medseg_networks.training.paths import (
    fold_weights,
    get_finished_path,
    get_initial_path,
    get_resume_path,
    make_backup_path,
)
from medseg_networks.training.provenance import DATA_DIGEST
from medseg_networks.utils.files import write_file

logger = logging.getLogger(__name__)


@contextmanager
def lock_weights(weights: Path, fold: int | None) -> Iterator[None]:
    """Hold the exclusive right to write a run's weights and resume state. It also ends if the process is killed.

    Raises:
        MedsegError: if another run holds it.
    """
    lock_path = get_resume_path(weights, fold).with_suffix(".lock")
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise MedsegError(
            f"{fold_weights(weights, fold)}: another training is writing this file; wait until it ends, or train a "
            "copy of the bundle with --output"
        ) from None
    with lock:
        yield


def is_ensemble(path: Path) -> bool:
    """Return whether `path` is a weights file that `join_folds` wrote."""
    return path.is_file() and "members" in read_training_settings(path)


def back_up_weights(path: Path) -> None:
    """Copy a weights file, if it exists, to `previous/`. It is not moved, so that `path` stays usable."""
    if path.exists():
        backup_path = make_backup_path(path)
        write_file(backup_path, path.read_bytes())
        logger.info("kept the earlier weights as %s", backup_path)


def archive_initial_weights(weights: Path) -> None:
    """Move the file in `initial/`, if there is one, to `previous/`."""
    if (initial_path := get_initial_path(weights)).exists():
        backup_path = make_backup_path(weights)
        backup_path.parent.mkdir(exist_ok=True)
        initial_path.rename(backup_path)
        if not any(initial_path.parent.iterdir()):
            initial_path.parent.rmdir()


def _has_same_data(member: Path, reference: Path) -> bool:
    """Weights of releases before 0.6.0 have no digest, so they cannot be compared."""
    digests = {read_records(path)[0].get(DATA_DIGEST) for path in (member, reference)}
    return len(digests - {None}) <= 1


def _is_joined(weights: Path, fold: int) -> bool:
    finished = get_finished_path(weights, fold)
    if not finished.exists() or finished.read_bytes() != fold_weights(weights, fold).read_bytes():
        return False
    return is_ensemble(weights) and weights.stat().st_mtime_ns >= finished.stat().st_mtime_ns


def _save_initial_weights(weights: Path, is_first_fold: bool) -> None:
    """Later folds must start from the same weights as the first, not from the ensemble that replaces them."""
    if weights.exists() and (is_first_fold or not is_ensemble(weights)):
        write_file(get_initial_path(weights), weights.read_bytes())


def join_folds(weights: Path, fold: int) -> None:
    """Mark a fold as finished, and replace `weights` by the ensemble of all finished folds that match it.

    Args:
        weights: the path of the bundle's weights.
        fold: the fold that has just ended. Folds with another network, other settings or other data are left out.
    """
    finished = get_finished_path(weights, fold)
    with FileLock(finished.parents[1] / f"{weights.stem}.lock"):  # Folds may end at the same time.
        if _is_joined(weights, fold):
            return
        earlier = set(finished.parents[1].glob(f"*/{finished.name}"))
        _save_initial_weights(weights, is_first_fold=not earlier)
        write_file(finished, fold_weights(weights, fold).read_bytes())
        others = sorted(earlier - {finished})
        back_up_weights(weights)
        members = save_ensemble([finished, *(path for path in others if _has_same_data(path, finished))], weights)
    logger.info("%s averages the folds %s", weights, ", ".join(sorted(path.parent.name for path in members)))
    for path in others:
        if path not in members:
            logger.warning("fold %s is left out, as its network, settings, scans or labels differ", path.parent.name)
