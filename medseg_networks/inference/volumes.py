"""Sliding-window inference on volumes and 2D images that never holds a whole volume's logits."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from math import ceil, log
from typing import Any, cast

import torch
from monai.data import MetaTensor
from torch import Tensor
from torch.nn import functional as F

from medseg_networks.errors import MedsegError, check_flags
from medseg_networks.inference.boxes import (
    Box,
    find_body_box,
    find_structure_box,
    sample_slice_indices,
    touches_inner_face,
)
from medseg_networks.inference.components import remove_small_components
from medseg_networks.inference.confidence import SoftDice
from medseg_networks.inference.features import FeatureRecorder
from medseg_networks.inference.probabilities import Probabilities
from medseg_networks.inference.slabs import LogitStream, resample_stream
from medseg_networks.inference.tiling import Tiling
from medseg_networks.inference.windows import Network, Prediction, WindowInferer, unwrap_module
from medseg_networks.models.checkpoint import get_training_settings
from medseg_networks.transforms.loading import get_affine, get_source_name
from medseg_networks.transforms.model_space import ModelSpace, ModelVolume
from medseg_networks.transforms.regions import Regions, get_region_labels
from medseg_networks.transforms.resampling import to_labels

MAX_DOMAIN_RANK = 8  # So many best-fitting slices make a long scan a valid input.
AIR_LOGIT = -20.0

Padding = tuple[int, int, int, int]  # left, right, top and bottom
LogitWriter = Callable[[int, Tensor], None] | None  # receives the index of a chunk's first slice, and its logits


class SliceWindowInferer(WindowInferer):
    """MetaTensor (B, C, slices, rows, columns) as stored → uint8 MetaTensor (B, 1, slices, rows, columns).

    A few slices at a time are scaled and resampled into `space` and covered with Gaussian-weighted windows. Each chunk
    of logits goes to its consumers at once: the labels, the confidence and the probabilities. A cine has its frames
    on the channel axis of both tensors.

    Args:
        space: the voxel size and intensity scale of training.
        roi_size: the window: rows and columns, or for slabs slices, rows and columns.
        overlap, precision, batch_size, verify, check_domain: see `WindowInferer`.
        regions: if the network scores nested regions rather than classes, the labels of each, the outermost first.
        threshold: the probability from which a pixel belongs to a region.
        min_piece: see `remove_small_components`. Regions count as one structure.
        mirror_axes: 0 for the rows and 1 for the columns; see `Tiling`. Axes that training did not mirror are ignored.
        skip_air: whether windows cover only the bounding box of the voxels above the low end of the intensity range.
            The rest is background.
        locate_spacing: unless 0 or None, a coarse pass segments slices so many mm apart. Windows then cover only the
            bounding box of what it finds, with a margin, or all of the scan if it finds nothing. A structure that is
            shorter than this distance and lies apart from the others may be missed. It has no effect on slabs.
        save_probabilities: whether `infer_case` also returns the probabilities.
    """

    free_settings = ("mirror_axes",)

    def __init__(
        self,
        space: ModelSpace,
        roi_size: Sequence[int],
        overlap: float = 0.25,
        precision: str = "auto",
        batch_size: int | None = None,
        verify: bool = True,
        regions: Regions | None = None,
        threshold: float = 0.5,
        min_piece: float = 0.0,
        mirror_axes: Sequence[int] = (),
        skip_air: bool = False,
        check_domain: bool = True,
        save_probabilities: bool = False,
        locate_spacing: float | None = None,
    ) -> None:
        super().__init__(roi_size, overlap, precision, batch_size, verify, check_domain)
        if not isinstance(mirror_axes, list | tuple) or not set(mirror_axes) <= {0, 1}:
            raise MedsegError(f"mirror_axes must be [], [0], [1] or [0, 1], got {mirror_axes!r}")
        if not 0 < threshold < 1 or (threshold != 0.5 and not regions):
            raise MedsegError(f"threshold must be between 0 and 1, and is for regions only; got {threshold}")
        if not 0 <= min_piece <= 1:
            raise MedsegError(f"min_piece must be between 0 and 1, got {min_piece}")
        if locate_spacing is not None and not (isinstance(locate_spacing, int | float) and locate_spacing >= 0):
            raise MedsegError(f"locate_spacing must be a positive number, 0 or null, got {locate_spacing!r}")
        check_flags(skip_air=skip_air, save_probabilities=save_probabilities)
        self.space = space
        self.regions = regions
        self.shells = get_region_labels(regions) if regions else None
        self.threshold_logit = log(threshold / (1 - threshold))
        self.min_piece = min_piece
        self.mirror_axes = sorted(set(mirror_axes))
        self.skip_air = skip_air
        self.locate_spacing = locate_spacing
        self.save_probabilities = save_probabilities

    def __call__(self, inputs: Tensor, network: Network, *args: Any, **kwargs: Any) -> MetaTensor:
        if not isinstance(inputs, MetaTensor) or inputs.ndim != 5:
            raise MedsegError("inputs must be a batch of volumes with their affine; run the preprocessing first")
        # A host that adds the batch axis itself leaves the affine without one.
        affines = inputs.affine.expand(len(inputs), 4, 4)
        meta = {"filename_or_obj": get_source_name(inputs), "frames": _count_frames(inputs)}
        masks = [
            self._segment_scan(MetaTensor(voxels, meta=meta | {"affine": affine}), network, is_batched=True).mask
            for voxels, affine in zip(inputs.as_tensor(), affines, strict=True)
        ]
        return MetaTensor(torch.stack(masks) if masks[1:] else masks[0][None]).copy_meta_from(inputs)

    def infer_case(self, image: MetaTensor, network: Network, device: torch.device) -> Prediction:
        if not isinstance(image, MetaTensor) or image.ndim != 4:
            raise MedsegError("image must be a volume with its affine; run the preprocessing first")
        prediction = self._segment_scan(cast(MetaTensor, image.to(device)), network, is_batched=False)
        mask = MetaTensor(prediction.mask.cpu()).copy_meta_from(image)
        return Prediction(mask, prediction.quality, prediction.features, prediction.probabilities)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "spacing": self.space.spacing,
            "intensity_range": list(self.space.intensity_range),
            "percentiles": self.space.percentiles,
            **super().settings,
            "regions": self.shells,
            "context": list(self.space.context),
            "slice_spacing": self.space.slice_spacing,
            "mirror_axes": self.mirror_axes,
        }

    def get_mirror_axes(self, network: Network) -> list[int]:
        """Return those of `mirror_axes` that the network's training mirrored."""
        module = unwrap_module(network)
        recorded = get_training_settings(module) if self.verify and module is not None else {}
        return [axis for axis in self.mirror_axes if axis in recorded.get("mirror_axes", (0, 1))]

    @torch.no_grad()
    def _segment_scan(self, image: MetaTensor, network: Network, is_batched: bool) -> Prediction:
        """The mask is a plain tensor on the image's device. A batch has no use for confidences or probabilities."""
        source = get_source_name(image)
        affine = get_affine(image)
        frame_count = _count_frames(image)
        calibration = self.load_calibration(network)
        recorder = self.create_recorder(network, source, records=not is_batched or calibration.domain is not None)
        probabilities = None
        if self.save_probabilities and not is_batched:
            probabilities = Probabilities(frame_count, tuple(image.shape[1:]), affine, not self.regions)
        masks = torch.empty(frame_count, *image.shape[1:], dtype=torch.uint8, device=image.device)
        soft_dices = []
        with recorder.attach_hooks():
            for frame, (voxels, mask) in enumerate(zip(image.as_tensor().chunk(frame_count), masks, strict=True)):
                volume = ModelVolume(self.space, voxels, affine, source)
                write_logits = partial(probabilities.write_logits, frame) if probabilities else None
                soft_dice = self._segment_frame(volume, network, recorder, mask, write_logits)
                soft_dices.append({} if is_batched else soft_dice.compute_scores(mask))
        features = recorder.get_features()
        quality = calibration.assess_scan(features, soft_dices, MAX_DOMAIN_RANK * frame_count)
        self.enforce_quality(quality, source)
        return Prediction(masks, quality, features, probabilities)

    def _segment_frame(
        self, volume: ModelVolume, network: Network, recorder: FeatureRecorder, mask: Tensor, write_logits: LogitWriter
    ) -> SoftDice:
        """Fill `mask`. If a structure reaches the border of the located box, the whole body is segmented again."""
        whole = Box(range(volume.slice_count), *map(range, volume.size))
        voxels = volume.stored_slices.transpose(0, 1)
        body = find_body_box(voxels, volume.limits[0], whole, self.roi_size[-2:]) if self.skip_air else whole
        for box in (self._locate_structures(volume, body, recorder.predict), body):
            tiling = self._create_tiling(box, self.overlap, self.get_mirror_axes(network), mask.device)
            soft_dice = self._segment_box(volume, box, tiling, recorder, mask.zero_(), write_logits)
            self._remove_small_components(mask)
            if not touches_inner_face(mask, box, body, whole):
                break
        return soft_dice

    def _create_tiling(self, box: Box, overlap: float, mirror_axes: Sequence[int], device: torch.device) -> Tiling:
        return Tiling((len(box.rows), len(box.columns)), self.roi_size[-2:], overlap, mirror_axes, device)

    def _locate_structures(self, volume: ModelVolume, body: Box, predict: Network) -> Box:
        """Return the box of the structures that a few slices show, with the fewest windows that cover them."""
        step = round((self.locate_spacing or 0) / volume.slice_distance)
        if not 1 < step < volume.slice_count or self.space.spacing is None or len(self.roi_size) == 3:
            return body
        indices = sample_slice_indices(volume.slice_count, step)
        device = volume.stored_slices.device

        def read_inputs(start: int, stop: int) -> Tensor:
            return body.crop_slices(torch.cat([volume.read_inputs(index, index + 1) for index in indices[start:stop]]))

        tiling = self._create_tiling(body, 0, (), device)
        stream = LogitStream(read_inputs, len(indices), tiling, predict, self.get_batch_size(device), None, 0)
        with closing(iter(stream)) as chunks:
            labels = [to_labels(logits - self.threshold_logit, logits.shape[2:], self.shells) for logits in chunks]
        margin = ceil(step * volume.slice_distance / 2 / self.space.spacing)
        return find_structure_box(torch.cat(labels).cpu() > 0, indices, body, margin, self.roi_size)

    def _segment_box(
        self,
        volume: ModelVolume,
        box: Box,
        tiling: Tiling,
        recorder: FeatureRecorder,
        mask: Tensor,
        write_logits: LogitWriter,
    ) -> SoftDice:
        """Pass each chunk of the box's logits to the consumers. Everything outside the box is background."""

        def read_inputs(start: int, stop: int) -> Tensor:
            return box.crop_slices(volume.read_inputs(box.slices.start + start, box.slices.start + stop))

        depth = self.roi_size[0] if len(self.roi_size) == 3 else None
        batch_size = self.get_batch_size(mask.device)
        stream = LogitStream(
            read_inputs, len(box.slices), tiling, recorder, batch_size, depth, self.overlap, recorder.merge_windows
        )
        rows, columns = volume.size
        padding = (box.columns.start, columns - box.columns.stop, box.rows.start, rows - box.rows.stop)
        soft_dice = SoftDice(self.regions, len(mask) * rows * columns)
        skipped = set(range(len(mask)))
        with closing(iter(stream)) as chunks:
            # Padding with zeros, which give the label 0, costs less before thin slices are restored than after.
            padded = (F.pad(chunk.sub_(self.threshold_logit), padding) for chunk in chunks)
            for start, shifted in resample_stream(padded, volume.slice_count, len(mask), box.slices.start):
                mask[start : start + len(shifted)] = to_labels(shifted, mask.shape[1:], self.shells)
                soft_dice.add_logits(box.crop_slices(shifted))
                skipped.difference_update(range(start, start + len(shifted)))
                if write_logits:
                    logits = box.crop_slices(shifted) + self.threshold_logit
                    write_logits(start, self._pad_with_background(logits, padding))
        if write_logits:
            for index in skipped:
                write_logits(index, self._pad_with_background(shifted[:1, :, :0, :0], (0, 1, 0, 1)))
        return soft_dice

    def _pad_with_background(self, logits: Tensor, padding: Padding) -> Tensor:
        padded = F.pad(logits, padding, value=AIR_LOGIT)
        if not self.regions:
            padded[:, 0] = F.pad(logits[:, 0], padding)
        return padded

    def _remove_small_components(self, mask: Tensor) -> None:
        if self.min_piece:
            cleaned = mask.cpu()
            remove_small_components(cleaned.numpy(), self.min_piece, together=bool(self.shells))
            mask.copy_(cleaned)


def _count_frames(image: MetaTensor) -> int:
    return int(torch.as_tensor(image.meta.get("frames", 1)).max())
