"""Merging consecutive linear operations of a trained network, for inference."""

from copy import deepcopy
from itertools import chain, pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from medseg_networks.nets.dusm import Up
from medseg_networks.nets.heads import ExpandingHead
from medseg_networks.nets.layers import Rearrange


def _make_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _apply_to_subpixels(matrix: Tensor, expansion_weight: Tensor) -> Tensor:
    """Return the weight of a patch expansion that is followed by `matrix` in each of its sub-pixels."""
    return (matrix @ expansion_weight.unflatten(0, (-1, matrix.shape[1]))).flatten(0, 1)


class _FoldedUp(nn.Module):
    """`Up`, with its last linear layer merged into both paths before they are enlarged. That halves its products."""

    def __init__(self, up: Up) -> None:
        super().__init__()
        left, right = up.reduce.weight.chunk(2, dim=1)
        expansion, rearrange = up.transposed
        narrow, relu, upsample, mix = up.bilinear
        self.pyramid = up.pyramid
        self.norm = up.norm
        expansion_weight = _apply_to_subpixels(left, expansion.get_parameter("weight"))
        mix_weight, mix_bias = (right @ parameter for parameter in mix.parameters())
        self.transposed = nn.Sequential(_make_linear(expansion_weight, None), rearrange)
        self.bilinear = nn.Sequential(narrow, relu, _make_linear(mix_weight, mix_bias + up.reduce.bias), upsample)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = self.norm(torch.cat([branch(x) for branch in self.pyramid], dim=3))
        return self.transposed(pyramid).add_(self.bilinear(x))


def _fold_head(head: ExpandingHead) -> None:
    """Expansion B ends with a linear layer, so the classes can be computed before the map is enlarged."""
    match list(head.expand):
        case [norm, nn.Linear() as expansion, Rearrange() as rearrange]:
            weight = _apply_to_subpixels(head.classify.weight, expansion.weight)
            bias = head.classify.bias.repeat(rearrange.scale**2)
            head.expand = nn.Sequential(norm, _make_linear(weight, bias), rearrange)
            head.add_module("classify", nn.Identity())


def _fold_batch_norms(container: nn.Sequential) -> None:
    for index, (convolution, norm) in enumerate(pairwise(list(container))):
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            container[index] = fuse_conv_bn_eval(convolution, norm)
            container[index + 1] = nn.Identity()


@torch.no_grad()
def fold_linear_layers[Network: nn.Module](network: Network) -> Network:
    """Return a copy of a network that computes the same logits, up to rounding, with fewer operations.

    Args:
        network: in eval mode. Each of its `nn.Sequential`s must run its layers in order.

    Returns:
        The copy, which shares all other tensors with `network`.
    """
    folded = deepcopy(network, {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())})
    # A host may call the inferer within autocast, which would round the merged weights.
    with torch.autocast(next(network.parameters()).device.type, enabled=False):
        for name, module in list(folded.named_modules()):
            if isinstance(module, nn.Sequential):
                _fold_batch_norms(module)
            elif isinstance(module, Up):
                folded.set_submodule(name, _FoldedUp(module))
            elif isinstance(module, ExpandingHead):
                _fold_head(module)
    return folded
