"""Spatial augmentation in the plane of the slices, applied to images and labels together."""

from collections.abc import Hashable, Sequence
from math import log
from typing import Any

import torch
from monai.transforms import MapTransform, RandomizableTrait
from torch import Tensor
from torch.nn import functional as F

from medseg_networks.errors import check_flags
from medseg_networks.transforms.augmentation.random import sample_choice, sample_uniform
from medseg_networks.transforms.loading import Sample


class _RandWarp(MapTransform, RandomizableTrait):
    """Cuts the central window of `roi_size` from square crops, rotated, scaled, flipped and shifted in one resampling.

    Flipping reverses the rows, which in axial scans and in 2D images exchanges left and right. `swaps` are the pairs of
    labels that are exchanged then.
    """

    def __init__(self, roi_size: Sequence[int], swaps: Sequence[Sequence[int]] = ()) -> None:
        super().__init__(("image", "label"))
        self.roi_size = tuple(roi_size[-2:])
        self.swaps = swaps

    def warp_batch(
        self, data: Sample, degrees: Tensor, sign: Tensor, zoom_out: Tensor | float = 1.0, shift: Tensor | float = 0.0
    ) -> dict[Hashable, Any]:
        """`sign` is −1 for the samples to flip. `shift` is in pixels, (B, 2, 1, 1) or (B, 2, *roi_size)."""
        image = data["image"]
        pixel_size = 2 / image.shape[-1]
        cos = pixel_size * zoom_out * degrees.deg2rad().cos()
        sin = pixel_size * zoom_out * degrees.deg2rad().sin()
        rows, columns = (torch.arange(side, device=image.device) - (side - 1) / 2 for side in self.roi_size)
        # Built as two planes and viewed channels-last, which is several times faster than `affine_grid`.
        along_columns = torch.cat([cos, sin], 1) * columns + pixel_size * shift
        grid = (along_columns + torch.cat([-sin, cos], 1) * sign * rows[:, None]).permute(0, 2, 3, 1)
        result = dict(data)
        result["image"] = _resample_batch(image, grid, "bilinear")
        result["label"] = _resample_batch(data["label"], grid, "nearest").to(data["label"].dtype)
        for first, second in self.swaps:
            _swap_labels(result, first, second, sign.flatten() < 0)
        return result


def _resample_batch(batch: Tensor, grid: Tensor, mode: str) -> Tensor:
    return F.grid_sample(batch.flatten(1, -3).float(), grid, mode, align_corners=False).unflatten(1, batch.shape[1:-2])


def _swap_labels(batch: dict[Hashable, Any], first: int, second: int, selected: Tensor) -> None:
    label = batch["label"]
    affected = selected.view(-1, *[1] * (label.ndim - 1)) & ((label == first) | (label == second))
    batch["label"] = torch.where(affected, first + second - label, label)
    if (labelled := batch.get("labelled")) is not None:
        batch["labelled"] = labelled.clone()
        for target, source in ((first, second), (second, first)):
            batch["labelled"][:, target] = torch.where(selected, labelled[:, source], labelled[:, target])


class RandWarpBatchd(_RandWarp):
    """Rotation, scaling, flipping and elastic deformation.

    Args:
        roi_size: the window. Only its rows and columns are used.
        degrees: the largest rotation, either way.
        zoom_out: the range of the window's field of view, relative to the true one.
        mirror: whether half of the samples are flipped.
        swaps: the pairs of labels, such as left and right, that flipping exchanges.
        bend: half of the samples are deformed by moving each point of a 4×4 grid over the window by up to this
            fraction of the window's side.
    """

    def __init__(
        self,
        roi_size: Sequence[int],
        degrees: float,
        zoom_out: Sequence[float],
        mirror: bool,
        swaps: Sequence[Sequence[int]] = (),
        bend: float = 0.0,
    ) -> None:
        super().__init__(roi_size, swaps)
        check_flags(mirror=mirror)
        self.degrees = degrees
        self.zoom_out = zoom_out
        self.mirror = mirror
        self.bend = bend

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image = data["image"]
        zoom_out = sample_uniform(image, log(self.zoom_out[0]), log(self.zoom_out[1])).exp()
        sign = sample_choice(image, (1.0, -1.0) if self.mirror else (1.0,))
        degrees = sample_uniform(image, -self.degrees, self.degrees)
        shift = zoom_out * self._sample_deformation(image) if self.bend else 0.0
        return self.warp_batch(data, degrees, sign, zoom_out, shift)

    def _sample_deformation(self, image: Tensor) -> Tensor:
        max_shift = self.bend * min(self.roi_size) * sample_choice(image, (0.0, 1.0))
        knots = max_shift * (2 * torch.rand(len(image), 2, 4, 4, device=image.device) - 1)
        smooth = F.interpolate(knots, (16, 16), mode="bicubic", align_corners=True)  # too slow at full size
        return F.interpolate(smooth, self.roi_size, mode="bilinear", align_corners=True)


class RandTurnShiftBatchd(_RandWarp):
    """The augmentation of RL-Unet's paper.

    Args:
        roi_size: the window.
        angles: the rotations in degrees, of which each sample gets one.
        shift: half of the samples are shifted by (±shift, ±shift) pixels.
        crop: the smallest fraction of its side that a sample is cropped to.
        mirror: whether half of the samples are flipped.
    """

    def __init__(
        self, roi_size: Sequence[int], angles: Sequence[float], shift: float, crop: float = 1.0, mirror: bool = False
    ) -> None:
        super().__init__(roi_size)
        check_flags(mirror=mirror)
        self.angles = [float(angle) for angle in angles]
        self.shift = shift
        self.crop = crop
        self.mirror = mirror

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image = data["image"]
        direction = torch.cat([sample_choice(image, (1.0, -1.0)) for _ in range(2)], 1)
        shift = direction * sample_choice(image, (0.0, self.shift))
        sign = sample_choice(image, (1.0, -1.0) if self.mirror else (1.0,))
        return self.warp_batch(
            data, sample_choice(image, self.angles), sign, sample_uniform(image, self.crop, 1), shift
        )


class RandFlipRotateBatchd(_RandWarp):
    """TransUNet's augmentation: half of the samples get right-angle rotations and a flip, a quarter a small one.

    Args:
        roi_size: the window.
        degrees: the largest small rotation.
        prob: the probability that the augmentation applies to a sample at all.
    """

    def __init__(self, roi_size: Sequence[int], degrees: float = 20.0, prob: float = 1.0) -> None:
        super().__init__(roi_size)
        self.degrees = degrees
        self.prob = prob

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image = data["image"]
        chance = sample_uniform(image, 0, 1)
        flipped = chance < 0.5 * self.prob
        small_angles = sample_uniform(image, -self.degrees, self.degrees) * (chance < 0.75 * self.prob)
        right_angles = sample_choice(image, (0.0, 90.0, 180.0, 270.0))
        return self.warp_batch(data, torch.where(flipped, right_angles, small_angles), torch.where(flipped, -1, 1))
