"""Sampling batches of 2D crops or slabs from cached volumes."""

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from math import ceil, hypot
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.transforms import MapTransform
from torch import Tensor

from medseg_networks.errors import MedsegError
from medseg_networks.training.cache import VolumeCache
from medseg_networks.transforms.loading import Sample
from medseg_networks.utils.constants import IGNORE_LABEL
from medseg_networks.utils.distributed import get_rank, get_world_size
from medseg_networks.utils.prefetch import prefetch_results

POINTS_PER_CLASS = 500
GPU_READERS = 4

Arrays = dict[str, np.ndarray]


class Crop(NamedTuple):
    """A cached case, the indices of a crop's slices, which may lie beyond the scan, and its centre in plane."""

    case: Arrays
    slice_indices: Sequence[int]
    centre: np.ndarray


def _select_points(mask: Tensor) -> Tensor:
    points = mask.nonzero()
    return points[torch.arange(POINTS_PER_CLASS) * len(points) // POINTS_PER_CLASS].int()


class FindForegroundd(MapTransform):
    """Adds "foreground", (classes present, 500, 3): slice, row and column of voxels spread evenly over each class.

    A label with ignored voxels also gets "annotated", (500, 3), spread over the voxels that are not ignored.
    """

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        label = data[self.keys[0]][:, 0]
        values = torch.bincount(label.flatten()).nonzero().flatten().tolist()
        points = [_select_points(label == value) for value in values if value not in (0, IGNORE_LABEL)]
        result = {**data, "foreground": torch.stack(points) if points else torch.empty(0, POINTS_PER_CLASS, 3)}
        if IGNORE_LABEL in values:
            result["annotated"] = _select_points(label != IGNORE_LABEL) if len(values) > 1 else torch.empty(0, 3)
        return result


def _get_source_indices(case: Arrays, key: str, slice_index: int) -> Sequence[int]:
    """An image's channels continue with those of the slice's neighbours."""
    return case["neighbours"][slice_index] if key == "image" and "neighbours" in case else [slice_index]


class SliceBatches:
    """Batches of {"image": (B, C, side, side), "label": (B, 1, side, side)}, prefetched in threads.

    Each crop is wide enough that a window of `roi_size`, rotated by any angle and scaled by `max_zoom_out`, fits into
    it. Beyond the scan it is zero, as in inference. A slide has "tissue", the points among which crops are sampled;
    beyond its border it is reflected, and its uint8 values are scaled to 0…1. If any case is partly labelled, batches
    also have "labelled", bool (B, 255), which says whether each sample labels each class.

    The seed and `epoch` determine the batches. Several processes each take their part of the same batches.

    Args:
        dataset: the cached cases.
        roi_size: the window. With three entries, crops are slabs (B, C, roi_size[0], side, side).
        batch_size: the number of crops in a batch, over all processes.
        steps: the number of batches in an epoch, or None for one pass over all slices, each at the centre of its crop.
        foreground_share: the fraction of the crops that lie near a voxel of a random class of a random case, which
            favours small structures. The others lie anywhere in any case.
        max_zoom_out: the largest scaling of the augmentation. Half of the slabs are scaled across slices by up to this
            factor, either way.
        seed: the seed of the sampling.
    """

    def __init__(
        self,
        dataset: VolumeCache,
        roi_size: Sequence[int],
        batch_size: int,
        steps: int | None,
        foreground_share: float = 0.5,
        max_zoom_out: float = 1.0,
        seed: int = 0,
    ) -> None:
        if batch_size < get_world_size() or (steps is not None and steps < 1):
            raise MedsegError(
                f"batch_size must be at least 1 for each process and steps_per_epoch at least 1, got {batch_size} "
                f"and {steps}"
            )
        self.dataset = dataset
        self.batch_size = batch_size
        self.steps = steps
        self.foreground_share = foreground_share
        self.max_zoom_out = max_zoom_out
        self.has_slabs = len(roi_size) == 3
        self.depth = roi_size[0] if self.has_slabs else 1
        self.roi_size = np.array(roi_size[-2:])
        self.side = 2 * ceil(hypot(*self.roi_size) * max_zoom_out / 2)
        self.seed = seed
        self.epoch = 1
        self.device = torch.device("cpu")  # where the batches arrive; a trainer sets its own
        self._cases: list[Arrays] = []
        self._is_partial = False

    def __len__(self) -> int:
        """For passes over the slices, it is 0 until the cases are prepared."""
        return self.steps or ceil(sum(len(case["label"]) for case in self._cases) / self.batch_size)

    def prepare(self) -> None:
        """Fill the cache, and reject data without any foreground."""
        if self._cases:
            return
        cases = [{key: value.numpy() for key, value in case.items()} for case in self.dataset.prepare()]
        if not cases:
            raise MedsegError("there are no training cases: give --dataset_dir, with patients that are not held out")
        if not any(len(case["foreground"]) for case in cases):
            raise MedsegError(f"all {len(cases)} training labels are empty; check the labels")
        self._cases = [case for case in cases if "annotated" not in case or len(case["annotated"])]
        self._is_partial = any("annotated" in case or not np.all(case.get("labelled", True)) for case in cases)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        self.prepare()
        random = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        crops = self._sample_crops(random) if self.steps else self._iter_all_slices(random)
        batches = (list(islice(crops, self.batch_size))[get_rank() :: get_world_size()] for _ in range(len(self)))
        reader_count = GPU_READERS if self.device.type == "cuda" else 1
        with ThreadPoolExecutor(reader_count) as readers:
            yield from map(self._move_to_device, prefetch_results(readers, self._read_batch, batches, reader_count))

    def _move_to_device(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        batch = {key: tensor.to(self.device, non_blocking=True) for key, tensor in batch.items()}
        return batch | {"image": batch["image"] * (1 / 255)} if batch["image"].dtype == torch.uint8 else batch

    def _allocate_zeros(self, shape: Sequence[int], dtype: np.dtype) -> Tensor:
        """Pinned memory is copied to a GPU asynchronously. NumPy fills it, as torch would start more threads."""
        tensor = torch.from_numpy(np.empty(0, dtype)).new_empty(shape, pin_memory=self.device.type == "cuda")
        tensor.numpy().fill(0)
        return tensor

    def _read_batch(self, crops: list[Crop]) -> dict[str, Tensor]:
        batch = {}
        first_case = self._cases[0]
        for key in ("image", "label"):
            shape = (len(_get_source_indices(first_case, key, 0)), first_case[key].shape[1])
            tensor = self._allocate_zeros((len(crops), *shape, self.depth, self.side, self.side), first_case[key].dtype)
            for crop, output in zip(crops, tensor.numpy(), strict=True):
                self._copy_crop(crop, key, output)
            batch[key] = tensor.flatten(1, 2) if self.has_slabs else tensor.flatten(1, 3)
        if self._is_partial:
            batch["labelled"] = self._allocate_zeros((len(crops), IGNORE_LABEL), np.dtype(bool))
            for crop, output in zip(crops, batch["labelled"].numpy(), strict=True):
                labelled = crop.case.get("labelled", np.ones(IGNORE_LABEL, bool))[:IGNORE_LABEL]
                output[: len(labelled)] = labelled
        return batch

    def _copy_crop(self, crop: Crop, key: str, output: np.ndarray) -> None:
        """`output` is (neighbours, channels, depth, side, side)."""
        volume = crop.case[key]
        corner = crop.centre - self.side // 2
        start = np.maximum(corner, 0)
        stop = np.minimum(corner + self.side, volume.shape[2:])
        rows, columns = map(slice, start, stop)
        output_rows, output_columns = map(slice, start - corner, stop - corner)
        padding = [(0, 0), *zip(start - corner, corner + self.side - stop, strict=True)]
        reflects = "tissue" in crop.case and (stop - start < self.side).any()
        for position, slice_index in enumerate(crop.slice_indices):
            if not 0 <= slice_index < len(volume):
                continue
            for neighbour, source_index in enumerate(_get_source_indices(crop.case, key, slice_index)):
                region = volume[source_index, :, rows, columns]
                if reflects:
                    output[neighbour, :, position] = np.pad(region, padding, "symmetric")
                else:
                    output[neighbour, :, position, output_rows, output_columns] = region

    def _iter_all_slices(self, random: np.random.Generator) -> Iterator[Crop]:
        """The last batch is completed with the first slices."""
        slices = [(case, index) for case in self._cases for index in range(len(case["label"]))]
        for position in cycle(random.permutation(len(slices))):
            case, index = slices[position]
            yield Crop(case, self._sample_slab(case, index, random), np.array(case["label"].shape[2:]) // 2)

    def _sample_slab(self, case: Arrays, slice_index: int, random: np.random.Generator) -> Sequence[int]:
        """A slab that contains the slice lies within the scan, or has a shorter scan at its centre, as in inference."""
        if not self.has_slabs:
            return [slice_index]
        step = self.max_zoom_out ** (random.uniform(-1, 1) * random.integers(2))
        length = self.depth * step
        surplus = len(case["label"]) - length
        start = np.clip(slice_index + 0.5 - random.uniform(0, length), 0, surplus) if surplus > 0 else surplus / 2
        return np.floor(start + (np.arange(self.depth) + 0.5) * step).astype(int).tolist()

    def _sample_crops(self, random: np.random.Generator) -> Iterator[Crop]:
        max_offset = self.roi_size // 4
        foreground_cases = [case for case in self._cases if len(case["foreground"])]
        while True:
            case = self._cases[random.integers(len(self._cases))]
            in_foreground = random.random() < self.foreground_share
            if in_foreground and not len(case["foreground"]):
                case = foreground_cases[random.integers(len(foreground_cases))]
            slice_count, _, *size = case["label"].shape
            # Windows overhang the scan by up to a quarter, or just cover a scan that is smaller than they are.
            low = np.minimum(max_offset, np.array(size) // 2)
            high = size - low
            if in_foreground or "annotated" in case:
                points = case["foreground"] if in_foreground else case["annotated"][None]
                slice_index, *pixel = points[random.integers(len(points)), random.integers(points.shape[1])]
                centre = pixel + random.integers(-max_offset, max_offset, endpoint=True)
            elif len(tissue := case.get("tissue", ())):
                slice_index = 0
                centre = tissue[random.integers(len(tissue))]
            else:
                slice_index = random.integers(slice_count)
                centre = random.integers(low, high, endpoint=True)
            yield Crop(case, self._sample_slab(case, int(slice_index), random), np.clip(centre, low, high))
