"""`medseg train`: a bundle's training workflow, followed by an evaluation on the validation cases."""

import gc
import logging
from pathlib import Path
from typing import Any

from medseg_networks.bundle.workflow import build_workflow, run_workflow
from medseg_networks.errors import MedsegError, unwrap_user_errors
from medseg_networks.utils.files import expand_user_path

logger = logging.getLogger(__name__)


def _run_training(bundle: Path, overlay: str, options: dict[str, Any]) -> tuple[Path, int]:
    """Return the run's directory and its number of validation cases, after freeing the memory of the run."""
    parser = run_workflow(bundle, "train", overlay, **options).parser
    result = (
        expand_user_path(parser.get_parsed_content("output_dir")),
        len(parser.get_parsed_content("validate#dataset")),
    )
    del parser
    gc.collect()
    return result


def train_bundle(bundle: Path, overlay: str = "", **options: Any) -> None:
    """Train a bundle in place, and score its validation cases into the run's directory.

    Args:
        bundle: the bundle's directory.
        overlay: a JSON or YAML file that is merged into `train.json`.
        options: override entries of the config. Those that are None are ignored.
    """
    from medseg_networks.training.provenance import NoHeldOutCasesError

    run_directory, validation_count = _run_training(bundle, overlay, options)
    if validation_count and (bundle / "configs/evaluate.json").is_file():
        options |= {"subset": "validation", "output_dir": run_directory}
        try:
            run_workflow(bundle, "train evaluate", overlay, logs=False, **options)
        except NoHeldOutCasesError:
            logger.warning("no report is written, because the weights were trained on all validation patients")


def _segment_validation_cases(bundle: Path, overlay: str, options: dict[str, Any]) -> tuple[list[Any], Any]:
    """Write the masks of a fold's validation cases, and return those cases and the bundle's scoring rules."""
    workflow = build_workflow(bundle, "train evaluate", overlay, logs=False, **options, subset="validation")
    with unwrap_user_errors():
        workflow.initialize()
        workflow.parser.get_parsed_content("validate#evaluator").run()
        return workflow.parser.get_parsed_content("scored_cases"), workflow.parser.get_parsed_content("scoring")


def _discard_resume_states(weights: Path, fold_count: int) -> None:
    """Otherwise resuming a new cross-validation would take the later folds of an earlier one as finished."""
    from medseg_networks.training.handlers.resume import discard_resume_state
    from medseg_networks.training.paths import get_resume_path
    from medseg_networks.training.weights_files import lock_weights

    for fold in range(fold_count):
        if (path := get_resume_path(weights, fold)).exists():
            with lock_weights(weights, fold):
                discard_resume_state(path)


def cross_validate_bundle(bundle: Path, overlay: str = "", **options: Any) -> dict[str, Any]:
    """Train all folds of a bundle, and score each case with the fold that it was held out from.

    Args:
        bundle: the bundle's directory. Its weights become the ensemble of the folds.
        overlay: a JSON or YAML file that is merged into `train.json`.
        options: override entries of the config. `minutes` is divided among the folds. With `resume`, finished folds
            are not trained again.

    Returns:
        The content of the pooled `metrics.json`.
    """
    from medseg_networks.evaluation.workflow import evaluate_cases

    get_option = build_workflow(bundle, "train", overlay, **options).parser.get_parsed_content
    fold_count = get_option("folds", default=None)
    if not isinstance(fold_count, int) or fold_count < 2:
        raise MedsegError(f"--fold all requires the option folds in train.json to be at least 2, got {fold_count!r}")
    if not get_option("resume"):
        _discard_resume_states(expand_user_path(get_option("weights")), fold_count)
    if minutes := get_option("minutes"):
        options["minutes"] = minutes / fold_count
    run_directory = expand_user_path(get_option("output_dir"))
    mask_directory = run_directory / "masks"
    cases = []
    for fold in range(fold_count):
        logger.info("fold %d (%d of %d)", fold, fold + 1, fold_count)
        options |= {"fold": fold, "output_dir": run_directory / f"fold_{fold}"}
        _run_training(bundle, overlay, options)
        fold_cases, scoring = _segment_validation_cases(bundle, overlay, options | {"mask_dir": mask_directory})
        cases += fold_cases
    return evaluate_cases(cases, mask_directory, scoring, run_directory, subset="out-of-fold", folds=fold_count)
