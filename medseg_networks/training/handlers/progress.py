"""The progress bar and the log of a run."""

import logging
from time import monotonic

from ignite.engine import Engine, Events
from tqdm import tqdm

from medseg_networks.training.handlers.schedule import count_steps
from medseg_networks.training.state import TrainingEvents
from medseg_networks.training.trainer import SliceTrainer
from medseg_networks.utils.distributed import is_main_process

logger = logging.getLogger(__name__)


class Progress:
    """A handler that shows a progress bar on a terminal, and logs each epoch's loss and the remaining time.

    Args:
        validator: an evaluator whose metrics are logged after each of its runs.
    """

    def __init__(self, validator: Engine | None = None) -> None:
        self.validator = validator
        self._bar: tqdm = None
        self._start_time = 0.0
        self._start_iteration = 0

    def attach(self, engine: SliceTrainer) -> None:
        if not is_main_process():
            return
        engine.add_event_handler(Events.EPOCH_STARTED, self._open_bar)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._update_bar)
        engine.add_event_handler(TrainingEvents.REPORT_LOSS, self._log_epoch)
        engine.add_event_handler(Events.COMPLETED, self._close_bar)
        if self.validator:
            self.validator.add_event_handler(Events.COMPLETED, self._log_validation)

    def _open_bar(self, trainer: SliceTrainer) -> None:
        if self._bar is not None:
            return
        self._start_time = monotonic()
        self._start_iteration = trainer.state.iteration
        total = None if trainer.training_state.is_time_limited else count_steps(trainer)
        self._bar = tqdm(
            desc="training", initial=self._start_iteration, total=total, unit="step", leave=False, disable=None
        )

    def _update_bar(self) -> None:
        self._bar.update()

    def _log_epoch(self, trainer: SliceTrainer) -> None:
        state = trainer.state
        loss = state.metrics["train_loss"]
        self._bar.clear()
        if (progress := trainer.training_state.progress) is not None:
            logger.info("epoch %d  loss %.3f  %.0f %% done", state.epoch, loss, 100 * progress)
            return
        step_seconds = (monotonic() - self._start_time) / (state.iteration - self._start_iteration)
        remaining_time = tqdm.format_interval(step_seconds * (count_steps(trainer) - state.iteration))
        logger.info("epoch %d/%d  loss %.3f  %s left", state.epoch, state.max_epochs, loss, remaining_time)

    def _log_validation(self, validator: Engine) -> None:
        logger.info("  ".join(f"{name} {value:.4f}" for name, value in validator.state.metrics.items()))

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
            logger.info("trained for %s", tqdm.format_interval(monotonic() - self._start_time))
