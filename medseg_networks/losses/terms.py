"""The terms that the losses are made of."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from medseg_networks.errors import MedsegError

SMOOTH = 1e-5


class Terms:
    """One output against its label, in float32. What several terms need is computed once.

    Args:
        logits: (B, C, H, W).
        label: for softmax, class indices (B, 1, H, W) or one-hot (B, C, H, W); for sigmoid, (B, C, H, W) of 0 and 1.
        sigmoid: whether the channels are regions that may overlap.
    """

    def __init__(self, logits: Tensor, label: Tensor, sigmoid: bool) -> None:
        indices = label.shape == logits[:, :1].shape and not sigmoid
        if not sigmoid and logits.shape[1] == 1:
            raise MedsegError("a softmax over one channel is always 1: use two output channels, or sigmoid=True")
        if not indices and label.shape != logits.shape:
            raise MedsegError(f"a label of shape {tuple(label.shape)} does not fit logits of {tuple(logits.shape)}")
        self.sigmoid = sigmoid
        # Reductions over a handful of classes vectorise along the pixels only if each class is a contiguous plane.
        self.logits = logits.contiguous().float()
        self.truth = torch.zeros_like(self.logits).scatter_(1, label.long(), 1.0) if indices else label.float()

    @cached_property
    def _log_probability(self) -> Tensor:
        return self.logits.log_softmax(1)

    @cached_property
    def probability(self) -> Tensor:
        return self.logits.sigmoid() if self.sigmoid else self._log_probability.exp()

    @cached_property
    def _negative_log_likelihood(self) -> Tensor:
        """−log of the probability given to the truth, for each decision."""
        if self.sigmoid:
            return F.binary_cross_entropy_with_logits(self.logits, self.truth, reduction="none")
        return -(self._log_probability * self.truth).sum(1)

    def compute_cross_entropy(self) -> Tensor:
        return self._negative_log_likelihood.mean()

    def compute_focal(self) -> Tensor:
        """Cross-entropy weighted by (1 − p)², that is γ = 2."""
        return (torch.expm1(-self._negative_log_likelihood).square() * self._negative_log_likelihood).mean()

    def compute_dice(self) -> Tensor:
        """1 − 2Σyp / (Σy² + Σp²), summed over the whole batch and averaged over the channels."""
        p = self.probability
        y = self.truth
        pixels = (0, 2, 3)
        return 1 - ((2 * (p * y).sum(pixels) + SMOOTH) / ((p * p).sum(pixels) + y.sum(pixels) + SMOOTH)).mean()
