"""Reading DICOM SEG files."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.segments import POSITION_TOLERANCE_VOXELS, NameFilter, Segment, TargetGrid
from medseg_networks.io.dicom.files import DicomFile, Opener, describe_read_error
from medseg_networks.io.dicom.frames import Frame, iter_frames


@contextmanager
def open_dicom_annotation(path: Path, pixels: bool = False) -> Iterator[Dataset]:
    """Yield a SEG or an RTSTRUCT. Any exception in the block is reported as damage of the file."""
    try:
        with Opener() as opener:
            if not opener.is_dicom(DicomFile(path)):
                raise MedsegError(f"{path}: is in no known label format; save it as NIfTI, NRRD or PNG")
            yield opener.read(DicomFile(path), pixels)
    except Exception as error:  # A damaged header can raise any exception.
        if isinstance(error, MedsegError) and str(error).startswith(str(path)):
            raise
        cause = describe_read_error(error)
        raise MedsegError(f"{path}: cannot be read as a DICOM SEG or RTSTRUCT ({cause}); export it again") from error


class DicomSegFile:
    """A `SegmentFile` for a binary, fractional or label map segmentation. Segment numbers differ between files."""

    is_label_map = False

    def __init__(self, path: Path, header: Dataset) -> None:
        self.path = path
        items = (item for item in header.SegmentSequence if item.SegmentNumber)
        self._names_by_number = {int(item.SegmentNumber): str(item.SegmentLabel).strip() for item in items}
        self.names = list(self._names_by_number.values())
        self.series_uids = {str(series.SeriesInstanceUID) for series in header.get("ReferencedSeriesSequence", ())}

    def iter_segments(self, target: TargetGrid, is_selected: NameFilter) -> Iterator[Segment]:
        parts = defaultdict(list)
        with open_dicom_annotation(self.path, pixels=True) as seg:
            planes = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
            frames = list(iter_frames(seg, DicomFile(self.path)))
            # The SEG of an unevenly spaced series has a frame for each acquired slice, or for each resampled plane.
            target = target.select_for_positions([frame.position for frame in frames if frame.position])
            for index, (frame, plane) in enumerate(zip(frames, planes, strict=True)):
                for number, mask in _split_frame(seg, index, plane):
                    if is_selected(name := self._names_by_number[number]) and mask.any():
                        parts[name].append(self._locate_pixels(frame, mask, target))
        return (Segment(name, np.concatenate(indices)) for name, indices in parts.items())

    def _locate_pixels(self, frame: Frame, mask: np.ndarray, target: TargetGrid) -> np.ndarray:
        """Return the flat indices of a frame's set pixels. Frames may be cropped, flipped and in any order."""
        steps = np.eye(3)[:2]
        origin = np.zeros(3)
        if frame.position:  # Ultrasound has none.
            steps = frame.pixel_steps @ target.lps_to_index[:3, :3].T
            origin = apply_affine(target.lps_to_index, frame.position)
        axis = int(np.abs(steps).sum(0).argmin())
        coordinates = np.argwhere(mask.T) @ steps + origin
        in_plane = np.delete(coordinates, axis, 1)
        drift = max(np.abs(in_plane - in_plane.round()).max(), np.ptp(coordinates[:, axis]))
        if (np.abs(steps.round()).sum(1) != 1).any() or drift > POSITION_TOLERANCE_VOXELS:
            raise target.make_grid_error(self.path)
        planes = target.find_planes(axis, coordinates[0, axis], self.path)
        return target.flatten_planes(in_plane.round().astype(int), axis, planes, self.path)


def _split_frame(seg: Dataset, index: int, plane: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return the number and the mask of each segment in the frame at `index`."""
    if seg.SegmentationType == "LABELMAP":
        return [(number, plane == number) for number in np.unique(plane).tolist() if number]
    groups = (seg.PerFrameFunctionalGroupsSequence[index], *seg.get("SharedFunctionalGroupsSequence", ()))
    item = next(item for group in groups for item in group.get("SegmentIdentificationSequence", ()))
    return [(item.ReferencedSegmentNumber, plane > seg.get("MaximumFractionalValue", 1) / 2)]
