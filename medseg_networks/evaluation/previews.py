"""The preview image of a scored volume."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np
from nibabel.affines import voxel_sizes

from medseg_networks.datasets.case import Case
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.pairs import Preview
from medseg_networks.evaluation.volume_scores import LabelMaps
from medseg_networks.io.axes import compute_slice_orientation
from medseg_networks.io.formats import TRANSUNET, get_format, read_scan, to_paths
from medseg_networks.io.volume import Volume
from medseg_networks.rendering.overlay import (
    add_scan_panel,
    build_legend,
    orient_for_display,
    render_overlay,
    to_data_url,
)


def _read_scan_voxels(case: Case, label: Volume) -> np.ndarray | None:
    """Return the scan's first channel on the label's grid, or None if it is unavailable. No score depends on it."""
    files = to_paths(case.image) if isinstance(case.image, str | list) else []
    if files and get_format(files[0]):
        with suppress(MedsegError):
            return read_scan(files if get_format(files[0]) == TRANSUNET else files[0]).align_to(label)
    return None


def render_volume_preview(case: Case, maps: LabelMaps, shown_values: Collection[int]) -> Preview:
    """Draw the slice in which the prediction differs most from the label.

    Args:
        case: the case, whose scan is the background if it can be read.
        maps: the label and the prediction.
        shown_values: the label values that are scored.

    Returns:
        The image and its legend.
    """
    label = maps.label
    orientation = compute_slice_orientation(label.affine, label.grid.shape, "acquired")

    def orient_slices(voxels: np.ndarray) -> np.ndarray:
        return replace(label, voxels=voxels).reorient_axes(orientation).voxels

    volumes = {"label": orient_slices(label.voxels), "predicted": orient_slices(maps.predicted)}
    if len(shown_values) < len(maps.labels) - 1:
        is_shown = np.isin(np.arange(len(maps.labels)), list(shown_values))
        volumes = {title: voxels * is_shown[voxels] for title, voxels in volumes.items()}
    slice_index = (volumes["label"] != volumes["predicted"]).sum((1, 2)).argmax()
    masks = {title: orient_for_display(voxels[slice_index]) for title, voxels in volumes.items()}
    scan = _read_scan_voxels(case, label)
    scan = None if scan is None else orient_for_display(orient_slices(scan)[slice_index])
    _, width, height = voxel_sizes(label.reorient_axes(orientation).affine)
    image = render_overlay(scan, add_scan_panel(scan, masks), height / width, label.is_2d_image)
    return Preview(to_data_url(image), build_legend(maps.labels, np.unique(list(masks.values()))))
