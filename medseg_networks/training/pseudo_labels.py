"""The tensor operations of self-training."""

import torch
from torch import Tensor

from medseg_networks.utils.constants import IGNORE_LABEL

BOX_SIDE_RANGE = (0.3, 0.7)  # as fractions of the window


def compute_pseudo_labels(logits: Tensor, threshold: float, has_regions: bool) -> Tensor:
    """Convert a teacher's logits to labels, with `IGNORE_LABEL` where its confidence is low.

    Args:
        logits: (B, C, …).
        threshold: the minimum probability of the predicted class, or of the decision for a region.
        has_regions: whether each channel is an independent region, with a sigmoid.

    Returns:
        uint8 class indices (B, 1, …), or for regions (B, C, …) of 0 and 1.
    """
    logits = logits.float().contiguous()
    if has_regions:
        confidence = logits.abs().sigmoid()
        labels = logits > 0
    else:
        confidence, labels = logits.softmax(1).max(1, keepdim=True)
    return labels.byte().masked_fill(confidence < threshold, IGNORE_LABEL)


def apply_cutmix(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Replace a random rectangle of each sample by that of the previous sample in the batch (CutMix).

    Args:
        images: (B, C, H, W) or (B, C, depth, H, W). The rectangle is the same in all slices of a slab.
        labels: of the same size, with any number of channels.

    Returns:
        The mixed images and labels.
    """
    intervals = []
    for size in images.shape[-2:]:
        length = torch.empty(len(images), 1, device=images.device).uniform_(*BOX_SIDE_RANGE)
        start = torch.rand_like(length) * (1 - length)
        positions = (torch.arange(size, device=images.device) + 0.5) / size
        intervals.append((positions >= start) & (positions < start + length))
    rows, columns = intervals
    box = (rows[:, :, None] & columns[:, None, :]).unflatten(0, (-1, *[1] * (images.ndim - 3)))
    return torch.where(box, images.roll(1, 0), images), torch.where(box, labels.roll(1, 0), labels)
