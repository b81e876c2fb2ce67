"""Transforms that reject scans and labels which would give a wrong result. Every host runs them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from nibabel.affines import voxel_sizes

from medseg_networks.datasets.scans import ANY_MODALITY
from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io.annotations.numbering import Numbering
from medseg_networks.io.volume import Grid, format_dimensions
from medseg_networks.transforms.loading import Sample, add_note, get_affine, get_source_name

SPACING_RANGE_MM = (0.05, 50.0)
MAX_DENSE_BONE_FRACTION = 0.15  # More voxels near 1000 are soft tissue whose rescale intercept was lost.
MODALITY_NAMES = {"US": "ultrasound"}


class CheckVolumed(MapTransform):
    """Makes a scan (channels, X, Y, Z), replaces voxels that are not finite, and rejects what cannot be segmented.

    Args:
        keys: the scan.
        channels: the number of channels that the network takes.
        modality: a scan that states another is rejected, unless this is "any". "MR" also rejects a scan with the air
            values of a CT, and "CT" one that has neither air nor fat in HU.
        thick_slices: whether the task's scans are stacks of thick slices. A thin one with 1×1×1 mm voxels that
            starts at the origin is then an array that was saved with an identity affine, and has lost its spacing.
        windowed_to: declares that the CT's `window` has been clipped and mapped to this range.
        window: that range in HU.
        spatial_dims: 2 if the bundle is for 2D images, and 3 if it is for volumes. By default it is 2 for "US".
    """

    def __init__(
        self,
        keys: KeysCollection,
        channels: int,
        modality: str,
        thick_slices: bool = False,
        windowed_to: Sequence[float] | None = None,
        window: Sequence[float] = (0, 1),
        spatial_dims: int | None = None,
    ) -> None:
        super().__init__(keys)
        check_choice("spatial_dims", spatial_dims, (None, 2, 3))
        if windowed_to is not None and (np.shape(windowed_to) != (2,) or windowed_to[0] >= windowed_to[1]):
            raise MedsegError(f"windowed_to must be an ascending range such as [0, 255], got {windowed_to!r}")
        self.channels = channels
        self.modality = modality
        self.thick_slices = thick_slices
        self.windowed_to = windowed_to
        self.window = window
        self.spatial_dims = spatial_dims or (2 if modality == "US" else 3)

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        for key in self.key_iterator(sample):
            volume = sample[key]
            if not isinstance(volume, MetaTensor):
                raise MedsegError(f"{key}: has no geometry; pass a MetaTensor with the scan's affine")
            voxels = volume.as_tensor()[None] if volume.ndim == 3 else volume.as_tensor()
            self._check_modality(volume)
            self._check_grid(voxels.shape, volume)
            voxels = _replace_non_finite(voxels.int() if voxels.dtype == torch.uint16 else voxels, volume)
            sample[key] = MetaTensor(self._validate_values(voxels, volume)).copy_meta_from(volume)
        return sample

    def _check_modality(self, volume: MetaTensor) -> None:
        if self.modality == ANY_MODALITY:
            return
        source = get_source_name(volume)
        if (modality := volume.meta.get("modality") or self.modality) != self.modality:
            name = MODALITY_NAMES.get(modality, modality)
            raise MedsegError(f"{source}: is {name}, but this bundle is for {self.modality}")
        if volume.meta.get("is_2d_image") and self.spatial_dims == 3:
            raise MedsegError(f"{source}: is a 2D image, but this bundle is for {self.modality} volumes")

    def _check_grid(self, shape: torch.Size, volume: MetaTensor) -> None:
        affine = get_affine(volume)
        source = get_source_name(volume)
        spacing = voxel_sizes(affine)
        if len(shape) != 4 or shape[0] != self.channels * volume.meta.get("frames", 1):
            raise MedsegError(f"{source}: has shape {tuple(shape)}; give a 3D volume of {self.channels} channel(s)")
        slice_count = min(shape[1:])
        if self.spatial_dims == 2:
            if slice_count > 1:
                raise MedsegError(f"{source}: is a volume, but this bundle is for 2D images")
        elif spacing.min() < SPACING_RANGE_MM[0] or spacing.max() > SPACING_RANGE_MM[1]:
            raise MedsegError(
                f"{source}: voxels of {format_dimensions(spacing)} mm are outside {SPACING_RANGE_MM[0]} to "
                f"{SPACING_RANGE_MM[1]:g} mm; correct the header's spacing or unit"
            )
        if self.thick_slices and np.allclose(spacing, 1) and np.abs(affine[:3, 3]).max() <= 1 and 1 < slice_count < 30:
            raise MedsegError(
                f"{source}: declares {slice_count} slices of 1×1×1 mm voxels at the origin, so its spacing was lost; "
                "write the scan's true spacing into the header"
            )

    def _validate_values(self, voxels: torch.Tensor, volume: MetaTensor) -> torch.Tensor:
        """Return the voxels in the modality's units."""
        source = get_source_name(volume)
        by_channel = voxels.unflatten(0, (-1, self.channels)).numpy(force=True)
        minima = by_channel.min((0, 2, 3, 4))
        maxima = by_channel.max((0, 2, 3, 4))
        is_constant = minima == maxima
        if is_constant.all() if self.spatial_dims == 2 else is_constant.any():  # A 2D image may lack a colour.
            channel = f" of channel {is_constant.argmax() + 1}" if self.channels > 1 else ""
            raise MedsegError(f"{source}: every voxel{channel} has the same value; export the scan again")
        low = float(minima.min())
        high = float(maxima.max())
        if self.windowed_to is not None:
            return self._restore_hounsfield_units(voxels, low, high, volume)
        subsample = by_channel[0, 0, ::3, ::3, ::3]
        if self.modality == "CT" and (
            low > -50 or np.mean((subsample > 900) & (subsample < 1150)) > MAX_DENSE_BONE_FRACTION
        ):
            raise MedsegError(
                f"{source}: with values from {low:.4g} to {high:.4g}, is not a CT in Hounsfield units; "
                "give the CT as the scanner wrote it, or set windowed_to if it is windowed as this bundle would"
            )
        if self.modality == "MR" and low < -900 and np.mean(subsample < -700) > 0.02:
            raise MedsegError(
                f"{source}: has air at about -1000, like a CT, but this bundle is for MR; give an MR scan"
            )
        return voxels

    def _restore_hounsfield_units(
        self, voxels: torch.Tensor, low: float, high: float, volume: MetaTensor
    ) -> torch.Tensor:
        assert self.windowed_to is not None
        start, end = self.windowed_to
        window_low, window_high = self.window
        if max(abs(low - start), abs(high - end)) > 0.01 * (end - start):  # Every scan has air and bone.
            raise MedsegError(
                f"{get_source_name(volume)}: has values from {low:.4g} to {high:.4g}, not from {start:g} to {end:g}; "
                "correct windowed_to"
            )
        add_note(volume, f"{start:g} to {end:g} is read as {window_low:g} to {window_high:g} HU")
        return (voxels.float() - start) * ((window_high - window_low) / (end - start)) + window_low


def _replace_non_finite(voxels: torch.Tensor, volume: MetaTensor) -> torch.Tensor:
    if not voxels.is_floating_point() or np.isfinite(voxels.numpy(force=True).sum()):
        return voxels
    is_finite = voxels.isfinite()
    add_note(volume, f"{(~is_finite).sum()} NaN or infinite voxels are read as the lowest value")
    return voxels.where(is_finite, voxels[is_finite].min() if is_finite.any() else 0)


class CheckLabeld(MapTransform):
    """Makes a label uint8 from 0 to `classes` − 1, and rejects one that is off its image's grid or has other values.

    It belongs after `SlicesFirstd`, so that the two files may store the same grid in different axis orders.

    Args:
        keys: the label, as `LoadImageVolumed` has read it.
        classes: the number of labels.
        schemes, scheme: the other numberings that are translated, and the choice among them; see `Numbering`.
        labels: the name of each label, if their number is to be checked.
    """

    def __init__(
        self,
        keys: KeysCollection,
        classes: int,
        schemes: Mapping[str, Mapping[str, Any]] | None = None,
        scheme: str = "auto",
        labels: Sequence[str] = (),
    ) -> None:
        super().__init__(keys)
        self.numbering = Numbering(classes, schemes or {}, scheme)
        if labels and len(labels) != classes:
            raise MedsegError(f"labels must have {classes} names, got {len(labels)}")

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        for key in self.key_iterator(sample):
            label = sample[key]
            _get_grid(label).check_same_as(_get_grid(sample["image"]))
            if "labelled" not in sample:  # Otherwise it has been read by name, and has label indices already.
                indices = self.numbering.translate_labels(label.as_tensor().cpu().numpy(), get_source_name(label))
                sample[key] = MetaTensor(torch.from_numpy(indices)).copy_meta_from(label)
        return sample


def _get_grid(volume: MetaTensor) -> Grid:
    return Grid(tuple(volume.shape[1:]), get_affine(volume), get_source_name(volume))
