"""Validating and saving a moving average of the weights."""

from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from torch import nn

from medseg_networks.errors import MedsegError
from medseg_networks.training.moving_average import MovingAverage
from medseg_networks.training.trainer import SliceTrainer


class WeightAveraging:
    """A handler that keeps an exponential moving average of the weights, which is validated and saved in their stead.

    Args:
        network: the network that is trained.
        validator: the evaluator, whose network is replaced by the average.
        decay: the factor on the previous average in each step, such as 0.999.
    """

    def __init__(self, network: nn.Module, validator: SupervisedEvaluator, decay: float) -> None:
        if not isinstance(decay, float) or not 0 < decay < 1:
            raise MedsegError(f"weight_averaging must be null or a decay between 0 and 1, such as 0.999, got {decay!r}")
        self.average = MovingAverage(network, decay)
        self.validator = validator

    def attach(self, trainer: SliceTrainer) -> None:
        trainer.training_state.checkpointables["averaged_network"] = self.average
        trainer.add_event_handler(Events.STARTED, self._publish_average)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._update_average)

    def _publish_average(self, trainer: SliceTrainer) -> None:
        trainer.training_state.averaged_network = self.average.network
        self.validator.network = self.average.network

    def _update_average(self, trainer: SliceTrainer) -> None:
        self.average.update_weights(trainer.state.iteration)
