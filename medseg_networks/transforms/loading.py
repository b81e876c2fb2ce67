"""The transform that reads scans and labels."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from nibabel.orientations import aff2axcodes

from medseg_networks.datasets.layouts import LayoutName, get_layout
from medseg_networks.datasets.scans import find_single_case
from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.reader import LabelReader
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.dicom.pixels import read_series
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import TIFF_STACK, format_suffixes, get_format, read_label, read_scan, to_paths
from medseg_networks.io.raster import read_raster
from medseg_networks.io.volume import ANY_ORIENTATION, Volume, count_frames, is_axis_code

logger = logging.getLogger(__name__)

VOLUME_FIELDS = ("measured", "frames", "modality", "is_2d_image", "oriented")  # kept in a tensor's metadata

Sample = Mapping[Hashable, Any]


@cache
def _log_label_note(note: str) -> None:
    """Log a note once, as the labels of a data set usually all have it."""
    logger.info("in one label or more, %s", note)


def get_source_path(volume: MetaTensor) -> Path:
    """Return the file that a volume was read from. It may name the patient, so messages use `get_source_name`."""
    return Path(volume.meta["filename_or_obj"])


def get_source_name(volume: MetaTensor) -> str:
    """Return what messages call a volume: its file, or a pseudonym. MONAI Deploy's volumes may have neither."""
    return str(volume.meta.get("source_name") or volume.meta.get("filename_or_obj", "the input"))


def get_affine(volume: MetaTensor) -> np.ndarray:
    """Return the 4×4 affine of one volume, whether or not a host has batched it."""
    return np.asarray(volume.affine.cpu(), dtype=float).reshape(-1, 4, 4)[0]


def to_volume(tensor: MetaTensor) -> Volume:
    """Return a view of (channels or frames, X, Y, Z) as a volume with the channels or frames last."""
    fields = {name: tensor.meta[name] for name in VOLUME_FIELDS if name in tensor.meta}
    notes = tuple(tensor.meta.get("notes", "").splitlines())
    voxels = tensor.as_tensor().cpu().movedim(0, 3).numpy()
    return Volume(voxels, get_affine(tensor), get_source_name(tensor), **fields, notes=notes)


def to_tensor(volume: Volume, source_name: str) -> MetaTensor:
    """Return a view of `volume` as (channels or frames, X, Y, Z), with the metadata that the hosts need."""
    meta = {
        "filename_or_obj": str(volume.source),
        "source_name": source_name,
        "spatial_shape": np.array(volume.grid.shape),
        "original_affine": volume.affine,
        "affine": torch.tensor(volume.affine),
        **{name: getattr(volume, name) for name in VOLUME_FIELDS},
    }
    voxels = torch.from_numpy(volume.voxels)
    return MetaTensor(voxels[None] if voxels.ndim == 3 else voxels.movedim(3, 0), meta=meta)


def add_note(volume: MetaTensor, note: str) -> None:
    """Log a repair, and keep it for the case's record. Notes are one string, as lists do not survive batching."""
    logger.warning("%s: %s", get_source_name(volume), note)
    volume.meta["notes"] = f"{volume.meta.get('notes', '')}{note}\n"


def list_sample_paths(sample: Mapping[Any, Any], keys: Sequence[Hashable]) -> list[Path]:
    """Return the files and directories that `sample` has under `keys`."""
    entries = (sample.get(key) for key in keys)
    return [path for entry in entries if isinstance(entry, str | Path | list | tuple) for path in to_paths(entry)]


def get_label_source(sample: Sample, key: Hashable) -> LabelSource:
    """Return the label `key` of a `sample` whose image is loaded."""
    return LabelSource.from_case({**sample, "image": sample["image"].meta.get("filename_or_obj")}, key)


class LoadImageVolumed(MapTransform):
    """A file, files or a DICOM series → MetaTensor (channels or frames, X, Y, Z) in the stored order.

    Its type is the narrowest of uint8, int16 and float32 that holds the values. A series is also kept as
    "<key>_series". No message shows a path of a DICOM case, or of a sample in which "private" is true.

    MONAI Deploy, which supplies its own voxels, drops this transform because its name contains "LoadImage".

    Args:
        keys: the scan and, for training, its label.
        layout: gives the formats that are read, and the sequences that make the channels.
        sequence_order: the order of the sequences in a 4D file, or in files whose names do not state it.
        label_key: which of `keys` is a label.
        labels: the name of each label value, by which named structures are numbered. `LoadLabeld` has more options.
        orientation: applies to files whose header has no orientation. An axis code such as "RAS" states it, None
            rejects them, and "any" takes the format's default axes, with a note.
    """

    def __init__(
        self,
        keys: KeysCollection,
        layout: LayoutName = "beside",
        sequence_order: Sequence[str] | None = None,
        label_key: str = "label",
        labels: Sequence[str] = (),
        orientation: str | None = ANY_ORIENTATION,
    ) -> None:
        super().__init__(keys)
        self.layout = get_layout(layout)
        self.sequence_order = sequence_order
        self.label_key = label_key
        self.labels = labels
        self.orientation = orientation
        if sequence_order is not None and sorted(sequence_order) != sorted(self.layout.sequences):
            raise MedsegError(f"sequence_order must list each of {list(self.layout.sequences)}, got {sequence_order}")
        if orientation not in (None, ANY_ORIENTATION) and not is_axis_code(orientation):
            raise MedsegError(f"orientation must be an axis code such as RAS or LPS, or 'any', got {orientation!r}")

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        image = sample[self.keys[0]]
        is_private = sample.get("private") or isinstance(image, Series) or self._is_dicom_path(image)
        private_paths = PrivatePaths(list_sample_paths(sample, self.keys) if is_private else ())
        with private_paths.redact_errors():
            for key in self.key_iterator(sample):
                is_label = key == self.label_key
                volume = self._read_label(sample, key) if is_label else self._read_image(sample, key)
                if volume.frames > 1 and self.label_key in self.keys:
                    raise MedsegError(f"{volume.source}: has {volume.frames} frames; train on the labelled frame alone")
                volume = self._resolve_orientation(volume)
                sample[key] = to_tensor(volume, private_paths.redact(str(volume.source)))
                for note in volume.notes:
                    if is_label:
                        _log_label_note(note)
                    else:
                        add_note(sample[key], note)
        return sample

    def _is_dicom_path(self, entry: Any) -> bool:
        return self.layout.dicom and not isinstance(entry, Series | Volume) and not get_format(to_paths(entry)[0])

    def _resolve_orientation(self, volume: Volume) -> Volume:
        if volume.oriented:
            return volume
        if self.orientation is None:
            raise MedsegError(
                f"{volume.source}: its header has no orientation, and this bundle depends on it; state the "
                "directions in which its three axes run with the option orientation, such as --orientation RAS"
            )
        if self.orientation == ANY_ORIENTATION:
            assumed = "".join(aff2axcodes(volume.affine))
            note = f"its header has no orientation, so left and right are unknown; {assumed} axes are assumed"
            return replace(volume, notes=(*volume.notes, note))
        note = f"its header has no orientation, so it is read as {self.orientation.upper()}, by the option orientation"
        return replace(volume.assign_orientation(self.orientation), notes=(*volume.notes, note))

    def _check_formats(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if (file_format := get_format(path)) not in self.layout.formats:
                kind = "is a multi-page TIFF, but " if file_format == TIFF_STACK else ""
                formats = format_suffixes(self.layout.formats)
                raise MedsegError(f"{path}: {kind}this bundle reads only {formats}; convert it first")

    def _read_label(self, sample: dict[Hashable, Any], key: Hashable) -> Volume:
        """Return the stored values or, if "labelled" is added to `sample`, the label indices."""
        if self.labels and isinstance(sample.get("image"), MetaTensor):
            source = get_label_source(sample, key)
            reader = LabelReader(self.labels)
            is_partial = source.labelled_structures or source.labelled_slices
            if is_partial or source.is_drawing or reader.is_read_by_name(source):
                label_map = reader.read_label_map(source, to_volume(sample["image"]).grid, sample.get("image_series"))
                sample["labelled"] = torch.from_numpy(label_map.labelled)
                return label_map.volume
        self._check_formats(paths := to_paths(sample[key]))
        return read_label(paths)

    def _read_image(self, sample: dict[Hashable, Any], key: Hashable) -> Volume:
        entry = sample[key]
        if self._is_dicom_path(entry):
            entry = find_single_case(entry, skip=["*"]).image  # The directory may also hold a label or a preview.
        if isinstance(entry, Series):
            sample[f"{key}_series"] = entry
            return read_series(entry)
        if isinstance(entry, Volume):
            return self._interpret_fourth_axis(entry)
        self._check_formats(paths := to_paths(entry))
        if self.layout.colour:
            return read_raster(paths[0], colour=True)
        return self._read_sequences(paths) if self.layout.sequences else read_scan(paths, cine=True)

    def _interpret_fourth_axis(self, volume: Volume) -> Volume:
        """Take the fourth axis of a caller's array as colours, sequences or frames, according to the layout."""
        if self.layout.colour:
            return volume
        if self.layout.sequences:
            return self._reorder_sequences(volume)
        return replace(volume, frames=volume.voxels.shape[3]) if volume.voxels.ndim == 4 else volume

    def _get_sequence_order(self, source: object) -> Sequence[str]:
        if self.sequence_order is None:
            raise MedsegError(
                f"{source}: no name states its sequences; give files that end in _{', _'.join(self.layout.sequences)}, "
                "or set sequence_order to their order in the 4D scan, the list or the numbered files"
            )
        return self.sequence_order

    def _reorder_sequences(self, stack: Volume) -> Volume:
        order = self._get_sequence_order(stack.source)
        count_frames(stack.source, stack.voxels.shape, len(order), cine=False)
        return replace(stack, voxels=stack.voxels[..., [order.index(name) for name in self.layout.sequences]])

    def _read_sequences(self, paths: list[Path]) -> Volume:
        expected = list(self.layout.sequences)
        names: Sequence[str | None] = [self.layout.get_sequence(path) for path in paths]
        if not any(names) or (self.sequence_order and not all(names)):
            names = self._get_sequence_order(paths[0])
            if len(paths) == 1:
                return self._reorder_sequences(read_scan(paths, len(expected)))
            if len(paths) != len(expected):
                raise MedsegError(f"{paths[0]}: its case has {len(paths)} files; give one each of {', '.join(names)}")
        for name in expected:
            if (count := names.count(name)) != 1:
                raise MedsegError(
                    f"{paths[0]}: its case has {count or 'no'} {name} files; give one each of {', '.join(expected)}"
                )
        volumes = [read_scan(paths[names.index(name)]) for name in expected]
        channels = np.stack([volume.align_to(volumes[0]).T for volume in volumes])  # NIfTI is in Fortran order.
        return replace(volumes[0], voxels=channels.T)
