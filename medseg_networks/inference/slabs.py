"""Streaming a volume's logits along its slices, from 2D windows or from overlapping slabs."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np
import torch
from monai.data.utils import compute_importance_map
from torch import Tensor
from torch.nn import functional as F

from medseg_networks.inference.tiling import Tiling, compute_window_offsets
from medseg_networks.nets.slabs import to_slabs, to_slices
from medseg_networks.transforms.resampling import CHUNK_VALUES, SliceResampler
from medseg_networks.utils.workers import create_parallel_map


@dataclass(frozen=True)
class LogitStream:
    """Yields the logits (N, classes, rows, columns) of consecutive slices, from the first to the last.

    Attributes:
        read_inputs: returns the network's input (N, C, rows, columns) for the slices from a start to before a stop.
        slice_count: the number of slices.
        tiling: the windows in plane.
        predict: the network, as a function of windows.
        batch_size: the number of windows in a call of the network.
        depth: the number of slices in a slab, or None for 2D windows.
        overlap: the smallest fraction by which consecutive slabs overlap.
        end_chunk: receives the number of slices of each chunk or slab, on the thread that has just predicted it.
    """

    read_inputs: Callable[[int, int], Tensor]
    slice_count: int
    tiling: Tiling
    predict: Callable[[Tensor], Tensor]
    batch_size: int
    depth: int | None
    overlap: float
    end_chunk: Callable[[int], None] = lambda _: None

    def __iter__(self) -> Generator[Tensor, None, None]:
        """Closing the generator ends its worker threads, and restores torch's thread count."""
        return self._iter_slices() if self.depth is None else self._iter_slabs(self.depth)

    def _iter_slices(self) -> Generator[Tensor, None, None]:
        device = self.tiling.weight.device
        # Chunks are equal, so that the workers end together.
        chunk_count = ceil(self.slice_count / max(1, self.batch_size // len(self.tiling)))
        bounds = [index * self.slice_count // chunk_count for index in range(chunk_count + 1)]
        with create_parallel_map(device, chunk_count) as map_in_parallel:
            yield from map_in_parallel(self._predict_slices, pairwise(bounds))

    def _predict_slices(self, bounds: tuple[int, int]) -> Tensor:
        logits = self.tiling.compute_logits(self.read_inputs(*bounds), self.predict, self.batch_size)
        self.end_chunk(len(logits))
        return logits

    def _iter_slabs(self, depth: int) -> Generator[Tensor, None, None]:
        offsets = compute_window_offsets(self.slice_count, depth, self.overlap)
        if self.slice_count <= depth:
            padding = (0, 0, 0, 0, 0, 0, -offsets[0], depth - self.slice_count + offsets[0])
            logits = self._predict_slab(F.pad(self.read_inputs(0, self.slice_count), padding))
            yield logits[-offsets[0] :][: self.slice_count]
            return
        weight = compute_importance_map((depth,), "gaussian")
        weight_sums = torch.zeros(self.slice_count)
        for start in offsets:
            weight_sums[start : start + depth] += weight
        carried = None
        for start, next_start in zip(offsets, [*offsets[1:], self.slice_count], strict=True):
            logits = self._predict_slab(self.read_inputs(start, start + depth))
            logits *= (weight / weight_sums[start : start + depth]).to(logits.device)[:, None, None, None]
            if carried is not None:
                logits[: len(carried)] += carried
            carried = logits[next_start - start :]
            yield logits[: next_start - start]

    def _predict_slab(self, slices: Tensor) -> Tensor:
        def predict_slices(windows: Tensor) -> Tensor:
            return to_slices(self.predict(to_slabs(windows, len(slices))))

        logits = self.tiling.compute_logits(slices, predict_slices, self.batch_size * len(slices))
        self.end_chunk(len(logits))
        return logits


def resample_stream(
    chunks: Iterable[Tensor], source_count: int, target_count: int, offset: int = 0
) -> Iterator[tuple[int, Tensor]]:
    """Resample consecutive slices of a volume of `source_count` slices to those of one of `target_count` slices.

    Args:
        chunks: the slices, (N, …) at a time.
        source_count, target_count: the lengths of the whole volumes.
        offset: the index of the first slice.

    Yields:
        Chunks of the target slices that depend only on the given ones, each after the index of its first slice.
    """
    resampler = SliceResampler(source_count, target_count)
    pending: list[Tensor] = []  # It begins at `offset`.
    done_count = int(np.searchsorted(resampler.starts, offset))
    for chunk in chunks:
        slices = torch.cat([*pending, chunk]) if pending else chunk
        ready_count = int(np.searchsorted(resampler.stops, offset + len(slices), "right"))
        step = max(1, CHUNK_VALUES // slices[0].numel())
        for start in range(done_count, ready_count, step):
            yield start, resampler.resample(slices, start, min(start + step, ready_count), offset)
        done_count = max(done_count, ready_count)
        used_count = min(len(slices), int(resampler.starts[min(done_count, target_count - 1)]) - offset)
        pending = [slices[used_count:]] if used_count < len(slices) else []
        offset += used_count
