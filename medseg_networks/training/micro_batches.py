"""Choosing the number of micro-batches with which a training step fits into memory."""

from copy import deepcopy
from math import ceil

import torch
from torch import Tensor, nn

from medseg_networks.nets.slabs import adapt_to_windows
from medseg_networks.utils.device import create_autocast, get_free_memory

MIN_MICRO_BATCH_SIZE = 2  # BatchNorm needs two samples.
ACTIVATION_MEMORY_FRACTION = 0.5  # The rest is for the gradients, the optimizer state and the loss.


def measure_sample_memory(network: nn.Module, images: Tensor, dtype: torch.dtype) -> int:
    """Measure the activations that a forward pass saves for the backward pass, on a copy of `network`.

    Args:
        network: the network to train.
        images: a batch of its inputs.
        dtype: the autocast dtype.

    Returns:
        The bytes per sample.
    """
    storage_sizes: dict[int, int] = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storage_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    probe = images[:MIN_MICRO_BATCH_SIZE].clone()
    hooks = torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor)
    with hooks, create_autocast(images.device, dtype):
        adapt_to_windows(deepcopy(network).train(), probe.ndim - 2)(probe)
    return sum(storage_sizes.values()) // len(probe)


def count_micro_batches(network: nn.Module, images: Tensor, dtype: torch.dtype, minimum: int = 1) -> int:
    """Compute into how many micro-batches `images` must be split for the free memory of their device.

    Args:
        network: the network to train.
        images: a batch of its inputs.
        dtype: the autocast dtype.
        minimum: a lower bound, which applies as far as the batch size allows.

    Returns:
        The number of micro-batches, at least 1.
    """
    required_bytes = len(images) * measure_sample_memory(network, images, dtype)
    available_bytes = max(1.0, get_free_memory(images.device) * ACTIVATION_MEMORY_FRACTION)
    count = max(minimum, ceil(required_bytes / available_bytes))
    return max(1, min(count, len(images) // MIN_MICRO_BATCH_SIZE))
