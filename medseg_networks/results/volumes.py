"""The results of a batch of volumes or 2D images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes

from medseg_networks.datasets.case import Case
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import FilePath
from medseg_networks.io.structures import Regions, Selection
from medseg_networks.results.batch import Batch, CaseDescription, describe_quality
from medseg_networks.results.records import Row
from medseg_networks.results.segmented import Segmented
from medseg_networks.results.views import VOLUME_TABLES


def _describe_grid(shape: Sequence[int], affine: Any, is_measured: bool) -> Row:
    spacing = voxel_sizes(np.asarray(affine)).round(4).tolist()
    return {"shape": [int(size) for size in shape], "spacing_mm": spacing if is_measured else None}


class BatchResults(Batch):
    """Writes the records, `cases.csv`, `volumes.csv`, `report.html` and, for hearts, `cardiac.csv`.

    Args:
        plane: the plane in which the bundle segments.
        regions: the labels of each named union of labels.
        structures: the names of the structures to list. None selects all.

    The other arguments are those of `Batch`.
    """

    tables = VOLUME_TABLES

    def __init__(
        self,
        output_dir: FilePath,
        bundle_root: FilePath,
        weights: FilePath,
        labels: Sequence[str],
        plane: str,
        regions: Regions = None,
        config: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        structures: Selection = None,
    ) -> None:
        super().__init__(output_dir, bundle_root, weights, labels, config, overwrite)
        self.plane = plane
        self.regions = regions
        self.structures = structures

    def describe_geometry(self, case: Case, image: Any) -> Row:
        if isinstance(case.image, Series):
            return _describe_grid(case.image.shape, case.image.affine, case.image.measured)
        meta = getattr(image, "meta", {})
        if "measured" not in meta:  # The scan was not read, or a custom transform has read it.
            return {}
        return _describe_grid(meta["spatial_shape"], meta["original_affine"], meta["measured"])

    def describe_case(self, case: Case, data: Mapping[str, Any]) -> CaseDescription:
        result = Segmented(data, self.labels, self.regions, self.plane, self.structures)
        mask = result.mask
        entries = {
            "grid": str(mask.grid),
            **_describe_grid(mask.grid.shape, mask.affine, mask.measured),
            "frames": mask.frames,
            "heartbeat": case.image.heartbeat if isinstance(case.image, Series) else mask.frames > 1,
            "coverage_faults": result.find_coverage_faults(),
            "repairs": result.repairs,
            **describe_quality(data),
            "flags": result.flags,
            "sizes": result.sizes,
            **({"mask_values": data["mask_values"]} if "mask_values" in data else {}),
        }
        return CaseDescription(entries, result.render_preview(), part={})
