"""The attributes of each image of a DICOM file, whether the file has one image or many."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.tag import BaseTag, Tag

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.classification import get_modality, get_skip_reason
from medseg_networks.io.dicom.files import DicomFile

CENTIMETRES = 3  # the code of an ultrasound region's physical unit
TWO_DIMENSIONAL = 1  # the code of an ultrasound region's spatial format
ABSENT = -1.0
SAME_POSITION_MM = 0.02
SAME_GEOMETRY = 1e-3


class Study(NamedTuple):
    """The identifiers that the series of one examination share. Each may be blank."""

    patient_id: str
    uid: str
    frame_of_reference: str


class Times(NamedTuple):
    """What distinguishes the images of one position, in the order by which they are sorted, or `ABSENT`."""

    temporal_position: float
    trigger_ms: float
    cardiac_percentage: float
    echo_ms: float
    acquisition_number: float


@dataclass(frozen=True)
class Frame:
    """One image. Geometry is in DICOM's patient space (LPS, mm), and is empty where the header has none.

    Attributes:
        number: its index in a multi-frame file, counted from 1; 0 in a single-frame file.
        series: the series' UID.
        description: the series' description. It is free text, so it must not appear in a name or a message.
        size, spacing: along a row, then along a column.
        orientation: the direction of a row, then that of a column.
        thickness: the slice thickness, or 0 if it is not given.
        rescale: the slope and the intercept.
        acquisition_seconds: the time of day of its acquisition, or `ABSENT`.
        cardiac_phase_count: the number of images per cardiac cycle, or `ABSENT`.
        skip_reason: why it cannot be part of a scan, or "" if it can.
    """

    file: DicomFile
    number: int
    instance_number: int
    sop_class: str
    sop_instance: str
    study: Study = field(repr=False)
    series: str
    series_number: str
    description: str = field(repr=False)
    modality: str
    size: tuple[int, int]
    spacing: tuple[float, ...]
    orientation: tuple[float, ...]
    position: tuple[float, ...]
    thickness: float
    rescale: tuple[float, float]
    times: Times
    acquisition_seconds: float
    inversion_ms: float
    cardiac_phase_count: float
    skip_reason: str

    @property
    def directory(self) -> Path:
        return self.file.full_path.parent

    @property
    def pixel_steps(self) -> np.ndarray:
        """The displacements (2, 3) in mm from a pixel to the next column and to the next row."""
        return np.reshape(self.orientation, (2, 3)) * np.reshape(self.spacing, (2, 1))

    @property
    def normal(self) -> np.ndarray:
        return np.cross(self.orientation[:3], self.orientation[3:])


def group_by_key[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the items that share a key as lists, in the order of their first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def compute_depths(frames: Sequence[Frame]) -> np.ndarray:
    """Return the positions of parallel frames along their normal, in mm."""
    return np.array([frame.position for frame in frames]) @ frames[0].normal


def group_by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Return parallel frames by position, in order along their normal. File names and instance numbers are ignored."""
    depths = compute_depths(frames)
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > SAME_POSITION_MM) + 1)
    return [[frames[index] for index in group] for group in groups]


def group_by_geometry(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Return the frames by size, pixel spacing and orientation, with the largest group first."""
    groups: list[tuple[np.ndarray, list[Frame]]] = []
    for equal in group_by_key(frames, lambda frame: (*frame.size, *frame.spacing, *frame.orientation)):
        geometry = np.array((*equal[0].size, *equal[0].spacing, *equal[0].orientation))
        matches = (members for other, members in groups if np.abs(other - geometry).max() < SAME_GEOMETRY)
        if (members := next(matches, None)) is None:
            groups.append((geometry, equal))
        else:
            members += equal
    return sorted((members for _, members in groups), key=len, reverse=True)


def get_tissue_regions(header: Dataset) -> list[Dataset]:
    """Return the regions of an ultrasound screen that show a plane of tissue."""
    regions = header.get("SequenceOfUltrasoundRegions") or ()
    return [region for region in regions if region.get("RegionSpatialFormat") == TWO_DIMENSIONAL]


def _get_region_spacing(header: Dataset) -> tuple[float, ...]:
    """Return the pixel spacing in mm, if all ultrasound regions agree on it."""
    spacings = {
        (round(10 * abs(region.PhysicalDeltaX), 6), round(10 * abs(region.PhysicalDeltaY), 6))
        for region in get_tissue_regions(header)
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == CENTIMETRES
    }
    return spacings.pop() if len(spacings) == 1 else ()


@cache
def _get_tag(keyword: str) -> BaseTag:
    """Return the tag of `keyword`. pydicom takes ten times as long to find that a keyword is absent as for a tag."""
    return Tag(keyword)


def _get_value(dataset: Dataset, keyword: str) -> Any:
    tag = _get_tag(keyword)
    return dataset[tag].value if tag in dataset.keys() else None  # noqa: SIM118


class _Attributes:
    """Looks up an attribute in a frame's functional groups, then in the shared ones, then in the header."""

    def __init__(self, header: Dataset, index: int) -> None:
        per_frame = _get_value(header, "PerFrameFunctionalGroupsSequence") or []
        self.header = header
        self.groups = [per_frame[index]] if index < len(per_frame) else []
        self.groups += _get_value(header, "SharedFunctionalGroupsSequence") or []

    def get_value(self, keyword: str, sequence: str = "", enhanced_keyword: str = "") -> Any:
        """Return the value or None. In an enhanced file it is in `sequence`, perhaps as `enhanced_keyword`."""
        items = [item for group in self.groups if sequence for item in _get_value(group, sequence) or ()]
        values = [*(_get_value(item, enhanced_keyword or keyword) for item in items), _get_value(self.header, keyword)]
        return next((value for value in values if value is not None and value != ""), None)

    def get_text(self, *keywords: str) -> str:
        value = self.get_value(*keywords)
        return "" if value is None else str(value).strip()

    def get_number(self, *keywords: str, default: float = ABSENT) -> float:
        """Return a number that only describes the image. Anonymisers replace some of them with text."""
        try:
            number = float(self.get_value(*keywords))
        except (TypeError, ValueError):
            return default
        return number if isfinite(number) else default

    def get_vector(self, length: int, *keywords: str) -> tuple[float, ...]:
        value = self.get_value(*keywords)
        vector = tuple(map(float, value)) if hasattr(value, "__len__") and len(value) == length else ()
        if not all(map(isfinite, vector)):
            raise MedsegError("its geometry has values that are not finite")
        return vector

    def get_image_type(self) -> list[str]:
        value = self.get_value("ImageType", "MRImageFrameTypeSequence", "FrameType") or ()
        component = self.get_text("ComplexImageComponent", "MRImageFrameTypeSequence")
        return [term.strip().upper() for term in (*([value] if isinstance(value, str) else value), component)]

    def get_unit(self) -> str:
        if tables := self.get_value("ModalityLUTSequence"):
            return str(tables[0].get("ModalityLUTType") or "").strip().upper()
        return self.get_text("RescaleType", "PixelValueTransformationSequence").upper()

    def get_rescale(self) -> tuple[float, float]:
        slope = self.get_value("RescaleSlope", "PixelValueTransformationSequence")
        intercept = self.get_value("RescaleIntercept", "PixelValueTransformationSequence")
        return float(1 if slope is None else slope), float(intercept or 0)

    def get_times(self) -> Times:
        return Times(
            self.get_number("TemporalPositionIdentifier", "FrameContentSequence", "TemporalPositionIndex"),
            self.get_number("TriggerTime", "CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
            self.get_number("NominalPercentageOfCardiacPhase", "CardiacSynchronizationSequence"),
            self.get_number("EchoTime", "MREchoSequence", "EffectiveEchoTime"),
            self.get_number("AcquisitionNumber", "FrameContentSequence", "FrameAcquisitionNumber"),
        )

    def get_acquisition_seconds(self) -> float:
        text = self.get_text("AcquisitionTime", "FrameContentSequence", "FrameAcquisitionDateTime")
        match = re.fullmatch(r"(?:\d{8})?(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)(?:[+-]\d{4})?", text)
        return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3]) if match else ABSENT


def iter_frames(header: Dataset, file: DicomFile) -> Iterator[Frame]:
    """Yield the frames that `header`, which was read from `file`, describes."""
    frame_count = int(header.get("NumberOfFrames") or 1)
    region_spacing = _get_region_spacing(header)
    for index in range(frame_count):
        attributes = _Attributes(header, index)
        spacing = region_spacing or attributes.get_vector(2, "PixelSpacing", "PixelMeasuresSequence")[::-1]
        orientation = attributes.get_vector(6, "ImageOrientationPatient", "PlaneOrientationSequence")
        position = attributes.get_vector(3, "ImagePositionPatient", "PlanePositionSequence")
        has_geometry = bool(spacing and min(spacing) > 0 and orientation and position)
        series_number = attributes.get_number("SeriesNumber")
        yield Frame(
            file=file,
            number=index + 1 if frame_count > 1 else 0,
            instance_number=int(attributes.get_number("InstanceNumber", default=0)),
            sop_class=attributes.get_text("SOPClassUID"),
            sop_instance=attributes.get_text("SOPInstanceUID"),
            study=Study(*map(attributes.get_text, ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID"))),
            series=attributes.get_text("SeriesInstanceUID"),
            series_number=f"{series_number:.0f}" if series_number >= 0 else "",
            description=attributes.get_text("SeriesDescription"),
            modality=get_modality(header),
            size=(header.get("Columns") or 0, header.get("Rows") or 0),
            spacing=spacing if all(spacing) else (),
            orientation=orientation,
            position=position,
            thickness=abs(attributes.get_number("SliceThickness", "PixelMeasuresSequence", default=0)),
            rescale=attributes.get_rescale(),
            times=attributes.get_times(),
            acquisition_seconds=attributes.get_acquisition_seconds(),
            inversion_ms=attributes.get_number("InversionTime"),
            cardiac_phase_count=attributes.get_number("CardiacNumberOfImages"),
            skip_reason=get_skip_reason(header, attributes.get_image_type(), attributes.get_unit(), has_geometry),
        )
