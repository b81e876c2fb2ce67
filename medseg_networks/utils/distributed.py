"""Process groups under `torchrun`. A single process is rank 0 of 1."""

import logging
import os

import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from medseg_networks.errors import MedsegError
from medseg_networks.utils.device import select_cuda_or_cpu


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    return dist.get_rank() if _is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if _is_initialized() else 1


def is_main_process() -> bool:
    """Return whether this process is rank 0, which writes the files and the log."""
    return get_rank() == 0


def process_device() -> torch.device:
    """Select the device of a process that `torchrun` started.

    Returns:
        The GPU with the index `LOCAL_RANK`, or the CPU if there is no usable GPU.
    """
    if "LOCAL_RANK" not in os.environ:
        raise MedsegError("multi_gpu_train.json needs torchrun: torchrun --nproc_per_node N -m monai.bundle run …")
    return select_cuda_or_cpu(f"cuda:{os.environ['LOCAL_RANK']}")


def join_processes(device: torch.device | str) -> None:
    """Initialize the process group, unless a host has done so.

    Args:
        device: this process's device, which selects the backend: NCCL for a GPU and gloo for the CPU.
    """
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    if not _is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    if not is_main_process():
        logging.getLogger(__package__).setLevel(logging.WARNING)


def check_process_group() -> None:
    """Reject several processes without a process group, which would train separately and overwrite the same files."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ and not _is_initialized():
        raise MedsegError(
            "torchrun started several processes: add multi_gpu_train.json after train.json in --config_file"
        )


def all_gather[T](value: T) -> list[T]:
    """Return the values of all processes, ordered by rank."""
    values = [value] * get_world_size()
    if _is_initialized():
        dist.all_gather_object(values, value)
    return values


def broadcast_object[T](value: T) -> T:
    """Return the value of rank 0 in every process."""
    values = [value]
    if _is_initialized():
        dist.broadcast_object_list(values)
    return values[0]


def unwrap_ddp(network: nn.Module) -> nn.Module:
    return network.module if isinstance(network, DistributedDataParallel) else network


def broadcast_buffers(network: nn.Module) -> None:
    """Copy the BatchNorm statistics of rank 0 to all replicas, which DDP does only before a training step."""
    for buffer in network.buffers() if _is_initialized() else ():
        dist.broadcast(buffer, 0)
