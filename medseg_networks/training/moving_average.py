"""An exponential moving average (EMA) of a network's weights."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property

import torch
from torch import Tensor, nn

WARMUP_STEPS = 10


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


class MovingAverage:
    """A copy of a network that follows its parameters and its BatchNorm statistics.

    The source is only read, so a CUDA graph that has captured its tensors stays valid. At step t the decay is
    min(`decay`, t / (t + 10)), so that the initial weights vanish from the average of a short run.

    Args:
        source: the network that is trained.
        decay: the factor on the previous average in each step.
    """

    def __init__(self, source: nn.Module, decay: float) -> None:
        self.source = source
        self.decay = decay

    @cached_property
    def network(self) -> nn.Module:
        """The average, in evaluation mode. It is copied on first use, so after the initial weights are loaded."""
        return deepcopy(self.source).requires_grad_(False).eval()

    @cached_property
    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        return _list_float_tensors(self.network), _list_float_tensors(self.source)

    def update_weights(self, step: int) -> None:
        """Add the source's weights after `step`, which counts from 1, to the average."""
        decay = min(self.decay, step / (step + WARMUP_STEPS))
        torch._foreach_lerp_(*self._tensors, 1 - decay)

    def state_dict(self) -> Mapping[str, Tensor]:
        return self.network.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict(state)
