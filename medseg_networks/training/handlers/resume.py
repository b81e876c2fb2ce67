"""Saving the state of a run after each epoch, and resuming from it. docs/reference/bundles.md gives the format."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from monai.engines import SupervisedEvaluator

from medseg_networks.errors import MedsegError, check_flags
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import to_paths
from medseg_networks.models.checkpoint import save_tensors
from medseg_networks.training.paths import get_resume_path, make_backup_path
from medseg_networks.training.provenance import get_cases
from medseg_networks.training.state import TrainingEvents
from medseg_networks.training.trainer import SliceTrainer
from medseg_networks.utils.distributed import broadcast_object, is_main_process

logger = logging.getLogger(__name__)

FORMAT = 1
# A run may be resumed in another directory, on other hardware, and with another number of processes.
UNCHECKED_OPTIONS = {
    *("bundle_root", "dataset_dir", "split_file", "output_dir", "cache_dir", "weights"),
    *("device", "precision", "cuda_graphs", "resume", "unlabelled_dir", "cache_size_gb"),
    *("imports", "initialize", "finalize", "run", "training", "train", "validate", "replicas"),
}
DIGEST_DESCRIPTIONS = {
    "cases": "other cases",
    "contents": "other contents of the scans or labels",
    "unlabelled_scans": "other unlabelled scans",
}


def _compute_json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _list_file_names(dataset: object) -> list[list[str]]:
    images = (case["image"] for case in get_cases(dataset))
    return [[] if isinstance(image, Series) else [path.name for path in to_paths(image)] for image in images]


def _parse_numbers(value: Any) -> Any:
    """An option such as 1e-3 from a YAML overlay is a string under `monai.bundle run`, and a number under `medseg`."""
    if isinstance(value, list):
        return [_parse_numbers(item) for item in value]
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _read_state(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception:  # A damaged file raises anything from KeyError to UnpicklingError.
        return {}


def _is_finished(state: Mapping[str, Any]) -> bool:
    return bool(state) and "network" not in state


def discard_resume_state(path: Path) -> None:
    """Delete the resume state of a finished run, or move that of an unfinished run to `previous/`."""
    if _is_finished(_read_state(path)):
        path.unlink()
        return
    backup_path = make_backup_path(path)
    backup_path.parent.mkdir(exist_ok=True)
    path.rename(backup_path)
    logger.info("starting a new run; the state of an unfinished run was moved to %s", backup_path)


class ResumeState:
    """A handler that saves everything that a run needs to resume, in `resume/` beside its weights.

    Random states are not saved, because the trainer derives them from the epoch.

    Args:
        weights: the path of the bundle's weights.
        resume: whether to resume from the saved state. Otherwise that of an unfinished run is moved to `previous/`.
        validator: the evaluator, whose best metric is part of the state.
        config: the config of the run. Resuming with other options, cases or labels is rejected.
        fold: the cross-validation fold, or None.
    """

    def __init__(
        self,
        weights: str,
        resume: bool,
        validator: SupervisedEvaluator,
        config: Mapping[str, Any] | None = None,
        fold: int | None = None,
    ) -> None:
        check_flags(resume=resume)
        self.path = get_resume_path(weights, fold)
        self.resume = resume
        self.validator = validator
        self.options = {key: value for key, value in (config or {}).items() if key not in UNCHECKED_OPTIONS}

    def attach(self, trainer: SliceTrainer) -> None:
        trainer.add_event_handler(TrainingEvents.RESTORE_STATE, self._restore_state)
        if is_main_process():
            trainer.add_event_handler(TrainingEvents.SAVE_STATE, self._save_state)

    def _get_recipe(self, trainer: SliceTrainer) -> dict[str, Any]:
        recipe = {
            **self.options,
            "epoch_length": trainer.state.epoch_length,
            "cases": _compute_json_digest(
                [_list_file_names(trainer.train_dataset), _list_file_names(trainer.val_dataset)]
            ),
            "contents": trainer.training_state.data_digest,
            "unlabelled_scans": _compute_json_digest(trainer.training_state.unlabelled_fingerprints),
        }
        if not trainer.training_state.is_time_limited:
            recipe["max_epochs"] = trainer.state.max_epochs
        return recipe

    def _save_state(self, trainer: SliceTrainer) -> None:
        shared = trainer.training_state
        state = {
            "format": FORMAT,
            "recipe": self._get_recipe(trainer),
            "epoch": trainer.state.epoch,
            "saved_epoch": shared.saved_epoch,
            "best_metric": float(self.validator.state.best_metric),
            "best_metric_epoch": self.validator.state.best_metric_epoch,
            "parts": shared.micro_batch_count,
            "curves": shared.curves,
        }
        if shared.is_time_limited:
            state |= {"spent": shared.elapsed_seconds, "progress": shared.progress}
        if trainer.state.epoch < trainer.state.max_epochs:
            state |= {name: component.state_dict() for name, component in shared.checkpointables.items()}
        save_tensors(state, self.path)

    def _restore_state(self, trainer: SliceTrainer) -> None:
        state = broadcast_object(self._claim_state(trainer) if is_main_process() else None)
        if state is None:
            return
        shared = trainer.training_state
        for name, component in shared.checkpointables.items():
            if state.get(name):
                component.load_state_dict(state[name])
        shared.saved_epoch = state["saved_epoch"]
        shared.min_micro_batch_count = state["parts"]
        shared.curves = state.get("curves", [])
        shared.progress = state.get("progress", shared.progress)
        shared.elapsed_seconds = state.get("spent", 0.0)
        trainer.state.epoch = state["epoch"]
        trainer.state.iteration = state["epoch"] * trainer.state.epoch_length
        if _is_finished(state):
            trainer.state.max_epochs = state["epoch"]
        self.validator.state.best_metric = state["best_metric"]
        self.validator.state.best_metric_epoch = state["best_metric_epoch"]
        logger.info("resuming after epoch %d", state["epoch"])

    def _claim_state(self, trainer: SliceTrainer) -> dict[str, Any] | None:
        """Return the state to resume from, or move the state of an earlier run out of the way and return None."""
        for temporary_file in self.path.parent.glob(f".{'?' * 32}{self.path.suffix}"):
            temporary_file.unlink()
        if not self.path.exists():
            if self.resume:
                logger.info("%s: no epoch was completed, so training starts from epoch 1", self.path)
            return None
        if not self.resume:
            discard_resume_state(self.path)
            return None
        state = _read_state(self.path)
        self._check_state(state, self._get_recipe(trainer))
        return state

    def _check_state(self, state: Mapping[str, Any], recipe: Mapping[str, Any]) -> None:
        if state.get("format") != FORMAT:
            raise MedsegError(f"{self.path}: is damaged, or from a later release; upgrade, or train without resume")
        for key, expected in state["recipe"].items():
            if _parse_numbers(recipe.get(key, expected)) != _parse_numbers(expected):
                change = DIGEST_DESCRIPTIONS.get(key, f"{key} {expected}, not {recipe[key]}")
                raise MedsegError(
                    f"{self.path}: this run began with {change}; repeat its options, or train without resume"
                )
