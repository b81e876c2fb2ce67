"""The voxel size and the intensity scale that a network works in. Training and inference share this code."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform
from nibabel.affines import voxel_sizes
from torch import Tensor

from medseg_networks.errors import MedsegError, check_flags
from medseg_networks.transforms.loading import Sample, get_affine, get_source_name
from medseg_networks.transforms.resampling import CHUNK_VALUES, SliceResampler, resize_slices, to_labels

MAX_SIDE = 4096
STATISTICS_VOXELS = 100_000


def _round_count(value: float) -> int:
    """Rounding twice keeps float32 noise in a header from deciding a count that lies half-way."""
    return round(round(value, 2))


@dataclass
class ModelSpace:
    """Slices are resampled in plane to `spacing`, and each channel's `intensity_range` is clipped and mapped to 0…1.

    Attributes:
        spacing: the pixel size in mm, or None to resize each whole slice to `size`.
        intensity_range: the low and the high end, as values (for CT) or as percentiles of each volume.
        percentiles: whether the range is in percentiles. The high one counts only voxels above the low one, so
            that empty margins do not change the contrast.
        size: the window. Its last two entries are the rows and columns that slices get without a `spacing`.
        context: distances in mm. The slices so far below and above are further channels, after the slice's own.
        slice_spacing: the distance in mm that slices are resampled to, or None to keep the stored slices. For a 2D
            window, thicker slices are kept too, as interpolating between them and back would only blur the mask.
    """

    spacing: float | None
    intensity_range: Sequence[float]
    percentiles: bool
    size: Sequence[int] | None = None
    context: Sequence[float] = ()
    slice_spacing: float | None = None

    def __post_init__(self) -> None:
        check_flags(percentiles=self.percentiles)
        if self.spacing is None and self.size is None:
            raise MedsegError("size must be given if spacing is None")
        for name, value in {"spacing": self.spacing, "slice_spacing": self.slice_spacing}.items():
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise MedsegError(f"{name} must be a positive number or null, got {value!r}")
        if self.intensity_range[0] >= self.intensity_range[1]:
            raise MedsegError(f"intensity_range must be increasing, got {self.intensity_range}")

    def compute_slice_size(self, shape: Sequence[int], affine: np.ndarray, source: str) -> tuple[int, int]:
        """Return the rows and columns, in the network's pixels, of a volume (…, slices, rows, columns)."""
        if self.spacing is None:
            assert self.size is not None
            return self.size[-2], self.size[-1]
        extent = np.array(shape[-2:]) * voxel_sizes(affine)[1:]
        rows, columns = (max(1, _round_count(side / self.spacing)) for side in extent)
        if max(rows, columns) > MAX_SIDE:
            raise MedsegError(
                f"{source}: slices {extent.max():.0f} mm wide exceed the limit of {MAX_SIDE * self.spacing:.0f} mm; "
                "correct the header's spacing"
            )
        return rows, columns

    def get_slice_distance(self, affine: np.ndarray) -> float:
        """Return the distance in mm between the slices that the network gets of a volume with this affine."""
        stored_distance = float(voxel_sizes(affine)[0])
        if self.slice_spacing is None:
            return stored_distance
        return max(self.slice_spacing, stored_distance) if len(self.size or ()) == 2 else self.slice_spacing

    def compute_slice_count(self, stored_count: int, affine: np.ndarray, source: str) -> int:
        """Return the number of slices, at `slice_spacing`, of a volume with `stored_count` slices."""
        if self.slice_spacing is None or stored_count == 1:
            return stored_count
        length = stored_count * voxel_sizes(affine)[0]
        if length > MAX_SIDE * self.slice_spacing:
            raise MedsegError(
                f"{source}: its length of {length:.0f} mm exceeds the limit of {MAX_SIDE * self.slice_spacing:.0f} mm; "
                "correct the header's spacing"
            )
        return max(1, _round_count(length / self.get_slice_distance(affine)))

    def get_neighbour_indices(self, slice_count: int, affine: np.ndarray) -> Tensor:
        """Return the slices that make each slice's input, (slice_count, 1 + 2 · context). The end slices repeat."""
        distance_between = self.get_slice_distance(affine)
        steps = [_round_count(distance / distance_between) for distance in self.context]
        offsets = torch.tensor([0, *(sign * step for step in steps for sign in (-1, 1))])
        return (torch.arange(slice_count)[:, None] + offsets).clamp(0, slice_count - 1)

    def compute_limits(self, volume: Tensor) -> Tensor:
        """Return the values that become 0 and 1 in each channel of (C, slices, rows, columns), as (2, C, 1, 1)."""
        if self.percentiles:
            limits = [self._compute_percentiles(channel) for channel in volume]
        else:
            limits = [(self.intensity_range[0], self.intensity_range[1])] * len(volume)
        return torch.tensor(limits, dtype=torch.float32).t()[:, :, None, None]

    def _compute_percentiles(self, channel: Tensor) -> tuple[float, float]:
        step = ceil((channel.numel() / STATISTICS_VOXELS) ** 0.5)
        for voxels in (channel[:, ::step, ::step], channel):
            values = voxels.float().cpu().numpy()
            low = np.percentile(values, self.intensity_range[0])
            if (above := values[values > low]).size:
                return float(low), float(np.percentile(above, self.intensity_range[1]))
        return float(values.min()) - 1, float(values.max())

    def convert_slices(self, slices: Tensor, limits: Tensor, size: Sequence[int]) -> Tensor:
        """Scale and resize slices (N, C, H, W) to the network's float32 input (N, C, *size)."""
        low, high = limits.to(slices.device)
        scaled = (slices.to(torch.float32, memory_format=torch.contiguous_format) - low).div_(high - low).clamp_(0, 1)
        return resize_slices(scaled, size, antialias=True)


class ModelVolume:
    """A view of a stored volume in a `ModelSpace`. Slices are converted as they are read.

    Args:
        space: the target space.
        volume: the stored voxels, (C, slices, rows, columns).
        affine: their affine.
        source: the volume's name in error messages.
    """

    def __init__(self, space: ModelSpace, volume: Tensor, affine: np.ndarray, source: str) -> None:
        self.space = space
        self.stored_slices = volume.transpose(0, 1)
        self.size = space.compute_slice_size(volume.shape, affine, source)
        self.slice_count = space.compute_slice_count(volume.shape[1], affine, source)
        self.limits = space.compute_limits(volume)
        self.neighbours = space.get_neighbour_indices(self.slice_count, affine)
        self.resampler = SliceResampler(volume.shape[1], self.slice_count)
        self.slice_distance = space.get_slice_distance(affine)
        self._recent_slices: dict[int, Tensor] = {}

    def read_slices(self, start: int, stop: int) -> Tensor:
        """Return the slices from `start` to before `stop`, as float32 (N, C, *size)."""
        return self.space.convert_slices(
            self.resampler.resample(self.stored_slices, start, stop), self.limits, self.size
        )

    def read_inputs(self, start: int, stop: int) -> Tensor:
        """Return those slices with the channels of their `context`."""
        if not self.space.context:
            return self.read_slices(start, stop)
        indices = self.neighbours[start:stop].flatten().tolist()
        recent = self._recent_slices  # Consecutive calls share their neighbours. It is replaced, never modified.
        slices = {
            index: recent[index] if index in recent else self.read_slices(index, index + 1) for index in {*indices}
        }
        self._recent_slices = slices
        return torch.cat([slices[index] for index in indices], 1).view(stop - start, -1, *self.size)


class ToModelSpaced(MapTransform):
    """Converts "image" and "label", (C, slices, rows, columns), to float16 and uint8 (slices, C, *size) for the cache.

    Args:
        space: the target space.
    """

    def __init__(self, space: ModelSpace) -> None:
        super().__init__(("image", "label"))
        self.space = space

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image: MetaTensor = data["image"]
        volume = ModelVolume(self.space, image.as_tensor(), get_affine(image), get_source_name(image))
        stored_labels = data["label"].as_tensor().transpose(0, 1)
        step = max(1, CHUNK_VALUES // (4 * volume.stored_slices[0].numel()))
        images = []
        labels = []
        for start in range(0, volume.slice_count, step):
            stop = min(start + step, volume.slice_count)
            images.append(volume.read_slices(start, stop).half())
            labels += [
                _resize_label(stored_labels[index], volume.size) for index in volume.resampler.nearest[start:stop]
            ]
        return {**data, "neighbours": volume.neighbours, "image": torch.cat(images), "label": torch.stack(labels)}


def _resize_label(label: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (1, H, W) by interpolating each value's indicator."""
    if label.shape[1:] == tuple(size):
        return label
    values = torch.bincount(label.flatten()).nonzero().flatten().byte()
    return values[to_labels((label == values[:, None, None]).float()[None], size).long()]
