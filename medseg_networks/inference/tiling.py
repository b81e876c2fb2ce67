"""The positions of windows on an image, and the weighting of their logits."""

from collections.abc import Callable, Sequence
from itertools import batched, product
from types import EllipsisType
from typing import NamedTuple

import torch
from monai.data.utils import compute_importance_map
from torch import Tensor
from torch.nn import functional as F


class WindowPosition(NamedTuple):
    """Along one axis, a window's first pixel, and whether the window is mirrored for the network."""

    start: int
    mirrored: bool


def compute_window_offsets(side: int, window: int, overlap: float) -> list[int]:
    """Return the offsets that MONAI's `sliding_window_inference` uses. A shorter side is centred in one window."""
    if side <= window:
        return [-((window - side) // 2)]
    return [*range(0, side - window, max(1, int(window * (1 - overlap)))), side - window]


def _compute_positions(side: int, window: int, overlap: float, mirror: bool) -> list[WindowPosition]:
    offsets = compute_window_offsets(side, window, overlap) * (2 if mirror and side <= window else 1)
    return [WindowPosition(start, mirror and index % 2 == 1) for index, start in enumerate(offsets)]


def _flip_windows(windows: Tensor, top: WindowPosition, left: WindowPosition) -> Tensor:
    """Mirror (…, rows, columns) along the axes whose position is mirrored. This is its own inverse."""
    axes = [axis for axis, position in ((-2, top), (-1, left)) if position.mirrored]
    return windows.flip(axes) if axes else windows


class Tiling:
    """Windows at each combination of `tops` and `lefts`, with Gaussian weights.

    Args:
        size: the image's rows and columns.
        roi_size: the window's.
        overlap: the smallest fraction by which neighbouring windows overlap.
        mirror_axes: along these, every other window is mirrored, so that overlaps give test-time augmentation at no
            cost. The Gaussian is then twice as wide. A side with only one window is run both ways.
        device: that of the images.
    """

    def __init__(
        self,
        size: Sequence[int],
        roi_size: Sequence[int],
        overlap: float,
        mirror_axes: Sequence[int],
        device: torch.device,
    ) -> None:
        self.tops = _compute_positions(size[0], roi_size[0], overlap, 0 in mirror_axes)
        self.lefts = _compute_positions(size[1], roi_size[1], overlap, 1 in mirror_axes)
        self.weight = compute_importance_map(tuple(roi_size), "gaussian", 0.25 if mirror_axes else 0.125, device)

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    def _get_box(self, top: WindowPosition, left: WindowPosition) -> tuple[EllipsisType, slice, slice]:
        """Return a window's index into the padded image."""
        row = top.start - self.tops[0].start
        column = left.start - self.lefts[0].start
        return ..., slice(row, row + self.weight.shape[0]), slice(column, column + self.weight.shape[1])

    def compute_logits(self, images: Tensor, predict: Callable[[Tensor], Tensor], batch_size: int) -> Tensor:
        """Run the network on all windows.

        Args:
            images: (N, C, rows, columns).
            predict: receives the N windows of one or more positions, ordered by position.
            batch_size: the largest number of windows in a call, unless N is larger.

        Returns:
            The weighted mean of the windows' logits, (N, classes, rows, columns).
        """
        rows, columns = images.shape[2:]
        height, width = self.weight.shape
        top = -self.tops[0].start
        left = -self.lefts[0].start
        padded = F.pad(images, (left, max(0, width - columns - left), top, max(0, height - rows - top)))
        weights = self.weight.new_zeros(padded.shape[2:])
        sums = None
        for batch in batched(product(self.tops, self.lefts), max(1, batch_size // len(images))):
            windows = [_flip_windows(padded[self._get_box(*position)], *position) for position in batch]
            logits = predict(torch.cat(windows))
            if sums is None:
                sums = logits.new_zeros(len(images), logits.shape[1], *padded.shape[2:])
            for position, window_logits in zip(batch, logits.split(len(images)), strict=True):
                sums[self._get_box(*position)].addcmul_(_flip_windows(window_logits, *position), self.weight)
                weights[self._get_box(*position)] += self.weight
        assert sums is not None
        return sums.div_(weights)[..., top : top + rows, left : left + columns]
