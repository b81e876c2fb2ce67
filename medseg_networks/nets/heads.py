"""From a decoder's map to class scores at the size of the image."""

import torch
from torch import Tensor, nn

from medseg_networks.nets.encoder import DETAIL_WIDTH, HYBRID_STEMS
from medseg_networks.nets.layers import Planar, Rearrange, ResidualConvs, make_conv_norm, make_patch_expansion


class ExpandingHead(nn.Module):
    """The papers' head: one patch expansion by `scale`, then a 1×1 convolution to the classes."""

    def __init__(self, in_width: int, width: int, classes: int, scale: int, expansion: str) -> None:
        super().__init__()
        self.expand = make_patch_expansion(expansion, in_width, width, scale)
        self.classify = nn.Linear(width, classes)

    def forward(self, x: Tensor, detail: Tensor) -> Tensor:
        return self.classify(self.expand(x))


class DetailHead(nn.Module):
    """Doubles the size, joins the stem's detail, convolves, and doubles it again.

    If `light`, the detail is added rather than concatenated, for a third of the work. If `wide`, the classes come
    from 3×3 pixels rather than one.
    """

    def __init__(self, in_width: int, classes: int, light: bool, wide: bool) -> None:
        super().__init__()
        self.expand = make_patch_expansion("B", in_width, DETAIL_WIDTH, 2)
        self.light = light
        self.refine = (
            ResidualConvs(DETAIL_WIDTH, 1)
            if light
            else Planar(*make_conv_norm(2 * DETAIL_WIDTH, DETAIL_WIDTH), *make_conv_norm(DETAIL_WIDTH, DETAIL_WIDTH))
        )
        last = Planar(nn.Conv2d(DETAIL_WIDTH, 4 * classes, 3, 1, 1)) if wide else nn.Linear(DETAIL_WIDTH, 4 * classes)
        self.classify = nn.Sequential(last, Rearrange(2))

    def forward(self, x: Tensor, detail: Tensor) -> Tensor:
        x = self.expand(x)
        return self.classify(self.refine(x + detail if self.light else torch.cat([x, detail], dim=3)))


def make_main_head(stem: str, width: int, classes: int, expansion: str, wide: bool = False) -> nn.Module:
    """The head for the decoder's map at stride 4."""
    if stem == "patch":
        return ExpandingHead(width, width, classes, 4, expansion)
    return DetailHead(width, classes, light=stem in HYBRID_STEMS, wide=wide)
