"""The losses that configs name."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medseg_networks.errors import MedsegError, check_flags
from medseg_networks.losses.ms_ssim import compute_ms_ssim
from medseg_networks.losses.terms import Terms


class _Loss(nn.Module):
    """Takes logits (B, C, H, W), or (B, outputs, C, H, W) whose losses are summed.

    Args:
        sigmoid: whether the channels are regions that may overlap, rather than exclusive classes.
        output_weights: the factor on each output's loss; by default 1.
    """

    def __init__(self, sigmoid: bool, output_weights: Sequence[float] | None) -> None:
        super().__init__()
        check_flags(sigmoid=sigmoid)
        self.sigmoid = sigmoid
        self.output_weights = output_weights

    def combine_terms(self, terms: Terms) -> Tensor:
        raise NotImplementedError

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        outputs = logits.unbind(1) if logits.ndim == 5 else (logits,)
        weights = self.output_weights or [1.0] * len(outputs)
        if len(weights) != len(outputs):
            raise MedsegError(
                f"the loss has {len(weights)} output_weights, but the network gave {len(outputs)} outputs"
            )
        with torch.autocast(logits.device.type, enabled=False):
            losses = [
                w * self.combine_terms(Terms(x, label, self.sigmoid)) for w, x in zip(weights, outputs, strict=True)
            ]
            return torch.stack(losses).sum()


class WeightedLoss(_Loss):
    """ce · CE + dice · Dice + ssim · (1 − MS-SSIM): ConvWin-UNet's loss. A term of weight 0 is not computed.

    Args:
        ce: the weight of the cross-entropy.
        dice: the weight of the Dice loss.
        ssim: the weight of the MS-SSIM loss.
    """

    def __init__(
        self,
        ce: float = 1.0,
        dice: float = 1.0,
        ssim: float = 1.0,
        sigmoid: bool = False,
        output_weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(sigmoid, output_weights)
        if min(ce, dice, ssim) < 0 or ce + dice + ssim == 0:
            raise MedsegError(f"ce, dice and ssim must be 0 or more and not all 0, got {ce}, {dice} and {ssim}")
        self.ce = ce
        self.dice = dice
        self.ssim = ssim

    def combine_terms(self, terms: Terms) -> Tensor:
        total = terms.logits.new_zeros(())
        if self.ce:
            total = total + self.ce * terms.compute_cross_entropy()
        if self.dice:
            total = total + self.dice * terms.compute_dice()
        if self.ssim:
            total = total + self.ssim * (1 - compute_ms_ssim(terms.probability, terms.truth))
        return total


class RLUNetLoss1(WeightedLoss):
    """RL-Unet's L1: 0.3 CE + 0.7 Dice."""

    def __init__(self, sigmoid: bool = False, output_weights: Sequence[float] | None = None) -> None:
        super().__init__(0.3, 0.7, 0.0, sigmoid, output_weights)


class RLUNetLoss2(_Loss):
    """RL-Unet's L2: 4 log(Dice² + ε) + log(Focal² + ε).

    It is negative, and its gradient grows as it falls: clip the gradient norm.

    Args:
        eps: ε, which keeps the logarithms finite.
    """

    def __init__(self, sigmoid: bool = False, output_weights: Sequence[float] | None = None, eps: float = 1e-8) -> None:
        super().__init__(sigmoid, output_weights)
        self.eps = eps

    def combine_terms(self, terms: Terms) -> Tensor:
        return 4 * (terms.compute_dice().square() + self.eps).log() + (terms.compute_focal().square() + self.eps).log()
