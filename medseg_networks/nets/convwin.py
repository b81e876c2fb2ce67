"""ConvWin-UNet and the encoders and decoders that its paper compares."""

from collections.abc import Sequence

from medseg_networks.errors import check_choice, check_flags
from medseg_networks.nets.encoder import Encoder, check_depths
from medseg_networks.nets.heads import ExpandingHead, make_main_head
from medseg_networks.nets.mirror_decoder import MirrorDecoder
from medseg_networks.nets.segmenter import Segmenter
from medseg_networks.nets.slice_mixing import SliceMixer

NAMED_DEPTHS = {"base": (3, 4, 6, 3), "plus": (4, 8, 8, 4)}
SIDE_WIDTH = 8


class ConvWinUNet(Segmenter):
    """ConvWin-UNet. The defaults give the paper's network for Synapse.

    Args:
        in_channels: channels of the image.
        out_channels: classes, the background included, or regions.
        width: channels of the first stage; each later stage doubles them.
        depths: blocks in each of the four encoder stages, or "base" (3/4/6/3) or "plus" (4/8/8/4).
        window: side of an attention window, in feature pixels.
        encoder: "group_convwin", "convwin" (a dense convolution), "swin" or "unet".
        decoder: "group_convwin", "convwin" or "unet".
        decoder_depths: blocks in each decoder stage, from stride 4 to stride 32.
        decoder_width: channels of every decoder stage; by default those of the encoder's stage.
        expansion: the patch expanding layer, "A" to "E".
        outputs: how many decoder stages give an output in training mode, from the finest on.
        stem: "patch" as printed, or an extension: "conv", a convolutional stem that also feeds the head; "hybrid", a
            lighter one with convolutions between the stages too; "mobilenet", a hybrid that can start from ImageNet.
        slice_mixing: our addition for 3D context. Features are exchanged between the slices of a slab
            (B, C, D, H, W), by layers that start as the identity.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        width: int = 96,
        depths: Sequence[int] | str = (2, 2, 2, 2),
        window: int = 7,
        encoder: str = "group_convwin",
        decoder: str = "group_convwin",
        decoder_depths: Sequence[int] = (2, 2, 2, 2),
        decoder_width: int | None = None,
        expansion: str = "B",
        outputs: int = 1,
        stem: str = "patch",
        slice_mixing: bool = False,
    ) -> None:
        check_flags(slice_mixing=slice_mixing)
        check_choice("encoder", encoder, ("group_convwin", "convwin", "swin", "unet"))
        check_choice("decoder", decoder, ("group_convwin", "convwin", "unet"))
        check_choice("outputs", outputs, (1, 2, 3, 4))
        check_depths("decoder_depths", decoder_depths)
        if isinstance(depths, str):
            check_choice("depths, if a name,", depths, tuple(NAMED_DEPTHS))
            depths = NAMED_DEPTHS[depths]
        down = Encoder(in_channels, width, depths, window, encoder, stem, project=False, slice_mixing=slice_mixing)
        widths = down.widths if decoder_width is None else [decoder_width] * 4
        super().__init__(
            down,
            MirrorDecoder(down.widths, widths, decoder_depths, window, decoder, expansion),
            make_main_head(stem, widths[0], out_channels, expansion),
            SliceMixer(widths[0], (1, 1) if slice_mixing else ()),
            [
                ExpandingHead(widths[index], max(SIDE_WIDTH, out_channels), out_channels, 4 * 2**index, expansion)
                for index in range(1, outputs)
            ],
        )
