"""Resampling slices, and turning logits into labels of another size."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from medseg_networks.transforms.regions import convert_regions_to_labels

CHUNK_VALUES = 2**23
MIN_VALUES_FOR_BOUNDARIES = 2**19  # Smaller slices are faster to resample whole.
_MIXED = 255


def resize_slices(slices: Tensor, size: Sequence[int], antialias: bool = False) -> Tensor:
    """Resample (N, C, H, W) to `size` over the same field of view, so that nothing shifts."""
    if tuple(slices.shape[2:]) == tuple(size):
        return slices
    antialias = antialias and (size[0] < slices.shape[2] or size[1] < slices.shape[3])
    return F.interpolate(slices, tuple(size), mode="bilinear", antialias=antialias)


class SliceResampler:
    """Linear resampling across slices, over the same extent. Thin slices are averaged, so none is dropped.

    Args:
        source_count: the number of input slices.
        target_count: the number of output slices.

    Attributes:
        nearest: for each output slice, the index of the input slice that contains its centre.
        starts, stops: for each output slice, the range of the input slices that it depends on.
    """

    def __init__(self, source_count: int, target_count: int) -> None:
        self.ratio = source_count / target_count
        self.centres = (np.arange(target_count) + 0.5) * self.ratio
        self.nearest = self.centres.astype(int)
        # An output slice spans at least one input slice, and takes each by the length of their intersection.
        self.radius = max(self.ratio, 1) / 2
        self.starts = np.floor(self.centres - self.radius + 1e-6).astype(int).clip(0)
        self.stops = np.ceil(self.centres + self.radius - 1e-6).astype(int).clip(max=source_count)

    def resample(self, slices: Tensor, start: int, stop: int, offset: int = 0) -> Tensor:
        """Return the output slices from `start` to before `stop`. `slices[0]` is the input slice of index `offset`."""
        if self.ratio == 1:
            return slices[start - offset : stop - offset]
        result = slices.new_zeros(stop - start, *slices.shape[1:], dtype=torch.float32)
        for output, index in zip(result, range(start, stop), strict=True):
            sources = np.arange(self.starts[index], self.stops[index])
            centre = self.centres[index]
            weights = np.minimum(sources + 1, centre + self.radius) - np.maximum(sources, centre - self.radius)
            for source, weight in zip(sources - offset, weights / weights.sum(), strict=True):
                output.add_(slices[source], alpha=weight)
        return result


def _select_labels(logits: Tensor, region_labels: Sequence[int] | None) -> Tensor:
    return convert_regions_to_labels(logits, region_labels) if region_labels else logits.max(1).indices.byte()


def to_labels(logits: Tensor, size: Sequence[int], region_labels: Sequence[int] | None = None) -> Tensor:
    """Logits (N, C, H, W) → uint8 labels (N, *size), resampling a bounded number of values at a time.

    The logits are of classes or, given their `region_labels`, of nested regions.
    """
    values = logits.shape[1] * size[0] * size[1]
    if logits.is_cpu and values >= max(MIN_VALUES_FOR_BOUNDARIES, 2 * logits[0].numel()):
        return _resample_boundaries(logits, size, region_labels)
    return torch.cat(
        [
            _select_labels(resize_slices(chunk, size), region_labels)
            for chunk in logits.split(max(1, CHUNK_VALUES // values))
        ]
    )


def _resample_boundaries(logits: Tensor, size: Sequence[int], region_labels: Sequence[int] | None) -> Tensor:
    """Interpolate only at boundaries: between four pixels of one label, no other label has the largest logit."""
    coarse = np.pad(_select_labels(logits, region_labels).numpy(), ((0, 0), (1, 1), (1, 1)), "edge")
    cells = coarse[:, 1:, 1:].copy()
    cells[(cells != coarse[:, :-1, 1:]) | (cells != coarse[:, 1:, :-1]) | (cells != coarse[:, :-1, :-1])] = _MIXED
    down, across = ((np.arange(side) + 0.5) / side for side in size)
    labels = cells.take((across * logits.shape[3] + 0.5).astype(int), 2)
    labels = labels.take((down * logits.shape[2] + 0.5).astype(int), 1)
    for plane, slice_logits in zip(labels, logits.split(1), strict=True):
        rows, columns = np.divmod(np.flatnonzero(plane == _MIXED), size[1])
        if len(rows):
            points = torch.from_numpy(2 * np.stack([across[columns], down[rows]], 1) - 1).float()[None, None]
            between = F.grid_sample(slice_logits, points, padding_mode="border", align_corners=False)
            plane[rows, columns] = _select_labels(between, region_labels).flatten().numpy()
    return torch.from_numpy(labels)
