"""Convolutions and size changes on channels-last feature maps, (B, H, W, C)."""

from math import gcd

from torch import Tensor, nn
from torch.nn import functional as F

from medseg_networks.errors import check_choice

EXPANSIONS = ("A", "B", "C", "D", "E")


class Planar(nn.Sequential):
    """Runs layers that expect (B, C, H, W) on a (B, H, W, C) map. Both permutations are views, not copies."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2)
        for layer in self:
            x = layer(x)
        return x.permute(0, 2, 3, 1)


class LayerNorm(nn.LayerNorm):
    """A CPU is twice as fast in float32 as in 16 bits at a width that does not fill its vectors, such as 24."""

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float() if x.is_cpu and self.normalized_shape[0] % 16 > 0 else x
        return F.layer_norm(wide, self.normalized_shape, self.weight, self.bias, self.eps).to(x.dtype)


def make_conv_norm(in_width: int, width: int, kernel: int = 3, stride: int = 1, relu: bool = True) -> list[nn.Module]:
    """Convolution, BatchNorm and, unless turned off, ReLU."""
    layers = [nn.Conv2d(in_width, width, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(width)]
    return [*layers, nn.ReLU(inplace=True)] if relu else layers


class ResidualConvs(nn.Module):
    """x + f(x), where f is `count` 3×3 convolutions with BatchNorm and ReLU."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.convs = Planar(*(layer for _ in range(count) for layer in make_conv_norm(width, width)))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.convs(x)


def pad_to_multiple(x: Tensor, rows: int, columns: int) -> Tensor:
    """Add zeros below and to the right until the height and width divide by `rows` and `columns`."""
    below = (rows - x.shape[1] % rows) % rows
    right = (columns - x.shape[2] % columns) % columns
    if below + right > 0:
        x = F.pad(x, [0, 0, 0, right, 0, below])
    return x


def crop_like(x: Tensor, like: Tensor) -> Tensor:
    """Drop the rows and columns that halving an odd size and doubling it again has added."""
    return x[:, : like.shape[1], : like.shape[2]]


class Rearrange(nn.Module):
    """(B, H, W, s·s·C) → (B, s·H, s·W, C): each pixel becomes an s×s patch."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        depth = channels // (self.scale * self.scale)
        x = x.reshape(-1, height, width, self.scale, self.scale, depth).transpose(2, 3)
        return x.reshape(-1, height * self.scale, width * self.scale, depth)


class PatchMerging(nn.Module):
    """(B, H, W, C) → (B, ⌈H/2⌉, ⌈W/2⌉, 2C). The four neighbours are joined column by column, as in Swin."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = LayerNorm(4 * width)
        self.reduce = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = pad_to_multiple(x, 2, 2)
        _, height, width, channels = x.shape
        x = x.reshape(-1, height // 2, 2, width // 2, 2, channels).permute(0, 1, 3, 4, 2, 5)
        return self.reduce(self.norm(x.flatten(3)))


def make_patch_expansion(kind: str, in_width: int, width: int, scale: int) -> nn.Sequential:
    """(B, H, W, in_width) → (B, scale·H, scale·W, width), in one of ConvWin-UNet's forms A to E."""
    check_choice("expansion", kind, EXPANSIONS)
    wide = width * scale**2
    if kind == "A":
        return nn.Sequential(nn.Linear(in_width, wide, bias=False), Rearrange(scale), LayerNorm(width))
    if kind == "B":
        return nn.Sequential(LayerNorm(in_width), nn.Linear(in_width, wide, bias=False), Rearrange(scale))
    if kind == "C":  # Nested, so that B's weights, which have the same shapes in another order, do not load.
        shuffled = nn.Sequential(nn.Linear(in_width, wide, bias=False), Planar(nn.PixelShuffle(scale)))
        return nn.Sequential(LayerNorm(in_width), shuffled)
    conv = nn.Conv2d(in_width, wide, 3, padding=1, groups=gcd(in_width, width) if kind == "E" else 1)
    return nn.Sequential(LayerNorm(in_width), Planar(conv, nn.PixelShuffle(scale)))
