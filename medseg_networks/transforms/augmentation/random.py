"""Random numbers for each sample of a batch."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def sample_uniform(batch: Tensor, low: float, high: float, prob: float = 1.0) -> Tensor:
    """Return a value for each sample, (B, 1, 1, 1): from `low` to `high` with probability `prob`, and otherwise 0."""
    value, chance = torch.rand(2, len(batch), 1, 1, 1, device=batch.device)
    return (low + (high - low) * value) * (chance < prob)


@cache
def _to_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    """It is cached because a copy to a GPU waits for all of its queued work."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def sample_choice(batch: Tensor, values: Sequence[float]) -> Tensor:
    """Return one of `values` for each sample, (B, 1, 1, 1)."""
    indices = torch.randint(len(values), (len(batch), 1, 1, 1), device=batch.device)
    return _to_device(tuple(values), batch.device)[indices]
