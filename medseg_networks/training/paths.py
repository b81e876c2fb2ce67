"""The paths of the files that a training run writes into a bundle."""

from datetime import datetime
from os import PathLike
from pathlib import Path
from secrets import token_hex

from medseg_networks.utils.files import expand_user_path


def make_run_path(bundle_root: str | PathLike[str]) -> str:
    """Make the default `output_dir` of a training run.

    Args:
        bundle_root: the bundle's directory.

    Returns:
        `<bundle_root>/runs/<date>_<time>_<random suffix>`. The directory is not created.
    """
    return str(expand_user_path(bundle_root) / "runs" / f"{datetime.now():%Y%m%d_%H%M%S}_{token_hex(3)}")


def fold_weights(weights: str | PathLike[str], fold: int | None) -> Path:
    """Return the path of a run's best weights.

    Args:
        weights: the path of the bundle's weights.
        fold: the cross-validation fold, or None.

    Returns:
        `weights`, or for a fold the same name in `folds/<fold>/` beside it.
    """
    path = expand_user_path(weights)
    return path if fold is None else path.parent / "folds" / str(fold) / path.name


def get_finished_path(weights: Path, fold: int | str) -> Path:
    """Return the copy of a fold's weights that is made when its run is complete, and that the ensemble uses."""
    return weights.parent / "folds" / str(fold) / f"finished_{weights.name}"


def get_resume_path(weights: str | PathLike[str], fold: int | None) -> Path:
    """Return the path of a run's resume state."""
    path = fold_weights(weights, fold)
    return path.parent / "resume" / path.name


def get_initial_path(weights: Path) -> Path:
    """Return where the weights that a bundle had before a run are kept while `start_from` may still refer to them."""
    return weights.parent / "initial" / weights.name


def make_backup_path(path: Path) -> Path:
    """Make a new path, in `previous/` beside `path`, for a file that is about to be replaced."""
    return path.parent / "previous" / f"{path.stem}_{datetime.now():%Y%m%d_%H%M%S_%f}{path.suffix}"
