"""Structures that overlap, such as a tumour and its core: one network output each, and one label map for all."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform
from torch import Tensor

from medseg_networks.errors import MedsegError
from medseg_networks.transforms.loading import Sample
from medseg_networks.utils.constants import IGNORE_LABEL

Regions = Mapping[str, Sequence[int]]


def get_region_labels(regions: Regions) -> list[int]:
    """Return, for nested regions from the outermost on, the label that each contains and the next does not."""
    differences = [set(outer) ^ set(inner) for outer, inner in pairwise([*regions.values(), ()])]
    pairs = zip(differences, regions.values(), strict=True)
    if any(len(difference) != 1 or not difference <= set(outer) for difference, outer in pairs):
        raise MedsegError(f"each of the regions must be the one before it less one label, got {dict(regions)}")
    return [difference.pop() for difference in differences]


def convert_regions_to_labels(logits: Tensor, region_labels: Sequence[int]) -> Tensor:
    """Convert logits (N, regions, H, W) to uint8 labels (N, H, W), by the innermost region with a positive logit."""
    labels = torch.zeros_like(logits[:, 0], dtype=torch.uint8)
    for region_logits, label in zip(logits.unbind(1), region_labels, strict=True):
        labels.masked_fill_(region_logits > 0, label)
    return labels


class ToRegionsBatchd(MapTransform):
    """Converts labels (B, 1, …) to (B, regions, …) of 0 and 1, for a loss with `sigmoid`.

    In a partly labelled batch, a region is `IGNORE_LABEL` where it is not known whether a voxel belongs to it.

    Args:
        keys: the keys of the labels.
        regions: the labels of each region, by name.
    """

    def __init__(self, keys: KeysCollection, regions: Regions) -> None:
        super().__init__(keys)
        self.regions = regions

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.keys:
            channels = [_make_region(data[key], values, data.get("labelled")) for values in self.regions.values()]
            result[key] = torch.cat(channels, 1)
        return result


def _make_region(label: Tensor, values: Sequence[int], labelled: Tensor | None) -> Tensor:
    inside = torch.stack([label == value for value in values]).any(0)
    if labelled is None:
        return inside.byte()
    complete = torch.stack([labelled[:, value] for value in values]).all(0).view(-1, *[1] * (label.ndim - 1))
    return inside.byte().masked_fill((label == IGNORE_LABEL) | (~complete & ~inside), IGNORE_LABEL)
