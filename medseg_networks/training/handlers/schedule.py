"""The learning rate schedule."""

from ignite.engine import Engine, Events
from torch.optim import Optimizer

from medseg_networks.training.trainer import SliceTrainer


def count_steps(trainer: Engine) -> int:
    """Return the total number of steps. MONAI Label sets the trainer's `max_epochs`, not the config's `epochs`."""
    return (trainer.state.max_epochs or 0) * (trainer.state.epoch_length or 0)


def get_progress(trainer: SliceTrainer) -> float:
    """Return the fraction of the run that was completed before the current step, by time if it has a time limit."""
    progress = trainer.training_state.progress
    return (trainer.state.iteration - 1) / count_steps(trainer) if progress is None else progress


class PolySchedule:
    """A handler that applies a linear warm-up and a polynomial decay to zero to the learning rate.

    Args:
        optimizer: the optimizer whose learning rates are set.
        warmup: the fraction of the run in which the rate increases.
        power: the exponent of the decay.
    """

    def __init__(self, optimizer: Optimizer, warmup: float = 0.03, power: float = 0.9) -> None:
        self.optimizer = optimizer
        self.warmup = warmup
        self.power = power

    def attach(self, engine: SliceTrainer) -> None:
        engine.add_event_handler(Events.ITERATION_STARTED, self._set_learning_rate)

    def _set_learning_rate(self, trainer: SliceTrainer) -> None:
        progress = get_progress(trainer)
        if trainer.training_state.is_time_limited:
            warmup_progress = progress / max(self.warmup, 1e-9)
        else:
            warmup_progress = trainer.state.iteration / max(self.warmup * count_steps(trainer), 1)
        factor = min(1.0, warmup_progress) * (1 - progress) ** self.power
        for group in self.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
            trainer.state.metrics["learning_rate"] = group["lr"]
