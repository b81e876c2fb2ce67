"""The blocks that stages are made of. Each maps (B, H, W, C) to (B, H, W, C)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medseg_networks.nets.layers import LayerNorm, Planar, make_conv_norm
from medseg_networks.nets.window_attention import WindowAttention


def _make_mlp(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class SwinBlock(nn.Module):
    """a = z + (S)W-MSA(LN(z)); out = a + MLP(LN(a))."""

    def __init__(self, width: int, window: int, shifted: bool) -> None:
        super().__init__()
        self.norm1 = LayerNorm(width)
        self.attention = WindowAttention(width, window, shifted)
        self.norm2 = LayerNorm(width)
        self.mlp = _make_mlp(width)

    def apply_attention(self, z: Tensor) -> Tensor:
        return self.attention(self.norm1(z))

    def forward(self, z: Tensor) -> Tensor:
        a = z + self.apply_attention(z)
        return a + self.mlp(self.norm2(a))


class LocalInductionBias(nn.Module):
    """LIB: convolve the second half of the channels, then interleave it with the untouched first half.

    With `residual`, the convolved half is b + f(b), and f starts at zero.
    """

    def __init__(self, width: int, residual: bool = False) -> None:
        super().__init__()
        half = width // 2
        self.residual = residual
        self.convs = Planar(
            *make_conv_norm(half, half, 1), *make_conv_norm(half, half, 3), *make_conv_norm(half, half, 1, relu=False)
        )
        if residual:
            # The scale of the last BatchNorm, since it would blow a nearly zero convolution up to unit variance.
            nn.init.zeros_(self.convs[-1].get_parameter("weight"))

    def forward(self, x: Tensor) -> Tensor:
        kept, half = x.chunk(2, dim=3)
        local = self.convs(half.contiguous()).to(x.dtype)
        if self.residual:
            local = local + half
        return torch.stack([kept, local], dim=4).flatten(3)


class RLSwinBlock(SwinBlock):
    """a = z + (S)W-MSA(LN(z)); n = LN(a); out = n + GELU(MLP(n)) + LIB(a)."""

    def __init__(self, width: int, window: int, shifted: bool) -> None:
        super().__init__(width, window, shifted)
        self.lib = LocalInductionBias(width)

    def forward(self, z: Tensor) -> Tensor:
        a = z + self.apply_attention(z)
        n = self.norm2(a)
        return n + F.gelu(self.mlp(n)) + self.lib(a)


class GatedRLSwinBlock(SwinBlock):
    """An RLSwin block that starts as a Swin block followed by a channel shuffle, so that it can take Swin's weights.

    Res-MLP's added `n` and its outer GELU come in through gates that start at zero.
    """

    def __init__(self, width: int, window: int, shifted: bool) -> None:
        super().__init__(width, window, shifted)
        self.lib = LocalInductionBias(width, residual=True)
        self.skip_gate = nn.Parameter(torch.zeros(()))
        self.gelu_gate = nn.Parameter(torch.zeros(()))

    def forward(self, z: Tensor) -> Tensor:
        a = z + self.apply_attention(z)
        n = self.norm2(a)
        m = self.mlp(n)
        return self.skip_gate * n + m + self.gelu_gate * (F.gelu(m) - m) + self.lib(a)


class ConvWinBlock(SwinBlock):
    """a = z + Conv(LN(W-MSA(LN(z)))); out = a + MLP(LN(a)). The 3×3 convolution is depthwise if `grouped`."""

    def __init__(self, width: int, window: int, grouped: bool) -> None:
        super().__init__(width, window, shifted=False)
        self.conv_norm = LayerNorm(width)
        self.conv = Planar(nn.Conv2d(width, width, 3, padding=1, groups=width if grouped else 1))

    def apply_attention(self, z: Tensor) -> Tensor:
        return self.conv(self.conv_norm(self.attention(self.norm1(z))))


def make_stage(block: str, width: int, depth: int, window: int) -> nn.Sequential:
    """`depth` blocks of one kind. A "unet" stage is two convolutions, whatever the depth."""
    if block == "unet":
        return Planar(*make_conv_norm(width, width), *make_conv_norm(width, width))
    if block in ("convwin", "group_convwin"):
        return nn.Sequential(*(ConvWinBlock(width, window, block == "group_convwin") for _ in range(depth)))
    kind = {"swin": SwinBlock, "rlswin": RLSwinBlock, "gated_rlswin": GatedRLSwinBlock}[block]
    return nn.Sequential(*(kind(width, window, shifted=index % 2 == 1) for index in range(depth)))
