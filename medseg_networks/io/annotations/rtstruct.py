"""Reading DICOM RT structure sets."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset

from medseg_networks.io.annotations.dicom_seg import open_dicom_annotation
from medseg_networks.io.annotations.segments import POSITION_TOLERANCE_VOXELS, NameFilter, Segment, TargetGrid
from medseg_networks.io.runs import expand_ranges, rasterize_polygons

CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")


def _list_closed_contours(roi: Dataset) -> list[Dataset]:
    return [contour for contour in roi.get("ContourSequence") or () if contour.ContourGeometricType in CLOSED_TYPES]


def _read_points(contour: Dataset) -> np.ndarray:
    """Return the points (N, 3) in LPS mm. The raw bytes are parsed, because pydicom creates an object per number."""
    value = contour.get_item("ContourData").value
    numbers = value.rstrip(b"\0 ").split(b"\\") if isinstance(value, bytes) else list(value)
    return np.array(numbers, float).reshape(-1, 3)


class RtStructFile:
    """A `SegmentFile` for an RTSTRUCT.

    A voxel belongs to a structure if its centre is inside an odd number of the structure's contours on that slice, so
    an inner contour is a hole. A region without closed contours, such as a point or an unused template entry, is not
    labelled.
    """

    is_label_map = False

    def __init__(self, path: Path, header: Dataset) -> None:
        self.path = path
        names = {int(roi.ROINumber): str(roi.ROIName or "").strip() for roi in header.StructureSetROISequence}
        rois = (roi for roi in header.get("ROIContourSequence", ()) if _list_closed_contours(roi))
        numbers = sorted(int(roi.ReferencedROINumber) for roi in rois)
        self._names_by_number = {number: names[number] or f"label {number}" for number in numbers}
        self.names = list(self._names_by_number.values())
        self.series_uids = {
            str(series.SeriesInstanceUID)
            for reference in header.get("ReferencedFrameOfReferenceSequence", ())
            for study in reference.get("RTReferencedStudySequence", ())
            for series in study.get("RTReferencedSeriesSequence", ())
        }

    def iter_segments(self, target: TargetGrid, is_selected: NameFilter) -> Iterator[Segment]:
        segments = []
        with open_dicom_annotation(self.path) as structure_set:
            for roi in structure_set.ROIContourSequence:
                name = self._names_by_number.get(int(roi.ReferencedROINumber))
                if name and is_selected(name):
                    segments.append(Segment(name, self._rasterize_roi(roi, target)))
        return iter(segments)

    def _rasterize_roi(self, roi: Dataset, target: TargetGrid) -> np.ndarray:
        contours = [apply_affine(target.lps_to_index, _read_points(contour)) for contour in _list_closed_contours(roi)]
        extents = np.max([np.ptp(points, axis=0) for points in contours], axis=0)
        axis = 2 - int(extents[::-1].argmin())
        if not extents[axis] <= POSITION_TOLERANCE_VOXELS:
            raise target.make_grid_error(self.path)
        rings_by_planes = defaultdict(list)
        for points in contours:
            planes = target.find_planes(axis, points[:, axis].mean(), self.path)
            ring = np.delete(points, axis, 1) + 0.5  # The rasterizer has pixel centres at 0.5.
            rings_by_planes[tuple(planes)].append(np.vstack([ring, ring[:1]]))
        width, height = np.delete(target.grid.shape, axis).tolist()
        parts = []
        for plane_indices, rings in rings_by_planes.items():
            if any((ring.min(0) > (width, height)).any() or (ring.max(0) < 0).any() for ring in rings):
                raise target.make_grid_error(self.path)
            runs = rasterize_polygons((height, width), [rings])
            pixels = np.column_stack(np.divmod(expand_ranges(runs.starts, runs.stops)[1], height))
            parts.append(target.flatten_planes(pixels, axis, np.array(plane_indices), self.path))
        return np.concatenate(parts)
