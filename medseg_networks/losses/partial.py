"""Making any loss leave out what a case does not label."""

import torch
from torch import Tensor

from medseg_networks.utils.constants import IGNORE_LABEL

CERTAIN_LOGIT = 30.0


def mask_unlabelled(logits: Tensor, label: Tensor, labelled: Tensor) -> tuple[Tensor, Tensor]:
    """Return logits and a label on which a loss neither rewards nor penalises what is not labelled.

    An ignored voxel becomes background that is predicted with certainty, so it has no error and no gradient. The
    probability of a class that a sample does not label is added to that of the background, which contains it.

    Args:
        logits: (B, C, H, W), or (B, outputs, C, H, W).
        label: class indices (B, 1, H, W), or for regions (B, C, H, W) of 0 and 1. Both may hold `IGNORE_LABEL`.
        labelled: bool (B, at least C): whether each sample labels each class. Regions do not use it.
    """
    if logits.ndim > label.ndim:
        outputs = [mask_unlabelled(output, label, labelled) for output in logits.unbind(1)]
        return torch.stack([masked for masked, _ in outputs], 1), outputs[0][1]
    ignored = label == IGNORE_LABEL
    target = label.masked_fill(ignored, 0)
    if label.shape == logits.shape:
        return logits.masked_fill(ignored, -CERTAIN_LOGIT), target
    log_probabilities = logits.log_softmax(1)
    background, foreground = log_probabilities.tensor_split([1], 1)
    known = labelled[:, 1 : logits.shape[1], None, None]
    background = torch.cat([background, foreground.masked_fill(known, -torch.inf)], 1).logsumexp(1, keepdim=True)
    masked = [background.masked_fill(ignored, 0), foreground.masked_fill(ignored | ~known, -CERTAIN_LOGIT)]
    return torch.cat(masked, 1), target
