"""Selecting a device and a dtype, and measuring free memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from medseg_networks.errors import check_choice
from medseg_networks.utils.resources import get_available_memory

logger = logging.getLogger(__name__)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DEFAULT_MEMORY_POOL = (0, 0)


def has_cuda_kernels(device: torch.device | str) -> bool:
    """Return whether the installed torch can run on a CUDA device. Allocation succeeds even where it cannot."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return False
    return True


def select_cuda_or_cpu(cuda_device: str) -> torch.device:
    """Select a CUDA device if it is usable, and otherwise the CPU.

    Args:
        cuda_device: such as "cuda" or "cuda:1".

    Returns:
        The device. A warning is logged if torch has no kernels for the GPU.
    """
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if has_cuda_kernels(cuda_device):
        return torch.device(cuda_device)
    logger.warning(
        "torch %s has no kernels for the GPU %s (compute capability %d.%d), so the CPU is used; install a build of "
        "torch that supports it",
        torch.__version__,
        torch.cuda.get_device_name(cuda_device),
        *torch.cuda.get_device_capability(cuda_device),
    )
    return torch.device("cpu")


def best_device() -> torch.device:
    """Select the default device.

    Returns:
        The current CUDA device if there is one that torch has kernels for, and otherwise the CPU.
    """
    return select_cuda_or_cpu("cuda")


def select_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Select the dtype to compute in.

    Args:
        device: the device that computes.
        precision: "bf16", "fp16", "fp32", or "auto", which selects 16 bits only where the hardware supports them.

    Returns:
        The dtype for `create_autocast`.
    """
    check_choice("precision", precision, ("auto", *DTYPES))
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        # torch's bf16 kernels need the instruction set to be enabled as well as present.
        return torch.bfloat16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else torch.float32
    return torch.float32


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Create a context for mixed precision in `dtype`. For float32 it disables autocast."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype=dtype)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that new tensors on `device` can take.

    On a GPU this includes the unused blocks of torch's caching allocator, except those in the private pool of a CUDA
    graph, which only that graph can use.
    """
    if device.type != "cuda":
        return get_available_memory()
    index = torch.cuda.current_device() if device.index is None else device.index
    cached_bytes = sum(
        segment["total_size"] - segment["active_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == index and tuple(segment["segment_pool_id"]) == DEFAULT_MEMORY_POOL
    )
    return torch.cuda.mem_get_info(index)[0] + cached_bytes


@contextmanager
def enable_cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN select its algorithms by timing them within the block, unless deterministic ones are required."""
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
