"""Fitting a run into a time limit."""

from time import monotonic

from ignite.engine import Events
from monai.engines import SupervisedEvaluator

from medseg_networks.errors import MedsegError
from medseg_networks.training.state import TrainingEvents
from medseg_networks.training.trainer import SliceTrainer
from medseg_networks.utils.distributed import broadcast_object

UNLIMITED_EPOCHS = 10**9
MAX_VALIDATION_FRACTION = 0.05
# Reserved for the last validation, and for loading, segmenting and scoring for the report.
RESERVED_VALIDATION_COUNT = 4
RESERVED_SECONDS = 10.0
MAX_RESERVED_FRACTION = 0.3


class TimeBudget:
    """A handler that ends the run after `minutes` in total, and validates as often as 5 % of the time allows.

    The timer starts at construction, so it includes the preparation of the cases. The handler maintains `progress` and
    `elapsed_seconds` of the `TrainingState`.

    Args:
        minutes: the time limit.
        validator: the evaluator of the validation cases.
    """

    def __init__(self, minutes: float, validator: SupervisedEvaluator) -> None:
        if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes > 0:
            raise MedsegError(f"minutes must be a number above 0, got {minutes!r}")
        self.seconds = 60 * minutes
        self.validator = validator
        self._last_time = monotonic()
        self._total_validation_seconds = 0.0
        self._last_validation_seconds = 0.0

    def attach(self, trainer: SliceTrainer) -> None:
        trainer.state.max_epochs = UNLIMITED_EPOCHS
        trainer.training_state.progress = 0.0
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._update_progress)
        trainer.add_event_handler(TrainingEvents.VALIDATE, self._validate_if_due)

    def _measure_interval(self, trainer: SliceTrainer) -> float:
        """Return the seconds since the last call, by the clock of rank 0, and add them to `elapsed_seconds`."""
        now = monotonic()
        interval = broadcast_object(now - self._last_time)
        self._last_time = now
        trainer.training_state.elapsed_seconds += interval
        return interval

    def _update_progress(self, trainer: SliceTrainer) -> None:
        state = trainer.training_state
        step_seconds = self._measure_interval(trainer)
        reserved_seconds = min(
            RESERVED_VALIDATION_COUNT * self._last_validation_seconds + RESERVED_SECONDS,
            MAX_RESERVED_FRACTION * self.seconds,
        )
        remaining_seconds = self.seconds - reserved_seconds - state.elapsed_seconds
        if remaining_seconds <= 0:
            state.progress = 1.0
            trainer.state.max_epochs = trainer.state.epoch
            trainer.terminate_epoch()
        elif trainer.state.iteration > 1:  # The first interval includes the preparation of the cases.
            progress = state.progress or 0.0
            state.progress = progress + (1 - progress) * step_seconds / (step_seconds + remaining_seconds)

    def _validate_if_due(self, trainer: SliceTrainer) -> None:
        expected_seconds = self._total_validation_seconds + self._last_validation_seconds
        is_due = expected_seconds <= MAX_VALIDATION_FRACTION * trainer.training_state.elapsed_seconds
        if is_due and self.validator.state.epoch_length:
            self.validator.run(trainer.state.epoch)
            self._last_validation_seconds = self._measure_interval(trainer)
            self._total_validation_seconds += self._last_validation_seconds
