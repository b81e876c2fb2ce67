"""The transforms that open slides, read regions of them, and prepare them for training."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from nibabel.affines import voxel_sizes

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.numbering import AUTO_SCHEME, Schemes
from medseg_networks.io.annotations.reader import LabelReader
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.raster import MAX_PIXELS
from medseg_networks.io.slides.masks import read_slide_label
from medseg_networks.io.slides.opening import Mpp, check_mpp, open_slide, pseudonymize_slide, resolve_mpp
from medseg_networks.io.slides.regions import crop_slide
from medseg_networks.io.slides.slide import BACKGROUND_VALUE, Slide, from_pixels
from medseg_networks.io.slides.tissue import BAND, CELL, iter_bands
from medseg_networks.io.slides.view import View
from medseg_networks.transforms.loading import Sample, get_source_name, list_sample_paths

logger = logging.getLogger(__name__)

TISSUE_POINTS = 20_000


def to_absorption(pixels: np.ndarray) -> np.ndarray:
    """Return the network's input times 255, in place. The slide background becomes 0, like padding."""
    return np.subtract(BACKGROUND_VALUE, pixels, out=pixels)


def _create_tensor(pixels: np.ndarray, mpp: Sequence[float], source: object) -> MetaTensor:
    """(rows, columns, channels) → (channels, rows, columns), with the pixel's size in mm in its affine."""
    affine = np.diag([mpp[0] / 1000, mpp[1] / 1000, 1, 1])
    meta = {"filename_or_obj": str(source), "spatial_shape": np.array(pixels.shape[:2]), "original_affine": affine}
    return MetaTensor(torch.from_numpy(pixels).permute(2, 0, 1), meta=meta | {"affine": torch.tensor(affine)})


def iter_slides(batch: MetaTensor) -> Iterator[Slide]:
    """Yield each image of `batch` (B, 3, rows, columns) as a slide."""
    if batch.shape[1] != 3 or batch.dtype != torch.uint8:
        raise MedsegError(
            f"{get_source_name(batch)}: has {batch.shape[1]} channel(s) of {batch.dtype}; give RGB as uint8"
        )
    for image, affine in zip(batch.as_tensor().cpu(), batch.affine.cpu().expand(len(batch), 4, 4).numpy(), strict=True):
        row_mpp, column_mpp = (1000 * voxel_sizes(affine)[:2]).tolist()
        yield resolve_mpp(from_pixels(image.permute(1, 2, 0).numpy(), get_source_name(batch), (row_mpp, column_mpp)))


def _open_entry(entry: Any) -> Slide:
    if not isinstance(entry, np.ndarray):
        return open_slide(Path(entry))
    if entry.shape[2:] != (3,) or entry.dtype != np.uint8:
        raise MedsegError(f"the array: is {entry.dtype} {entry.shape}; give uint8 (height, width, 3)")
    return from_pixels(entry, "the array")


class LoadImageSlided(MapTransform):
    """A file, or RGB pixels (rows, columns, 3) → a `Slide` with its resolution, of which nothing is read yet.

    Args:
        keys: the slide. If the sample's "private" is true, messages show a pseudonym instead of its path.
        mpp: the µm per pixel, which overrides the file's; or a mapping to that from patterns of slide names.
    """

    def __init__(self, keys: KeysCollection, mpp: Mpp = None) -> None:
        super().__init__(keys)
        check_mpp(mpp)
        self.mpp = mpp

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        for key in self.key_iterator(sample):
            private_paths = PrivatePaths(list_sample_paths(sample, [key]) if sample.get("private") else ())
            with private_paths.redact_errors():
                slide = resolve_mpp(_open_entry(sample[key]), self.mpp)
            sample[key] = slide = pseudonymize_slide(slide, private_paths) if sample.get("private") else slide
            for note in slide.notes:
                logger.warning("%s: %s", slide.source, note)
        return sample


class ReadRegiond(MapTransform):
    """A `Slide` → uint8 MetaTensor (3, rows, columns), for hosts, which pass pixels and expect a label map.

    The region is all of it, or the sample's "size" (width, height) from its "location" (x, y), in pixels of level 0.
    """

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        for key in self.key_iterator(sample):
            region = crop_slide(sample[key], sample.get("location") or (0, 0), sample.get("size") or (0, 0))
            if prod(region.shape) > MAX_PIXELS:
                raise MedsegError(
                    f"{region.source}: a region of {region.size_text} pixels is over the limit of {MAX_PIXELS:,}; "
                    "ask for a smaller one, or run the bundle on the whole slide"
                )
            assert region.mpp
            pixels = region.levels[0].read(slice(0, region.shape[0]), slice(0, region.shape[1]))
            sample[key] = _create_tensor(np.array(pixels), region.mpp, region.source)
        return sample


class ResampleSlided(MapTransform):
    """A `Slide` and its label's file → uint8 MetaTensors (3, rows, columns) and (1, rows, columns) at `spacing`.

    It adds "tissue", the row and column of points that are spread over the tissue.

    Args:
        spacing: the µm per pixel of the result.
        labels: the name of each label value, by which contours are classified.
        margin: background that is further from the tissue than this many pixels need not be read.
        label_key: the key of the label.
        schemes, scheme: as for `LoadLabeld`.
    """

    def __init__(
        self,
        spacing: float,
        labels: Sequence[str],
        margin: int,
        label_key: str = "label",
        schemes: Schemes | None = None,
        scheme: str = AUTO_SCHEME,
    ) -> None:
        super().__init__(("image", label_key))
        self.spacing = spacing
        self.reader = LabelReader(labels, schemes, scheme)
        self.margin = margin

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image_key, label_key = self.keys
        slide = data[image_key]
        file = Path(data.get(label_key, slide.source))
        view = View(slide, self.spacing)
        if label_key in data:
            with PrivatePaths([file] if data.get("private") else ()).redact_errors():
                label = read_slide_label(file, Path(slide.source), slide.shape, self.reader).rasterize(view.shape)
        else:  # an unlabelled slide, for self-training
            label = np.zeros(view.shape, np.uint8)
        pixels = np.empty((*view.shape, 3), np.uint8)
        tissue = []
        for index, band in enumerate(iter_bands(view, self.margin)):
            pixels[index * BAND : (index + 1) * BAND] = band.pixels
            tissue.append(band.tissue)
        points = np.argwhere(np.concatenate(tissue)) * CELL + CELL // 2
        return {
            **data,
            image_key: _create_tensor(pixels, (self.spacing,) * 2, slide.source),
            label_key: _create_tensor(label[..., None], (self.spacing,) * 2, file),
            "tissue": torch.from_numpy(points[:: 1 + len(points) // TISSUE_POINTS].copy()),
        }


class ToAbsorbedd(MapTransform):
    """A resampled slide and its label → plain tensors of one slice, (1, C, rows, columns), as `SliceBatches` takes."""

    def __init__(self, label_key: str = "label") -> None:
        super().__init__(("image", label_key))

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image, label = (data[key].as_tensor()[None] for key in self.keys)
        return {**data, self.keys[0]: torch.from_numpy(to_absorption(image.numpy())), self.keys[1]: label}
