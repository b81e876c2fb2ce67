"""A case's label files, with what the data set declares about them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.dicom_seg import DicomSegFile, open_dicom_annotation
from medseg_networks.io.annotations.json_files import read_drawing
from medseg_networks.io.annotations.rtstruct import RtStructFile
from medseg_networks.io.annotations.segments import SegmentFile
from medseg_networks.io.annotations.slicer import SlicerFile
from medseg_networks.io.annotations.voxel_files import NamedValuesFile, StructureMaskFile, read_label_table
from medseg_networks.io.formats import ITK, NIFTI, get_format, get_stem, iter_files, to_paths
from medseg_networks.io.slides.names import CONTOUR_SUFFIXES, has_suffix

PROBABILITY_SUFFIX = "_probability"  # A prediction's directory has such a file beside each mask.


def open_dicom_labels(path: Path) -> DicomSegFile | RtStructFile:
    """Read the header of a SEG or an RTSTRUCT."""
    with open_dicom_annotation(path) as header:
        return RtStructFile(path, header) if "StructureSetROISequence" in header else DicomSegFile(path, header)


def list_structure_files(directory: Path) -> list[Path]:
    """Return the label files in a `directory` that holds the label of one scan."""
    files = [file for file in iter_files(directory) if not get_stem(file).endswith(PROBABILITY_SUFFIX)]
    files = [file for file in files if get_format(file) or file.suffix.lower() in (".dcm", "")]
    if not files:
        raise MedsegError(f"{directory}: holds no label files; check the path")
    return files


@dataclass(frozen=True)
class LabelSource:
    """The label of one scan.

    Attributes:
        files: its files.
        file_structures: the structure that each file is the mask of, or nothing if the files are not such masks.
        value_names: the structure of each stored value, if the data set names them for this case.
        labelled_structures: the structures that the case labels, by name or stored value, or nothing if it has no
            such declaration.
        labelled_slices: the slices that it labels; see `slices.py`. "" leaves that to the reader.
        image: the scan's file, which selects the entry of a COCO file.
    """

    files: Sequence[Path]
    file_structures: Sequence[str] = ()
    value_names: Mapping[int, str] = field(default_factory=dict)
    labelled_structures: Sequence[str] = ()
    labelled_slices: str = ""
    image: Path | None = None

    @classmethod
    def from_case(cls, case: Mapping[Any, Any], key: Any = "label") -> "LabelSource":
        """Return the source for the entry `key` of a `Case` or a sample.

        The entry is a file, several files, or a directory with one file for each structure.
        """
        files = to_paths(case[key])
        structures = case.get("file_structures", ())
        if files[0].is_dir():
            files = list_structure_files(files[0])
            structures = [get_stem(file) for file in files]
        value_names = {int(value): name for value, name in case.get("label_names", {}).items()}
        image = Path(case["image"]) if isinstance(case.get("image"), str | os.PathLike) else None
        labelled_structures = case.get("labelled_structures", ())
        return cls(files, structures, value_names, labelled_structures, case.get("labelled_slices", ""), image)

    @property
    def is_drawing(self) -> bool:
        """Whether it is a GeoJSON, LabelMe or COCO file."""
        return has_suffix(self.files[0], CONTOUR_SUFFIXES)

    @property
    def has_grid(self) -> bool:
        """Whether it stores every voxel of its scan, so that it can be read without the scan's grid."""
        is_cropped = any(isinstance(file, SlicerFile) for file in self.segment_files)
        return bool(get_format(self.files[0])) and not is_cropped

    @cached_property
    def segment_files(self) -> list[SegmentFile]:
        """The readers of its files if they name their structures, and else nothing. Only headers are read."""
        if self.is_drawing:
            return []
        structures = self.file_structures or [""] * len(self.files)
        opened = [self._open_file(file, name) for file, name in zip(self.files, structures, strict=True)]
        if None in opened and any(opened):
            raise MedsegError(
                f"{self.files[0]}: only some of its case's label files name their structures; keep one kind"
            )
        return [file for file in opened if file]

    def _open_file(self, path: Path, structure: str) -> SegmentFile | None:
        file_format = get_format(path)
        if file_format is None:
            return open_dicom_labels(path)
        if file_format == ITK and (segmentation := SlicerFile(path)).names:
            segmentation.replace_placeholder(structure)
            return segmentation
        if structure:
            return StructureMaskFile(path, structure)
        names = self.value_names or (read_label_table(path) if file_format == NIFTI else {})
        return NamedValuesFile(path, names) if names else None

    def list_names(self) -> list[str]:
        """Return the names of its structures, or nothing if it has only values."""
        if self.is_drawing:
            return [name for name in read_drawing(self.files[0], self.image).names if name]
        return [name for file in self.segment_files for name in file.names]
