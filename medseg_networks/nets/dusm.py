"""RL-Unet's decoder, the densely connected double up-sampling module."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medseg_networks.nets.joint_attention import JointChannelAttention, JointSpatialAttention
from medseg_networks.nets.layers import Planar, Rearrange, ResidualConvs, crop_like, make_conv_norm

DILATIONS = (6, 12, 18)
NEAR_DILATIONS = (1, 2, 3)


class DilatedConv(nn.Module):
    """A dilated 3×3 convolution. On a map so small that the outer taps see only padding, it computes the centre."""

    def __init__(self, in_width: int, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.conv = nn.Conv2d(in_width, width, 3, padding=dilation, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] <= self.dilation and x.shape[2] <= self.dilation:
            return F.linear(x, self.conv.weight[:, :, 1, 1], self.conv.bias)
        return self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Up(nn.Module):
    """U: (B, H, W, C) → (B, 2H, 2W, C/2), from an ASPP with a transposed convolution and from a bilinear path.

    With `normalised`, BatchNorm and ReLU follow the ASPP.
    """

    def __init__(self, width: int, normalised: bool = False, dilations: Sequence[int] = DILATIONS) -> None:
        super().__init__()
        quarter = width // 4
        half = width // 2
        self.pyramid = nn.ModuleList([nn.Linear(width, quarter), *(DilatedConv(width, quarter, d) for d in dilations)])
        self.norm = Planar(nn.BatchNorm2d(4 * quarter), nn.ReLU(inplace=True)) if normalised else nn.Identity()
        # A 2×2 transposed convolution of stride 2 is this matrix product.
        self.transposed = nn.Sequential(nn.Linear(4 * quarter, 4 * half, bias=False), Rearrange(2))
        self.bilinear = nn.Sequential(
            nn.Linear(width, half),
            nn.ReLU(),
            Planar(nn.Upsample(scale_factor=2.0, mode="bilinear")),
            nn.Linear(half, half),
        )
        self.reduce = nn.Linear(2 * half, half)

    def forward(self, x: Tensor) -> Tensor:
        left = self.transposed(self.norm(torch.cat([branch(x) for branch in self.pyramid], dim=3)))
        return self.reduce(torch.cat([left, self.bilinear(x)], dim=3))


class Down(nn.Module):
    """D: (B, H, W, C) → (B, ⌈H/2⌉, ⌈W/2⌉, 2C), as ReLU(conv_s2(x) + conv_s2(conv_s1(x)))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.short = Planar(*make_conv_norm(width, 2 * width, stride=2, relu=False))
        self.long = Planar(
            *make_conv_norm(width, width, relu=False), *make_conv_norm(width, 2 * width, stride=2, relu=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.short(x) + self.long(x))


class DUSM(nn.Module):
    """[ST1, ST2, ST3, ST4] → [DM1]. Each path is named for the sum that it joins and the map that it starts from.

    `hybrid` normalises in U, and convolves DM2. `refine` narrows the dilations, and convolves DM1.
    """

    def __init__(self, widths: Sequence[int], attention: bool, hybrid: bool = False, refine: bool = False) -> None:
        super().__init__()
        c1, c2, c3, c4 = widths
        up = partial(Up, normalised=hybrid, dilations=NEAR_DILATIONS if refine else DILATIONS)

        def make_jsa(width: int) -> nn.Module:
            return JointSpatialAttention(width) if attention else nn.Identity()

        def make_jca() -> nn.Module:
            return JointChannelAttention() if attention else nn.Identity()

        self.dm4_st2 = nn.Sequential(Down(c2), make_jsa(c3), Down(c3))
        self.dm3_st3 = make_jsa(c3)
        self.dm3_st1 = nn.Sequential(Down(c1), make_jca(), Down(c2))
        self.dm2_st2 = make_jca()
        self.dm2_st4 = nn.Sequential(make_jsa(c4), up(c4), up(c3))
        self.dm2_dm4 = nn.Sequential(up(c4), up(c3))
        self.dm2_convs = ResidualConvs(c2, 2) if hybrid else nn.Identity()
        self.dm1_dm2 = up(c2)
        self.dm1_st3 = nn.Sequential(make_jca(), up(c3), up(c2))
        self.dm1_dm3 = nn.Sequential(up(c3), up(c2))
        self.dm1_convs = ResidualConvs(c1, 2) if refine else nn.Identity()

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        st1, st2, st3, st4 = features
        dm4 = st4 + self.dm4_st2(st2)
        dm3 = self.dm3_st3(st3) + self.dm3_st1(st1)
        dm2 = self.dm2_convs(self.dm2_st2(st2) + crop_like(self.dm2_st4(st4) + self.dm2_dm4(dm4), st2))
        dm1 = st1 + crop_like(self.dm1_dm2(dm2), st1) + crop_like(self.dm1_st3(st3) + self.dm1_dm3(dm3), st1)
        return [self.dm1_convs(dm1)]
