"""Running trained weights on cached cases, for `calibrate_weights`. Each inferer has its own probe."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional as F

from medseg_networks.inference.confidence import Structure
from medseg_networks.inference.features import Features
from medseg_networks.inference.quality import Quality
from medseg_networks.inference.slides import SlideInferer
from medseg_networks.inference.volumes import MAX_DOMAIN_RANK
from medseg_networks.io.runs import rasterize_polygons
from medseg_networks.io.slides.geojson import get_rings
from medseg_networks.transforms.model_space import ModelSpace
from medseg_networks.transforms.slides import iter_slides
from medseg_networks.utils.constants import IGNORE_LABEL
from medseg_networks.utils.overlap import compute_dice_from_counts

SLICES_PER_CASE = 12
SLABS_PER_CASE = 2
LOCATE_STEP = 3  # Of the sampled slices, every third one locates the structures.
WINDOWS_PER_SLIDE = 64
MAX_SLIDE_SIDE = 6144  # in the network's pixels
MAX_ZOOM = 1.3
MAX_GAMMA = 1.6
MAX_GAIN = 1.25
MAX_NOISE = 0.04

Sample = Mapping[str, Any]


class ScoredStructure(NamedTuple):
    """The confidence of a structure or an object, and its true Dice."""

    structure: Structure
    confidence: float
    dice: float


def _draw_factor(limit: float, random: np.random.Generator) -> float:
    return float(limit ** random.uniform(-1, 1))


def perturb_intensities(images: Tensor, random: np.random.Generator) -> Tensor:
    """Change the contrast, sharpness and noise of (N, C, H, W), as another scanner or stain would."""
    gains = images.new_tensor([_draw_factor(MAX_GAIN, random) for _ in range(images.shape[1])])[:, None, None]
    blurred = torch.lerp(images, F.avg_pool2d(images, 3, 1, 1, count_include_pad=False), random.uniform(-0.5, 1))
    noise = torch.from_numpy(random.standard_normal(images.shape, np.float32)) * random.uniform(0, MAX_NOISE)
    return (blurred.clamp(0, 1) ** _draw_factor(MAX_GAMMA, random) * gains + noise * (images > 0)).clamp(0, 1)


def _sample_evenly(stop: int, max_count: int, random: np.random.Generator) -> Tensor:
    count = min(max_count, stop)
    return ((torch.arange(count, dtype=torch.float64) + random.random()) * stop / count).long()


@dataclass
class Probe(ABC):
    """A network on its `device`, with the inferer that runs it. `max_rank` is that of `summarize_distances`."""

    inferer: Any
    network: nn.Module
    device: torch.device
    max_rank: int | None = None

    @abstractmethod
    def extract_features(self, sample: Sample, random: np.random.Generator) -> Iterator[Features]:
        """Yield the features of a part of a training case, and then those of a perturbed part."""

    @abstractmethod
    def score_structures(self, sample: Sample) -> tuple[Quality, list[ScoredStructure]]:
        """Segment a validation case, and score what is found in it and labelled."""


class VolumeProbe(Probe):
    """Samples slices, or slabs, from a case that is cached in model space."""

    def extract_features(self, sample: Sample, random: np.random.Generator) -> Iterator[Features]:
        inferer = copy(self.inferer)
        spacing = None if inferer.space.spacing is None else 1.0
        inferer.space = ModelSpace(spacing, (0, 1), percentiles=False, size=inferer.roi_size)
        inferer.min_piece = 0
        slice_distance = (inferer.locate_spacing or 1) / LOCATE_STEP
        for is_perturbed in (False, True):
            if is_perturbed:  # Features depend on the windows too, which users may change.
                inferer.locate_spacing = inferer.locate_spacing if random.random() < 0.5 else None
                inferer.mirror_axes = [axis for axis in inferer.mirror_axes if random.random() < 0.5]
            parts = []
            for indices in self._sample_stacks(len(sample["image"]), random):
                neighbours = sample["neighbours"][indices] if "neighbours" in sample else indices[:, None]
                slices = sample["image"][neighbours].flatten(1, 2).float()
                zoom = _draw_factor(MAX_ZOOM, random) if is_perturbed else 1.0
                slices = perturb_intensities(slices, random) if is_perturbed else slices
                affine = torch.diag(torch.tensor([slice_distance, zoom, zoom, 1]))
                image = MetaTensor(slices.transpose(0, 1), affine=affine)
                parts.append(inferer.infer_case(image, self.network, self.device).features)
            if all(parts):
                yield Features.concatenate(parts)

    def _sample_stacks(self, slice_count: int, random: np.random.Generator) -> list[Tensor]:
        """Return the indices of a few slabs, or of one stack of separate slices, spread evenly over the scan."""
        if len(self.inferer.roi_size) == 2:
            return [_sample_evenly(slice_count, SLICES_PER_CASE, random)]
        depth = min(self.inferer.roi_size[0], slice_count)
        starts = _sample_evenly(slice_count - depth + 1, min(SLABS_PER_CASE, slice_count // depth), random)
        return [start + torch.arange(depth) for start in starts]

    def score_structures(self, sample: Sample) -> tuple[Quality, list[ScoredStructure]]:
        prediction = self.inferer.infer_case(sample["image"], self.network, self.device)
        label = sample["label"].as_tensor().numpy()
        mask = prediction.mask.as_tensor().numpy()
        is_compared = ((label > 0) | (mask > 0)) & (label != IGNORE_LABEL)
        label = label[is_compared]
        mask = mask[is_compared]
        labelled = sample.get("labelled")
        scores = []
        for structure, confidence in prediction.quality.confidences[0].items():
            if confidence is not None and (labelled is None or labelled[list(structure)].all()):
                predicted = np.isin(mask, structure)
                expected = np.isin(label, structure)
                if predicted.any():  # It may lie entirely in ignored voxels.
                    dice = compute_dice_from_counts((predicted & expected).sum(), expected.sum(), predicted.sum())
                    scores.append(ScoredStructure(structure, confidence, float(dice)))
        return prediction.quality, scores


class SlideProbe(Probe):
    """Samples windows on a cached slide's tissue."""

    def extract_features(self, sample: Sample, random: np.random.Generator) -> Iterator[Features]:
        image = sample["image"][0]
        size = np.array(self.inferer.roi_size)
        points = sample["tissue"].numpy() if len(sample["tissue"]) else np.zeros((1, 2), int)
        count = min(WINDOWS_PER_SLIDE, 1 + image[0].numel() // size.prod())
        for is_perturbed in (False, True):
            recorder = self.inferer.create_recorder(self.network, "a training case")
            windows = [self._crop_window(image, point, size) for point in random.choice(points, count)]
            windows = [perturb_intensities(window, random) if is_perturbed else window for window in windows]
            with recorder.attach_hooks():
                for batch in torch.cat(windows).split(self.inferer.get_batch_size(self.device)):
                    recorder(batch.to(self.device))
            if features := recorder.get_features():
                yield features

    @staticmethod
    def _crop_window(image: Tensor, centre: np.ndarray, size: np.ndarray) -> Tensor:
        """The window lies within the image, or has a smaller image at its centre, as in inference."""
        top, left = np.minimum(centre - size // 2, image.shape[1:] - size).clip(0).tolist()
        window = image[None, :, top : top + size[0], left : left + size[1]] / 255
        rows, columns = (size - window.shape[2:]).tolist()
        return F.pad(window, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))

    def score_structures(self, sample: Sample) -> tuple[Quality, list[ScoredStructure]]:
        starts = [max(0, (side - MAX_SLIDE_SIDE) // 2) for side in sample["image"].shape[1:]]
        region = (..., *(slice(start, start + MAX_SLIDE_SIDE) for start in starts))
        label = sample["label"].as_tensor()[region][0].numpy()
        (slide,) = iter_slides(sample["image"][region][None])
        prediction = self.inferer.infer_case(slide, self.network, self.device)
        objects = prediction.mask
        labelled = sample.get("labelled")
        scores = [
            ScoredStructure((value,), confidence, dice)
            for value, (polygons, confidences) in enumerate(zip(objects.contours, objects.confidences, strict=True), 1)
            if labelled is None or labelled[value]
            for confidence, dice in zip(confidences, compute_object_dices(polygons, label, value), strict=True)
            if dice is not None
        ]
        return prediction.quality, scores


def compute_object_dices(polygons: list[Any], label: np.ndarray, value: int) -> list[float | None]:
    """Return each polygon's Dice with the labelled objects that it overlaps; None where it covers ignored pixels."""
    object_ids, _ = ndimage.label(label == value)
    sizes = np.bincount(object_ids[object_ids > 0], minlength=1)
    dices: list[float | None] = []
    for polygon in polygons:
        left, top, right, bottom = (int(bound) for bound in polygon.bounds)
        box = slice(top, min(bottom + 1, label.shape[0])), slice(left, min(right + 1, label.shape[1]))
        inside = rasterize_polygons((label.shape[0], label.shape[1]), [get_rings(polygon)]).rasterize_window(*box)
        if inside is None or (label[box][inside] == IGNORE_LABEL).any():
            dices.append(None)
            continue
        covered = object_ids[box][inside]
        label_size = sizes[np.unique(covered)].sum()
        dices.append(float(compute_dice_from_counts(np.count_nonzero(covered), label_size, len(covered))))
    return dices


@singledispatch
def create_probe(inferer: object, network: nn.Module, device: torch.device) -> Probe:
    """Return the probe for an inferer's type."""
    return VolumeProbe(inferer, network, device, MAX_DOMAIN_RANK)


@create_probe.register
def _create_slide_probe(inferer: SlideInferer, network: nn.Module, device: torch.device) -> Probe:
    return SlideProbe(inferer, network, device)
