"""The measurements and the preview of one segmented volume or 2D image."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes

from medseg_networks.errors import MedsegError
from medseg_networks.io.axes import compute_slice_orientation
from medseg_networks.io.structures import Regions, Selection, build_lookup_table, list_structures
from medseg_networks.io.volume import LUMA, Volume
from medseg_networks.rendering.overlay import build_legend
from medseg_networks.results.cardiac import CARDIAC_STRUCTURES, LEFT_VENTRICLE, find_coverage_fault
from medseg_networks.results.measurements import (
    compute_label_statistics,
    compute_voxel_size,
    flag_low_confidence,
    measure_structures,
)
from medseg_networks.results.preview import render_views
from medseg_networks.results.records import NOTHING_FOUND, Row
from medseg_networks.transforms.loading import to_volume


def _select_intensities(scan: Volume) -> Volume:
    """Return one value for each voxel and frame: the luminance of a colour image, or the last of several sequences."""
    if not scan.measured and scan.frames == 1 and scan.voxels.shape[3] == len(LUMA):
        return replace(scan, voxels=(scan.voxels @ LUMA)[..., None])
    return replace(scan, voxels=scan.voxels[..., -scan.frames :])


class Segmented:
    """Measures the mask as the postprocessing left it, through views of the tensors; no volume is copied.

    Args:
        data: the output of a bundle's postprocessing.
        labels: the name of each label.
        regions: the labels of each named union of labels.
        plane: the plane in which the bundle segments.
        structures: the names of the structures to measure. None selects all.

    Attributes:
        mask: the labels on the input's grid.
        sizes: a row for each frame and structure.
        repairs: what was repaired or assumed in reading the scan.
        flags: the reasons to review the result.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        labels: Sequence[str],
        regions: Regions,
        plane: str,
        structures: Selection = None,
    ) -> None:
        scan = to_volume(data["image"])
        self.mask = to_volume(data["pred"])
        self._labels = labels
        self._structures = list_structures(labels, regions, structures)
        self._sliced = self.mask.reorient_axes(compute_slice_orientation(self.mask.affine, self.mask.grid.shape, plane))
        self._intensities = None
        with suppress(MedsegError):  # A scan that a custom preprocessing has resampled is not on the mask's grid.
            self._intensities = _select_intensities(scan).align_to(self._sliced)
        self._statistics = [
            compute_label_statistics(
                self._sliced.voxels[..., frame], None if self._intensities is None else self._intensities[..., frame]
            )
            for frame in range(self._sliced.voxels.shape[3])
        ]
        quality = data.get("quality")
        confidences = quality.name_confidences(labels, regions) if quality else [{}] * len(self._statistics)
        voxel_size = compute_voxel_size(self.mask)
        self.sizes = [
            {"frame": frame + 1, **row}
            for frame, statistics in enumerate(self._statistics)
            for row in measure_structures(statistics, self._structures, voxel_size, confidences[frame])
        ]
        self.repairs = list(scan.notes)
        self.flags = list(quality.flags) if quality else []
        self.flags += flag_low_confidence(self.sizes)
        if not any(row["voxels"] for row in self.sizes):
            self.repairs.append(NOTHING_FOUND)

    def find_coverage_faults(self) -> list[str]:
        """Return, for each frame of a cardiac stack, why it cannot be the end-diastole of a measurement, or ""."""
        if not self._structures.keys() >= CARDIAC_STRUCTURES:
            return []
        spacing = float(voxel_sizes(self._sliced.affine)[0])
        cavities = (
            np.isin(frame, self._structures[LEFT_VENTRICLE]) for frame in np.moveaxis(self._sliced.voxels, 3, 0)
        )
        return [find_coverage_fault(cavity, spacing) for cavity in cavities]

    def render_preview(self) -> Row:
        """Return the case's views for the report, and the colour of each label."""
        slice_counts = np.array([statistics.slice_counts.sum(1) for statistics in self._statistics])
        return {
            "views": render_views(self._intensities, self._sliced, slice_counts),
            "legend": build_legend(self._labels, np.flatnonzero(build_lookup_table(self._structures))),
        }
