"""Augmentation across slices, which imitates thicker slices, shorter scans and the opposite slice order."""

from collections.abc import Hashable
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, RandomizableTrait
from torch import Tensor

from medseg_networks.errors import check_flags
from medseg_networks.transforms.augmentation.random import sample_uniform
from medseg_networks.transforms.loading import Sample


class RandNeighboursBatchd(MapTransform, RandomizableTrait):
    """For images whose channels are of several slices: the slice's own, then those of its neighbours.

    Args:
        keys: the keys of the images.
        slices: the number of slices that the channels are of.
        prob: the probability that the slice replaces its neighbours, as it does in a scan of one slice.
        reverse: whether half of the samples have the neighbours below and above exchanged.
    """

    def __init__(self, keys: KeysCollection, slices: int, prob: float, reverse: bool) -> None:
        super().__init__(keys)
        check_flags(reverse=reverse)
        self.slices = slices
        self.prob = prob
        self.reverse = reverse

    def _augment_image(self, image: Tensor) -> Tensor:
        order = torch.arange(self.slices, device=image.device)
        exchanged = torch.where(order > 0, order + 2 * (order % 2) - 1, 0)
        order = torch.where(sample_uniform(image, 0, 1)[:, 0, 0] < 0.5 * self.reverse, exchanged, order)
        order = order * (sample_uniform(image, 0, 1)[:, 0, 0] >= self.prob)
        samples = torch.arange(len(image), device=image.device)[:, None]
        return image.unflatten(1, (self.slices, -1))[samples, order].flatten(1, 2)

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        return {**data, **{key: self._augment_image(data[key]) for key in self.keys}}


class RandSlabBatchd(MapTransform, RandomizableTrait):
    """For slabs (B, C, D, H, W). Batches of single slices are returned as they are.

    Args:
        blur_prob: the probability that each slice is mixed with its neighbours, as in a scan of thicker slices.
        crop_prob: the probability that only some consecutive slices are kept, as in a scan shorter than the slab.
        reverse: whether half of the samples have the order of their slices reversed.
    """

    def __init__(self, blur_prob: float, crop_prob: float, reverse: bool) -> None:
        super().__init__(("image", "label"))
        check_flags(reverse=reverse)
        self.blur_prob = blur_prob
        self.crop_prob = crop_prob
        self.reverse = reverse

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image = data["image"]
        label = data["label"]
        if image.ndim != 5:
            return dict(data)
        depth = image.shape[2]
        indices = torch.arange(depth, device=image.device)
        neighbours = (image[:, :, (indices - 1).clamp(min=0)] + image[:, :, (indices + 1).clamp(max=depth - 1)]) / 2
        image = image.lerp(neighbours, sample_uniform(image, 0, 2 / 3, self.blur_prob)[..., None])
        if self.reverse:
            reversed_samples = sample_uniform(image, 0, 1)[..., None] < 0.5
            image = torch.where(reversed_samples, image.flip(2), image)
            label = torch.where(reversed_samples, label.flip(2), label)
        # Inference centres a short scan in a slab of zeros.
        removed_count = sample_uniform(image, 1, depth, self.crop_prob)[..., None].long()
        indices = indices[:, None, None]
        kept = (indices >= removed_count // 2) & (indices < depth - (removed_count + 1) // 2)
        return {**data, "image": image * kept, "label": label * kept}
