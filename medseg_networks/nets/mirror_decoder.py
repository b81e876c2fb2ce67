"""The U-shaped decoder of ConvWin-UNet and of the Swin-Unet baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medseg_networks.nets.blocks import make_stage
from medseg_networks.nets.layers import LayerNorm, crop_like, make_patch_expansion


class _Step(nn.Module):
    """Double the size, join the encoder's map of that size, and run the blocks."""

    def __init__(self, expand: nn.Module, join: nn.Module, blocks: nn.Module) -> None:
        super().__init__()
        self.expand = expand
        self.join = join
        self.blocks = blocks

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.blocks(self.join(torch.cat([crop_like(self.expand(x), skip), skip], dim=3)))


class MirrorDecoder(nn.Module):
    """The encoder's four maps → the decoder's four, both at strides 4, 8, 16 and 32, as are `widths` and `depths`.

    ConvWin-UNet normalises in each skip connection. With `swin_unet` the LayerNorms stand at the decoder's two ends
    instead, and there are no blocks at stride 32.
    """

    def __init__(
        self,
        skip_widths: Sequence[int],
        widths: Sequence[int],
        depths: Sequence[int],
        window: int,
        block: str,
        expansion: str,
        swin_unet: bool = False,
    ) -> None:
        super().__init__()
        self.bottom = nn.Sequential(
            nn.Identity() if widths[3] == skip_widths[3] else nn.Linear(skip_widths[3], widths[3]),
            LayerNorm(widths[3]) if swin_unet else make_stage(block, widths[3], depths[3], window),
        )
        self.steps = nn.ModuleList()
        for level in (2, 1, 0):
            width = widths[level]
            joined = widths[level] + skip_widths[level]
            expand = make_patch_expansion(expansion, widths[level + 1], width, 2)
            join = nn.Sequential(nn.Identity() if swin_unet else LayerNorm(joined), nn.Linear(joined, width))
            self.steps.append(_Step(expand, join, make_stage(block, width, depths[level], window)))
        self.top = LayerNorm(widths[0]) if swin_unet else nn.Identity()

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        maps = [self.bottom(features[3])]
        for index, step in enumerate(self.steps):
            maps.insert(0, step(maps[0], features[2 - index]))
        maps[0] = self.top(maps[0])
        return maps
