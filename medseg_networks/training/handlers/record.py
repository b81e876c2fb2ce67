"""The files that describe a run: its inputs and its curves."""

import json
import platform
from collections.abc import Mapping
from datetime import datetime
from importlib.metadata import version
from typing import Any

import torch
from ignite.engine import Engine, Events

from medseg_networks import __version__
from medseg_networks.io.tables import format_csv
from medseg_networks.rendering.curves import CURVE_COLUMNS, CURVES
from medseg_networks.training.cache import FILE_KEYS
from medseg_networks.training.provenance import get_cases
from medseg_networks.training.state import TrainingEvents
from medseg_networks.training.trainer import SliceTrainer
from medseg_networks.utils.distributed import get_world_size, is_main_process
from medseg_networks.utils.files import expand_user_path, write_file

PACKAGES = ("monai", "pytorch-ignite", "numpy", "nibabel")


def _get_versions() -> dict[str, str]:
    return {
        "medseg-networks": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),  # with the build, which the package metadata may lack
        **{package: version(package) for package in PACKAGES},
    }


def _describe_case(case: Mapping[str, Any]) -> dict[str, Any]:
    """The paths of a private case may contain its patient's name."""
    return {key: value for key, value in case.items() if not (case.get("private") and key in FILE_KEYS)}


class RunRecord:
    """A handler that writes `run.json` when training starts. The file can be used as a `split_file`.

    Args:
        output_dir: the directory of the run.
        config: the config of the run.
    """

    def __init__(self, output_dir: str, config: Mapping[str, Any] | None = None) -> None:
        self.path = expand_user_path(output_dir) / "run.json"
        self.config = config

    def attach(self, trainer: SliceTrainer) -> None:
        if is_main_process():
            trainer.add_event_handler(Events.STARTED, self._write_record)

    def _write_record(self, trainer: SliceTrainer) -> None:
        record = {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "first_epoch": trainer.state.epoch + 1,
            "seed": trainer.seed,
            "versions": _get_versions(),
            "device": str(trainer.state.device),
            "precision": str(trainer.dtype),
            "threads": torch.get_num_threads(),
            "processes": get_world_size(),
            "config": self.config,
            "training": [_describe_case(case) for case in get_cases(trainer.train_dataset)],
            "validation": [_describe_case(case) for case in get_cases(trainer.val_dataset)],
        }
        write_file(self.path, json.dumps(record, indent=2, default=str).encode())


class Curves:
    """A handler that rewrites `curves.csv` after each epoch.

    Args:
        output_dir: the directory of the run.
        validator: the evaluator whose "val_mean_dice" is recorded.
    """

    def __init__(self, output_dir: str, validator: Engine) -> None:
        self.path = expand_user_path(output_dir) / CURVES
        self.validator = validator

    def attach(self, trainer: SliceTrainer) -> None:
        if is_main_process():
            trainer.add_event_handler(Events.STARTED, self._write_curves)  # those of a resumed run
            trainer.add_event_handler(TrainingEvents.RECORD_METRICS, self._append_epoch)

    def _append_epoch(self, trainer: SliceTrainer) -> None:
        epoch = trainer.state.epoch
        validation = self.validator.state
        dice = validation.metrics.get("val_mean_dice") if validation.epoch == epoch else None
        values = (epoch, trainer.state.metrics["train_loss"], dice)
        trainer.training_state.curves.append(dict(zip(CURVE_COLUMNS, values, strict=True)))
        self._write_curves(trainer)

    def _write_curves(self, trainer: SliceTrainer) -> None:
        if rows := trainer.training_state.curves:
            write_file(self.path, format_csv(CURVE_COLUMNS, rows).encode(), durable=False)
