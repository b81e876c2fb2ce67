"""The four-stage hierarchical encoder that both networks share."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.nets.blocks import make_stage
from medseg_networks.nets.layers import LayerNorm, PatchMerging, Planar, ResidualConvs, make_conv_norm, pad_to_multiple
from medseg_networks.nets.mobilenet import MobileNet
from medseg_networks.nets.slice_mixing import SliceMixer

DETAIL_WIDTH = 16
HYBRID_STEMS = ("hybrid", "mobilenet")
MIXING_DILATIONS = ((1, 1), (1, 2), (1, 2), (2, 4))  # for each stage


def check_depths(name: str, depths: Sequence[int]) -> None:
    if len(depths) != 4 or min(depths) < 1:
        raise MedsegError(f"{name} must be four block counts of at least 1, such as [2, 2, 2, 2], got {depths!r}")


def _make_stem(stem: str, in_channels: int, widths: Sequence[int]) -> tuple[Planar, list[nn.Module]]:
    """Return the layers that compute the detail map, and the entry of each stage."""
    if stem in HYBRID_STEMS:
        detail = Planar(*make_conv_norm(in_channels, DETAIL_WIDTH, stride=2)) if stem == "hybrid" else Planar()
        halvings = [Planar(*make_conv_norm(*pair, stride=2)) for pair in pairwise([DETAIL_WIDTH, *widths])]
        entries = [nn.Sequential(halvings[level], ResidualConvs(widths[level], 1)) for level in range(3)]
        return detail, [*entries, halvings[3]]
    if stem == "conv":
        detail = Planar(
            *make_conv_norm(in_channels, DETAIL_WIDTH, stride=2), *make_conv_norm(DETAIL_WIDTH, DETAIL_WIDTH)
        )
        embed = nn.Conv2d(DETAIL_WIDTH, widths[0], 3, stride=2, padding=1)
    else:
        detail = Planar()
        embed = nn.Conv2d(in_channels, widths[0], 4, stride=4)
    return detail, [nn.Sequential(Planar(embed), LayerNorm(widths[0])), *map(PatchMerging, widths[:3])]


class Encoder(nn.Module):
    """(B, H, W, in_channels) → the stem's detail, then the four stages at strides 4, 8, 16 and 32.

    The "patch" stem embeds 4×4 patches, and its detail is the image. The "conv" stem halves the size twice, and its
    detail is the map in between. "hybrid" enters every stage by convolutions. "mobilenet" does too, and a MobileNet
    gives the detail and adds its maps to the stages' inputs. With `project`, a 1×1 convolution follows each stage.
    With `slice_mixing`, each stage exchanges features between the slices of a slab.
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        depths: Sequence[int],
        window: int,
        block: str,
        stem: str,
        project: bool,
        slice_mixing: bool = False,
    ) -> None:
        super().__init__()
        check_choice("stem", stem, ("patch", "conv", *HYBRID_STEMS))
        check_depths("depths", depths)
        if width < 2 or width % 2 or window < 1:
            raise MedsegError(f"width must be even and positive, and window positive, got {width} and {window}")
        self.widths = [width * 2**level for level in range(4)]
        self.mobilenet = MobileNet(in_channels, [DETAIL_WIDTH, *self.widths]) if stem == "mobilenet" else None
        self.detail, entries = _make_stem(stem, in_channels, self.widths)
        self.stages = nn.ModuleList(
            _Stage(
                entry,
                make_stage(block, stage_width, depth, window),
                SliceMixer(stage_width, dilations if slice_mixing else ()),
                nn.Linear(stage_width, stage_width) if project else nn.Identity(),
            )
            for entry, stage_width, depth, dilations in zip(entries, self.widths, depths, MIXING_DILATIONS, strict=True)
        )

    def forward(self, image: Tensor, depth: int = 1) -> tuple[Tensor, list[Tensor]]:
        maps = [self.detail(pad_to_multiple(image, 4, 4))]
        if self.mobilenet is not None:
            maps = self.mobilenet(maps[0])
        x = maps[0]
        features = []
        for index, stage in enumerate(self.stages):
            x, feature = stage(x, maps[index + 1] if len(maps) > 1 else None, depth)
            features.append(feature)
        return maps[0], features


class _Stage(nn.Module):
    """Returns what the next stage takes and what the decoder takes."""

    def __init__(self, entry: nn.Module, blocks: nn.Module, mixer: SliceMixer, project: nn.Module) -> None:
        super().__init__()
        self.entry = entry
        self.blocks = blocks
        self.mixer = mixer
        self.project = project

    def forward(self, x: Tensor, added: Tensor | None, depth: int) -> tuple[Tensor, Tensor]:
        x = self.entry(x)
        x = self.mixer(self.blocks(x if added is None else x + added), depth)
        return x, self.project(x)
