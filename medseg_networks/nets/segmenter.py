"""What RL-Unet and ConvWin-UNet have in common: an encoder, a decoder and heads in a row."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medseg_networks.nets.encoder import Encoder
from medseg_networks.nets.slabs import to_slabs, to_slices
from medseg_networks.nets.slice_mixing import SliceMixer


class Segmenter(nn.Module):
    """(B, in_channels, H, W) → logits (B, classes, H, W), for any H and W.

    Slabs (B, in_channels, D, H, W) give (B, classes, D, H, W). Their slices share features only with `mixer`s.

    With `side_heads`, training mode returns (B, outputs, classes, H, W), the main output first.
    """

    def __init__(
        self,
        encoder: Encoder,
        decoder: nn.Module,
        head: nn.Module,
        mixer: SliceMixer,
        side_heads: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.mixer = mixer
        self.head = head
        self.side_heads = nn.ModuleList(side_heads)
        self.to(memory_format=torch.channels_last)

    def forward(self, image: Tensor) -> Tensor:
        if image.ndim == 5:
            depth = image.shape[2]
            return to_slabs(self._compute_logits(to_slices(image), depth), depth)
        return self._compute_logits(image, 1)

    def _compute_logits(self, image: Tensor, depth: int) -> Tensor:
        height = image.shape[2]
        width = image.shape[3]
        # Flattening and restoring gives even a one-channel image the strides that keep convolutions channels-last.
        pixels = image.permute(0, 2, 3, 1).flatten(1).reshape(-1, height, width, image.shape[1])
        detail, features = self.encoder(pixels, depth)
        maps = self.decoder(features)
        outputs = [self.head(self.mixer(maps[0], depth), detail)[:, :height, :width].permute(0, 3, 1, 2)]
        if self.training:
            for index, head in enumerate(self.side_heads):
                outputs.append(head(maps[index + 1], detail)[:, :height, :width].permute(0, 3, 1, 2))
        return outputs[0] if len(outputs) == 1 else torch.stack(outputs, dim=1)
