"""The transforms that write masks, probabilities and contours."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform, SaveImaged

from medseg_networks.errors import check_flags
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import get_stem
from medseg_networks.io.masks import (
    NATIVE,
    Source,
    check_format,
    get_mask_path,
    get_structure_path,
    write_dicom,
    write_mask,
    write_probabilities,
    write_slide_prediction,
)
from medseg_networks.io.slides.names import get_slide_name
from medseg_networks.io.slides.tracing import SlidePrediction
from medseg_networks.io.structures import Regions, Selection, build_lookup_table, get_file_stems, list_structures
from medseg_networks.transforms.loading import Sample, get_source_path, to_volume
from medseg_networks.utils.files import expand_user_path

logger = logging.getLogger(__name__)


class SaveImageMaskd(SaveImaged):
    """Writes `<output_dir>/<case>_seg.nii.gz`, or `.png` for a 2D image, and lists its files under the key "saved".

    If the sample has "probabilities", each structure's are written to `<case>_seg/<structure>_probability.nii.gz`.
    Hosts that write results themselves remove this transform: MONAI Label by its base class, MONAI Deploy by its name.

    Args:
        keys: the label map, on the input's grid.
        output_dir: the output directory.
        values: the number to store for each label, if not the label itself. It is returned as "mask_values".
        output_format: "nifti", or for DICOM input also "dicom-seg" or "rtstruct".
        labels: the name of each label.
        model: the name of the algorithm in DICOM files.
        regions: the labels of each named union of labels, for a network that scores regions.
        structures: the names of the structures that get files of their own. None selects all.
        split_structures: whether to also write each structure's binary mask to `<case>_seg/<structure>.nii.gz`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        output_dir: str | PathLike[str],
        values: Sequence[int] | None = None,
        output_format: str = NATIVE,
        labels: Sequence[str] = (),
        model: str = "",
        regions: Regions = None,
        structures: Selection = None,
        split_structures: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys)
        check_format(output_format)
        check_flags(split_structures=split_structures)
        self.output_dir = expand_user_path(output_dir)
        self.values = None if values is None else np.array(values, np.min_scalar_type(max(values)))
        self.output_format = output_format
        self.labels = labels
        self.model = model
        self.regions = regions
        self.structures = list_structures(labels, regions, structures)
        self.split_structures = split_structures
        self._stems = get_file_stems(list(list_structures(labels, regions)))

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        source = data.get("image_series") or get_source_path(data["image"])
        check_format(self.output_format, source)
        case = data.get("case") or (source.name if isinstance(source, Series) else get_stem(source))
        mask = to_volume(data[self.keys[0]]).voxels
        mask = mask if mask.shape[3] > 1 else mask[..., 0]
        if isinstance(source, Series) and self.output_format != NATIVE:
            paths = write_dicom(self.output_dir, case, mask, source, self.output_format, self.labels, self.model)
        else:
            paths = [get_mask_path(self.output_dir, case, source)]
            write_mask(paths[0], mask if self.values is None else self.values[mask], source)
        if self.split_structures:
            paths += self._write_structure_masks(case, mask, source)
        if data.get("probabilities") is not None:
            paths += self._write_probabilities(case, data["probabilities"], source)
        others = f" and {len(paths) - 1} more files" if paths[1:] else ""
        logger.info("wrote %s%s", paths[0].relative_to(self.output_dir), others)
        is_renumbered = self.values is not None and self.output_format == NATIVE
        values: dict[Hashable, Any] = {"mask_values": np.asarray(self.values).tolist()} if is_renumbered else {}
        return {**data, **values, "saved": [str(path) for path in paths]}

    def _write_structure_masks(self, case: str, mask: np.ndarray, source: Source) -> Iterator[Path]:
        for name, labels in self.structures.items():
            path = get_structure_path(self.output_dir, case, source, self._stems[name])
            write_mask(path, build_lookup_table({name: labels}).clip(max=1)[mask], source)
            yield path

    def _write_probabilities(self, case: str, probabilities: Any, source: Source) -> Iterator[Path]:
        """Write one channel at a time. A network that scores regions has a channel for each, and none for a label."""
        for channel, name in enumerate(self.regions or self.labels):
            if self.regions or name in self.structures:
                frames = [probabilities.read_channel(frame, channel) for frame in range(probabilities.shape[0])]
                path = get_structure_path(self.output_dir, case, source, f"{self._stems[name]}_probability")
                write_probabilities(path, np.stack(frames, axis=3) if frames[1:] else frames[0], source)
                yield path


class SaveImageSlided(SaveImaged):
    """Writes a `SlidePrediction` as `<case>.geojson` and `<case>_seg.tif` or `.png`, and lists them under "saved".

    Hosts remove this transform, as they remove `SaveImageMaskd`.

    Args:
        keys: the prediction.
        output_dir: the output directory.
        labels: the name of each label.
        needs_tissue: whether to reject an image that shows only the slide background.
    """

    def __init__(
        self, keys: KeysCollection, output_dir: str | PathLike[str], labels: Sequence[str], needs_tissue: bool = False
    ) -> None:
        MapTransform.__init__(self, keys)
        self.output_dir = expand_user_path(output_dir)
        self.labels = labels
        self.needs_tissue = needs_tissue

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        prediction: SlidePrediction = data[self.keys[0]]
        if self.needs_tissue:
            prediction.check_tissue()
        case = data.get("case") or get_slide_name(Path(prediction.slide.source))
        paths = write_slide_prediction(self.output_dir, case, prediction, self.labels)
        logger.info("wrote %s", " and ".join(str(path.relative_to(self.output_dir)) for path in paths))
        return {**data, "saved": [str(path) for path in paths]}
