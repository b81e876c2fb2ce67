"""Running a network on several threads, each with a part of torch's own threads.

The operations of a compact network are too small to divide well between cores, and one OpenMP team would wait in
every operation for the thread that competes with the reader for a core.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from medseg_networks.utils.prefetch import prefetch_results

MAX_WORKER_COUNT = 2

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def get_worker_count(device: torch.device) -> int:
    """Return the number of threads that should call a network on `device` at once."""
    return min(MAX_WORKER_COUNT, torch.get_num_threads()) if device.type == "cpu" else 1


def _set_own_thread_count(thread_count: int) -> None:
    torch.get_num_threads()  # A thread's first call into torch would otherwise overwrite its setting.
    torch.set_num_threads(thread_count)


@contextmanager
def create_executor(worker_count: int, thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool whose workers each use `thread_count` of torch's threads."""
    previous_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(worker_count, initializer=_set_own_thread_count, initargs=(thread_count,)) as pool:
            yield pool
    finally:
        torch.set_num_threads(previous_count)  # The workers have also changed the default of new threads.


@contextmanager
def create_worker_pool(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool. Within the block, its workers and the caller each have their part of torch's threads."""
    thread_count = torch.get_num_threads() // worker_count
    with create_executor(worker_count, thread_count) as pool:
        torch.set_num_threads(thread_count)
        yield pool


@contextmanager
def create_parallel_map(device: torch.device, item_count: int) -> Iterator[Map]:
    """Yield an equivalent of `map` for so many calls of a network. It keeps the order, and bounds the memory."""
    worker_count = min(item_count, get_worker_count(device))
    if worker_count < 2:
        yield map
        return
    with create_worker_pool(worker_count) as pool:
        yield partial(prefetch_results, pool, depth=worker_count)
