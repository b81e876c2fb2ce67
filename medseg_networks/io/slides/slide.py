"""A slide as levels that are read by region, whatever file it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medseg_networks.errors import MedsegError

BACKGROUND_VALUE = 255
MAX_SIDE = 2**19

Shape = tuple[int, int]  # rows, columns
RegionReader = Callable[[slice, slice], np.ndarray]


@dataclass(frozen=True)
class Level:
    """`read(rows, columns)` gives (rows, columns, channels). A pixel spans `downsample` pixels of level 0."""

    shape: Shape
    read: RegionReader
    downsample: float = 1.0


@dataclass(frozen=True)
class Slide:
    """`levels` begin with the finest, and `mpp` is its µm between rows and between columns, if that is known."""

    source: Path | str
    levels: Sequence[Level]
    mpp: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 < min(self.shape) <= max(self.shape) <= MAX_SIDE:
            raise MedsegError(
                f"{self.source}: has {self.size_text} pixels, but a side's limit is {MAX_SIDE:,}; crop it"
            )

    @property
    def shape(self) -> Shape:
        return self.levels[0].shape

    @property
    def size_text(self) -> str:
        return f"{self.shape[1]}×{self.shape[0]}"


def from_pixels(pixels: np.ndarray, source: Path | str, mpp: tuple[float, float] | None = None) -> Slide:
    """Return a slide of one level, from (rows, columns, channels) in memory."""
    return Slide(source, [Level((pixels.shape[0], pixels.shape[1]), lambda rows, columns: pixels[rows, columns])], mpp)


def remove_alpha(pixels: np.ndarray) -> np.ndarray:
    """Return uint8 RGB or RGBA as RGB, in which mostly transparent pixels are the slide background."""
    if pixels.shape[2] == 4 and (is_transparent := pixels[..., 3:] < 128).any():
        return np.where(is_transparent, np.uint8(BACKGROUND_VALUE), pixels[..., :3])
    return pixels[..., :3]
