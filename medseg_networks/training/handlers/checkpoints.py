"""Saving the best weights of a run."""

import hashlib
import json
import logging
from collections.abc import Mapping
from os import PathLike
from typing import Any

from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from torch import nn

from medseg_networks.models.checkpoint import has_domain_statistics, save_weights
from medseg_networks.training.cache import VolumeCache
from medseg_networks.training.calibration import calibrate_weights
from medseg_networks.training.paths import fold_weights
from medseg_networks.training.provenance import (
    DATA_DIGEST,
    TRAINED_ON,
    collect_training_fingerprints,
    list_fingerprints,
)
from medseg_networks.training.state import TrainingEvents
from medseg_networks.training.trainer import SliceTrainer
from medseg_networks.training.weights_files import archive_initial_weights, back_up_weights, join_folds, lock_weights
from medseg_networks.utils.distributed import is_main_process
from medseg_networks.utils.files import expand_user_path

logger = logging.getLogger(__name__)

# The options that decide what the outputs mean and how the folds are divided.
LABEL_OPTIONS = ("labels", "regions", "label_scheme", "label_schemes", "folds")


class WeightsSaver:
    """A handler that saves the weights with the best validation score, or without validation cases the last ones.

    The last epoch is always validated. The weights record hashes of the cases that they were trained on, and at the
    end of the run the calibration of quality control. A second run that would write the same file is rejected.

    Args:
        network: the network to save, unless the run has an averaged one.
        path: the bundle's weights. A file that is there before the run is kept in `previous/` beside it.
        validator: the evaluator of the validation cases.
        fold: a cross-validation fold saves its weights separately, and finally replaces `path` by the ensemble of all
            finished folds.
        config: the config of the run. Only folds with the same label options are joined.
    """

    def __init__(
        self,
        network: nn.Module,
        path: str | PathLike[str],
        validator: SupervisedEvaluator,
        fold: int | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.network = network
        self.bundle_path = expand_user_path(path)
        self.path = fold_weights(path, fold)
        self.validator = validator
        self.fold = fold
        self.label_options = {name: (config or {}).get(name) for name in LABEL_OPTIONS}
        self._records: dict[str, Any] = {}

    def attach(self, engine: SliceTrainer) -> None:
        engine.training_state.fold = self.fold
        if is_main_process():
            engine.add_event_handler(TrainingEvents.PREPARE_DATA, self._acquire_lock)
            engine.add_event_handler(Events.STARTED, self._create_records)
            engine.add_event_handler(Events.COMPLETED, self._finish_run)
        engine.add_event_handler(TrainingEvents.SAVE_WEIGHTS, self._save_if_best)

    def _acquire_lock(self, trainer: SliceTrainer) -> None:
        """This also fails before the first step if the directory is not writable."""
        trainer.training_state.exit_stack.enter_context(lock_weights(self.bundle_path, self.fold))

    def _create_records(self, trainer: SliceTrainer) -> None:
        state = trainer.training_state
        trained_on = collect_training_fingerprints(trainer.train_dataset, trainer.val_dataset)
        trained_on = (trained_on | state.inherited_fingerprints | set(state.unlabelled_fingerprints)) - {""}
        data_digest = hashlib.sha256(json.dumps([state.data_digest, self.label_options]).encode()).hexdigest()
        self._records = {TRAINED_ON: sorted(trained_on), DATA_DIGEST: data_digest}
        if count := sum(case.get("image") in trained_on for case in list_fingerprints(trainer.val_dataset)):
            logger.warning(
                "%d validation scans are not held out: they are also training scans, of this run or of start_from",
                count,
            )

    def _save_if_best(self, trainer: SliceTrainer) -> None:
        epoch = trainer.state.epoch
        validation = self.validator.state
        if validation.epoch_length:
            if epoch == trainer.state.max_epochs and validation.epoch != epoch:
                self.validator.run(epoch)
            if validation.epoch == epoch and is_main_process() and not self.path.exists():
                # The best weights of a resumed run have been deleted, so their score no longer applies.
                validation.best_metric = validation.metrics[validation.key_metric_name]
                validation.best_metric_epoch = epoch
            if validation.best_metric_epoch != epoch:
                return
        if is_main_process():
            self._write_weights(trainer)
        trainer.training_state.saved_epoch = epoch

    def _write_weights(self, trainer: SliceTrainer) -> None:
        state = trainer.training_state
        if not state.saved_epoch:
            back_up_weights(self.path)
        network = self.network if state.averaged_network is None else state.averaged_network
        save_weights(network, self.path, getattr(self.validator.inferer, "settings", {}), self._records)

    def _finish_run(self, trainer: SliceTrainer) -> None:
        state = self.validator.state
        score = f"{state.key_metric_name} {state.best_metric:.4f}" if state.epoch_length else "no validation cases"
        epoch = trainer.training_state.saved_epoch
        logger.info("wrote the weights of epoch %d (%s) to %s", epoch, score, self.path.resolve())
        # A finished run that is resumed has been calibrated already, unless it was killed just before.
        if isinstance(trainer.train_dataset, VolumeCache) and not has_domain_statistics(self.path):
            validation_cases: Any = trainer.val_dataset or []
            calibrate_weights(self.path, self.network, self.validator.inferer, trainer.train_dataset, validation_cases)
        if self.fold is None:
            archive_initial_weights(self.path)
        else:
            join_folds(self.bundle_path, self.fold)
