"""Intensity augmentation, which imitates other scanners, protocols and stains."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, RandomizableTrait
from torch import Tensor
from torch.nn import functional as F

from medseg_networks.transforms.augmentation.random import sample_choice, sample_uniform
from medseg_networks.transforms.loading import Sample
from medseg_networks.utils.constants import IGNORE_LABEL


class _RandIntensity(MapTransform, RandomizableTrait):
    """The base of transforms that change each sample at random. Images stay within 0…1.

    Args:
        keys: the keys of the images.
        strength: the largest change, in the transform's own unit.
        prob: the probability that a sample is changed.
    """

    def __init__(self, keys: KeysCollection, strength: float, prob: float) -> None:
        super().__init__(keys)
        self.strength = strength
        self.prob = prob

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        """Transform (B, C · depth, H, W), in which the slices of each channel are consecutive."""
        raise NotImplementedError

    def sample_strength(self, image: Tensor) -> Tensor:
        """Return `strength` for the samples to change and 0 for the others, (B, 1, 1, 1)."""
        return sample_uniform(image, self.strength, self.strength, self.prob)

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.keys:
            image = data[key]
            depth = image.shape[2] if image.ndim == 5 else 1
            result[key] = self.augment_image(image.flatten(1, -3), depth).clamp_(0, 1).reshape(image.shape)
        return result


class RandShadeBatchd(_RandIntensity):
    """Bias field: multiplies each channel by a smooth field whose logarithm is within ±`strength`.

    Args:
        slices: the number of slices that the channels are of. All slices get the same fields.
    """

    def __init__(self, keys: KeysCollection, strength: float, prob: float, slices: int = 1) -> None:
        super().__init__(keys, strength, prob)
        self.slices = slices

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        knots = 2 * torch.rand(len(image), image.shape[1] // (self.slices * depth), 2, 2, device=image.device) - 1
        field = (knots.repeat(1, self.slices, 1, 1) * self.sample_strength(image)).exp()
        field = F.interpolate(field, image.shape[2:], mode="bilinear", align_corners=True)
        return (image.unflatten(1, (-1, depth)) * field[:, :, None]).flatten(1, 2)


class RandGammaBatchd(_RandIntensity):
    """Gamma correction: raises to a power whose logarithm is within ±`strength`."""

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        exponent = sample_uniform(image, -self.strength, self.strength, self.prob).exp()
        return (image.clamp_min(1e-12).log() * exponent).exp()


class RandContrastBatchd(_RandIntensity):
    """Scales about the mean by a factor whose logarithm is within ±`strength`, and shifts by a quarter of that."""

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        strength = self.sample_strength(image)
        gain = (strength * sample_uniform(image, -1, 1)).exp()
        shift = strength * sample_uniform(image, -0.25, 0.25)
        return torch.addcmul((1 - gain) * image.mean((1, 2, 3), keepdim=True) + shift, image, gain)


class RandCurveBatchd(_RandIntensity):
    """Maps each channel through a smooth increasing curve that keeps 0 and 1, as another protocol would.

    The curve's slope differs from 1 by at most `strength`, so it is increasing for a `strength` below 1.
    """

    HARMONIC_COUNT = 3

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        strength = self.sample_strength(image) / self.HARMONIC_COUNT
        channels = image.reshape(len(image), -1, depth, image[0, 0].numel())
        result = channels.clone()
        for harmonic in range(1, self.HARMONIC_COUNT + 1):
            slope = strength * (2 * torch.rand(*channels.shape[:2], 1, 1, device=image.device) - 1)
            result.addcmul_((channels * (torch.pi * harmonic)).sin_(), slope / (torch.pi * harmonic))
        return result.view_as(image)


class RandBlurBatchd(_RandIntensity):
    """Moves by up to `strength` towards the mean of 3×3 pixels, or half as far away from it, which sharpens."""

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        padded = F.pad(image, (1, 1, 1, 1), "replicate")
        rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
        mean = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).div_(9)
        return image.lerp(mean, sample_uniform(image, -self.strength / 2, self.strength, self.prob))


class RandNoiseBatchd(_RandIntensity):
    """Adds Gaussian noise whose standard deviation is up to `strength`."""

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        return image + torch.randn_like(image) * sample_uniform(image, 0, self.strength, self.prob)


class RandStainBatchd(_RandIntensity):
    """Stain augmentation for images of absorbed light: mixes and scales the colours' optical densities.

    The logarithm of the density moves by up to `strength`, each colour's by half of that, and the background is tinted.
    """

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        strength = self.sample_strength(image)[..., 0]

        def sample_matrix(rows: int, columns: int, scale: float) -> Tensor:
            return scale * strength * (2 * torch.rand(len(image), rows, columns, device=image.device) - 1)

        mixing = torch.eye(3, device=image.device) + sample_matrix(3, 3, 0.2)
        mixing = mixing * (sample_matrix(1, 1, 1) + sample_matrix(3, 1, 0.5)).exp()
        log_light = (1 - image).clamp_min(1 / 255).log().flatten(2)
        tint = sample_matrix(3, 1, 0.2) + sample_matrix(1, 1, 0.2)
        return 1 - torch.baddbmm(tint, mixing, log_light).exp().view_as(image)


class RandHueBatchd(_RandIntensity):
    """Imitates stains of other colours: mixes the channels' differences from their mean by a random matrix.

    The matrix's entries are within ±`strength`. The mean of the channels is kept, and with it the tissue's texture.
    """

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        grey = image.mean(1, keepdim=True)
        mixing = self.strength * (2 * torch.rand(len(image), 3, 3, device=image.device) - 1)
        chroma = (mixing - mixing.mean(1, keepdim=True)) @ (image - grey).flatten(2)
        # A stain's overall hue is independent of how its structures differ in hue.
        chroma = chroma.view_as(image) + grey * 0.3 * (mixing[:, :, :1] - mixing[:, :, :1].mean(1, True))[..., None]
        return torch.where(self.sample_strength(image) > 0, grey + chroma, image)


class RandExposureBatchd(_RandIntensity):
    """Underexposure, for images of absorbed light: the logarithm of the transmitted light falls by up to `strength`."""

    def augment_image(self, image: Tensor, depth: int) -> Tensor:
        return 1 - (1 - image) * sample_uniform(image, -self.strength, 0, self.prob).exp()


class RandToneBatchd(MapTransform, RandomizableTrait):
    """Multiplies each sample by a random factor. Images stay within 0…1.

    Args:
        keys: the keys of the images.
        factors: the factors, which are equally likely.
    """

    def __init__(self, keys: KeysCollection, factors: Sequence[float]) -> None:
        super().__init__(keys)
        self.factors = factors

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.keys:
            image = data[key].flatten(1, -3)
            result[key] = (image * sample_choice(image, self.factors)).clamp_(0, 1).view_as(data[key])
        return result


class RandWashoutBatchd(MapTransform, RandomizableTrait):
    """Imitates CT with less contrast agent or none: values above that of blood fade towards it.

    Bone is kept. It is recognised as what lies at the top of `intensity_range` and away from any label.

    Args:
        intensity_range: the HU that 0 and 1 stand for.
        prob: the probability that a sample is changed.
    """

    BLOOD_HU = 45.0

    def __init__(self, intensity_range: Sequence[float], prob: float) -> None:
        super().__init__(("image", "label"))
        low, high = intensity_range
        self.blood_value = (self.BLOOD_HU - low) / (high - low)
        self.prob = prob

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image = data["image"]
        foreground = (data["label"] > 0) & (data["label"] != IGNORE_LABEL)
        near_label = F.max_pool2d(foreground.flatten(1, -3).float(), 5, 1, 2).view_as(foreground) > 0
        fraction = sample_uniform(image, 0.4, 1.2, self.prob).clamp_(max=0.95).view(-1, *[1] * (image.ndim - 1))
        excess = (image - self.blood_value).clamp_(min=0)
        return {**data, "image": image - fraction * ((image < 0.9) | near_label) * excess}
