"""MobileNetV2 (Sandler et al., 2018), which brings a compact network the features of ImageNet."""

from collections.abc import Sequence

from torch import Tensor, nn

from medseg_networks.nets.layers import Planar, make_conv_norm

# At each stride from 4 to 32, the width and the count of each group of blocks. The last group, of 320, is left out.
GROUPS = (((24, 2),), ((32, 3),), ((64, 4), (96, 3)), ((160, 3),))


def _make_layer(in_width: int, width: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(in_width, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(width), nn.ReLU6(inplace=True)]


def _make_separable_conv(in_width: int, width: int, stride: int) -> list[nn.Module]:
    return [
        *_make_layer(in_width, in_width, 3, stride, groups=in_width),
        *make_conv_norm(in_width, width, 1, relu=False),
    ]


class InvertedResidual(nn.Module):
    """Widens six times, convolves each channel, and narrows. The input is added where it has the output's shape."""

    def __init__(self, in_width: int, width: int, stride: int) -> None:
        super().__init__()
        self.residual = in_width == width and stride == 1
        self.convs = Planar(*_make_layer(in_width, 6 * in_width), *_make_separable_conv(6 * in_width, width, stride))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.convs(x) if self.residual else self.convs(x)


class MobileNet(nn.Module):
    """(B, H, W, in_channels) of 0…1 → its maps at strides 2, 4, 8, 16 and 32, each projected to its one of `widths`."""

    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.levels = nn.ModuleList([Planar(*_make_layer(in_channels, 32, 3, 2), *_make_separable_conv(32, 16, 1))])
        map_widths = [16]
        for groups in GROUPS:
            blocks = nn.Sequential()
            narrow = map_widths[-1]
            for wide in (width for width, count in groups for _ in range(count)):
                blocks.append(InvertedResidual(narrow, wide, stride=1 if len(blocks) else 2))
                narrow = wide
            self.levels.append(blocks)
            map_widths.append(narrow)
        self.projections = nn.ModuleList(
            Planar(*make_conv_norm(*pair, kernel=1, relu=False)) for pair in zip(map_widths, widths, strict=True)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        x = (image - 0.45) / 0.225
        maps = []  # ImageNet's mean and deviation
        for level, project in zip(self.levels, self.projections):  # noqa: B905  (TorchScript has no `strict`)
            x = level(x)
            maps.append(project(x))
        return maps
