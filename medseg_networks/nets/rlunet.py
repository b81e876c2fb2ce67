"""RL-Unet and its ablations down to Swin-Unet."""

from collections.abc import Sequence

from torch import nn

from medseg_networks.errors import check_choice, check_flags
from medseg_networks.nets.dusm import DUSM
from medseg_networks.nets.encoder import HYBRID_STEMS, Encoder
from medseg_networks.nets.heads import make_main_head
from medseg_networks.nets.mirror_decoder import MirrorDecoder
from medseg_networks.nets.segmenter import Segmenter
from medseg_networks.nets.slice_mixing import SliceMixer


class RLUNet(Segmenter):
    """RL-Unet. The defaults give the paper's network.

    Args:
        in_channels: channels of the image.
        out_channels: classes, the background included, or regions.
        width: channels of the first stage; each later stage doubles them.
        depths: blocks in each of the four stages.
        window: side of an attention window, in feature pixels.
        block: "rlswin" (Res-MLP and LIB), or "swin" for the baseline.
        decoder: "dusm", or "mirror" for Swin-Unet's decoder, made of the same blocks as the encoder.
        joint_attention: whether DUSM has JSA and JCA.
        swin_start: our addition. RLSwin blocks start as Swin blocks, which `load_imagenet` needs.
        stem: "patch" as printed, or an extension: "conv", a convolutional stem that also feeds the head; "hybrid", a
            lighter one with convolutions between the stages too; "mobilenet", a hybrid that can start from ImageNet.
        refine: our addition for small windows. DUSM and the head draw more on neighbouring pixels.
        slice_mixing: our addition for 3D context. Features are exchanged between the slices of a slab
            (B, C, D, H, W), by layers that start as the identity.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        width: int = 96,
        depths: Sequence[int] = (2, 2, 2, 2),
        window: int = 7,
        block: str = "rlswin",
        decoder: str = "dusm",
        joint_attention: bool = True,
        swin_start: bool = False,
        stem: str = "patch",
        refine: bool = False,
        slice_mixing: bool = False,
    ) -> None:
        check_choice("block", block, ("rlswin", "swin"))
        check_choice("decoder", decoder, ("dusm", "mirror"))
        check_flags(joint_attention=joint_attention, swin_start=swin_start, refine=refine, slice_mixing=slice_mixing)
        baseline = block == "swin" and decoder == "mirror"
        if swin_start and block == "rlswin":
            block = "gated_rlswin"
        encoder = Encoder(
            in_channels, width, depths, window, block, stem, project=not baseline, slice_mixing=slice_mixing
        )
        widths = encoder.widths
        body: nn.Module
        if decoder == "dusm":
            body = DUSM(widths, joint_attention, hybrid=stem in HYBRID_STEMS, refine=refine)
        else:
            body = MirrorDecoder(widths, widths, depths, window, block, "A", swin_unet=True)
        head = make_main_head(stem, width, out_channels, "A", wide=refine)
        super().__init__(encoder, body, head, SliceMixer(width, (1, 1) if slice_mixing else ()))
