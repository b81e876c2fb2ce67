"""Writing a mask as a binary DICOM SEG (PS3.3 A.51)."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage, generate_uid
from pydicom.valuerep import format_number_as_ds
from skimage.color import rgb2lab

from medseg_networks import __version__
from medseg_networks.io.dicom.frames import Frame
from medseg_networks.io.dicom.privacy import suppress_pydicom_messages
from medseg_networks.io.dicom.results import (
    EQUIPMENT,
    Result,
    create_item,
    create_reference,
    group_instances_by_series,
    truncate_text,
)
from medseg_networks.io.raster import PALETTE

ANATOMY = ("91723000", "Anatomical Structure")
ABNORMAL = ("49755003", "Morphologically Abnormal Structure")
TISSUE = ("85756007", "Tissue")
CONCEPTS = {  # SNOMED CT, by the label's name
    "aorta": (ANATOMY, ("15825003", "Aorta")),
    "gallbladder": (ANATOMY, ("28231008", "Gallbladder")),
    "left kidney": (ANATOMY, ("18639004", "Left kidney")),
    "right kidney": (ANATOMY, ("9846003", "Right kidney")),
    "liver": (ANATOMY, ("10200004", "Liver")),
    "pancreas": (ANATOMY, ("15776009", "Pancreas")),
    "spleen": (ANATOMY, ("78961009", "Spleen")),
    "stomach": (ANATOMY, ("69695003", "Stomach")),
    "right ventricle": (ANATOMY, ("53085002", "Right ventricle")),
    "left ventricle": (ANATOMY, ("87878005", "Left ventricle")),
    "myocardium": (ANATOMY, ("74281007", "Myocardium")),
    "lesion": (ABNORMAL, ("52988006", "Lesion")),
}


@dataclass(frozen=True)
class _Plane:
    """A plane of the mask as the SEG stores it.

    Attributes:
        index: its index in the mask.
        source: the image that it was computed from.
        position: that of the SEG frame's first pixel, in LPS mm; None for ultrasound.
        offset: the (column, row) of the SEG frame at which the mask's plane begins.
        is_acquired: whether it lies on `source`, and was not added by resampling.
    """

    index: int
    source: Frame
    position: np.ndarray | None = None
    offset: tuple[int, int] = (0, 0)
    is_acquired: bool = True


def _locate_planes(result: Result, indices: list[int]) -> list[_Plane]:
    """Return the geometry of the planes at `indices`.

    dcmqi, the reader of 3D Slicer, stacks frames along their normal whatever their positions. So the planes of a
    tilted gantry are padded by whole pixels, until their origins lie within half a pixel of that line.
    """
    frames = result.frames
    if frames[0].modality == "US":
        return [_Plane(0, frames[0])]
    acquired = result.find_acquired_planes()
    positions = np.linspace(frames[0].position, frames[-1].position, len(frames))
    positions[acquired] = [frames[index].position for index in acquired]
    steps = frames[0].pixel_steps
    offsets = np.floor((positions[indices] - positions[indices[0]]) @ np.linalg.pinv(steps) + 0.49).astype(int)
    offsets -= offsets.min(0)
    return [
        _Plane(index, frames[index], positions[index] - offset @ steps, tuple(offset.tolist()), index in acquired)
        for index, offset in zip(indices, offsets, strict=True)
    ]


def _create_code(value: str, meaning: str, scheme: str = "SCT") -> list[Dataset]:
    return [create_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def _format_decimals(values: np.ndarray | tuple[float, ...]) -> list[str]:
    return [format_number_as_ds(round(float(value), 10)) for value in values]


def _create_segment(number: int, label: str, model: str) -> Dataset:
    category, concept = CONCEPTS.get(label.lower(), (TISSUE, TISSUE))
    color = (rgb2lab(PALETTE[number]) + np.array([0, 128, 128])) * 65535 / np.array([100, 255, 255])
    algorithm = create_item(
        AlgorithmFamilyCodeSequence=_create_code("123110", "Artificial Intelligence", "DCM"),
        AlgorithmName=model,
        AlgorithmVersion=__version__,
    )
    return create_item(
        SegmentNumber=number,
        SegmentLabel=truncate_text(label),
        SegmentedPropertyCategoryCodeSequence=_create_code(*category),
        SegmentedPropertyTypeCodeSequence=_create_code(*concept),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=model,
        SegmentationAlgorithmIdentificationSequence=[algorithm],
        RecommendedDisplayCIELabValue=color.round().astype(int).tolist(),
    )


def _create_plane_groups(plane: _Plane, is_padded: bool) -> Dataset:
    """Return the functional groups that all segments have in common on `plane`."""
    source = create_reference(plane.source)
    source.PurposeOfReferenceCodeSequence = _create_code("121322", "Source image for image processing operation", "DCM")
    source.SpatialLocationsPreserved = "YES" if plane.is_acquired and not is_padded else "NO"
    derivation = create_item(
        DerivationCodeSequence=_create_code("113076", "Segmentation", "DCM"), SourceImageSequence=[source]
    )
    groups = create_item(DerivationImageSequence=[derivation])
    if plane.position is not None:
        groups.PlanePositionSequence = [create_item(ImagePositionPatient=_format_decimals(plane.position))]
    return groups


def _create_shared_groups(result: Result) -> Dataset:
    frames = result.frames
    first = frames[0]
    if first.modality == "US":
        return Dataset()
    spacing = abs(np.subtract(frames[-1].position, first.position) @ first.normal) / max(1, len(frames) - 1)
    spacing = spacing or first.thickness or 1
    is_resampled = len(set(frames)) < len(frames)
    thickness = spacing if is_resampled else first.thickness or spacing
    measures = create_item(
        PixelSpacing=_format_decimals(first.spacing[::-1]),
        SliceThickness=_format_decimals((thickness,)),
        SpacingBetweenSlices=_format_decimals((spacing,)),
    )
    return create_item(
        PixelMeasuresSequence=[measures],
        PlaneOrientationSequence=[create_item(ImageOrientationPatient=_format_decimals(first.orientation))],
    )


def _add_dimensions(seg: Dataset, has_positions: bool) -> None:
    uid = generate_uid()
    dimensions = [("ReferencedSegmentNumber", "SegmentIdentificationSequence")]
    if has_positions:
        dimensions.append(("ImagePositionPatient", "PlanePositionSequence"))
    seg.DimensionOrganizationSequence = [create_item(DimensionOrganizationUID=uid)]
    seg.DimensionIndexSequence = [
        create_item(DimensionOrganizationUID=uid, DimensionIndexPointer=Tag(keyword), FunctionalGroupPointer=Tag(group))
        for keyword, group in dimensions
    ]


def _add_frames(seg: Dataset, mask: np.ndarray, result: Result) -> None:
    """Add a frame for each label on each plane where it occurs. An empty mask gets one empty frame."""
    numbers = {
        index: np.flatnonzero(np.bincount(mask[:, :, index].ravel("K"))[1:]) + 1 for index in range(mask.shape[2])
    }
    numbers = {index: present for index, present in numbers.items() if len(present)} or {0: np.array([1])}
    planes = _locate_planes(result, list(numbers))
    padding = np.max([plane.offset for plane in planes], 0)
    seg.Columns, seg.Rows = (mask.shape[:2] + padding).tolist()
    plane_groups = [_create_plane_groups(plane, bool(padding.any())) for plane in planes]
    frames = sorted((int(number), rank) for rank, plane in enumerate(planes) for number in numbers[plane.index])
    seg.PerFrameFunctionalGroupsSequence = []
    pixel_data = bytearray()
    pending_bits = np.zeros(0, bool)  # Frames are not aligned to bytes.
    for number, rank in frames:
        plane = planes[rank]
        indices = [number] if plane.position is None else [number, rank + 1]
        groups = create_item(
            FrameContentSequence=[create_item(DimensionIndexValues=indices)],
            SegmentIdentificationSequence=[create_item(ReferencedSegmentNumber=number)],
        )
        groups.update(plane_groups[rank])
        seg.PerFrameFunctionalGroupsSequence.append(groups)
        pixels = np.pad(mask[:, :, plane.index] == number, np.column_stack([plane.offset, padding - plane.offset]))
        bits = np.concatenate([pending_bits, pixels.T.ravel()])
        complete_bits, pending_bits = np.split(bits, [len(bits) // 8 * 8])
        pixel_data += np.packbits(complete_bits, bitorder="little").tobytes()
    pixel_data += np.packbits(pending_bits, bitorder="little").tobytes()
    seg.NumberOfFrames = len(frames)
    seg.add_new("PixelData", "OB", bytes(pixel_data) + bytes(len(pixel_data) % 2))


def _create_header(result: Result) -> Dataset:
    now = datetime.now()
    model = truncate_text(result.model)
    seg = create_item(
        **EQUIPMENT,
        SOPClassUID=SegmentationStorage,
        SOPInstanceUID=generate_uid(),
        Modality="SEG",
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=9001 + result.phase,
        SeriesDescription=result.description,
        InstanceNumber=1,
        ManufacturerModelName=model,
        DeviceSerialNumber="none",
        ContentDate=f"{now:%Y%m%d}",
        ContentTime=f"{now:%H%M%S}",
        ContentLabel="MEDSEG",
        ContentDescription="",
        ContentCreatorName="",
        ImageType=["DERIVED", "PRIMARY"],
        LossyImageCompression="00",
        SegmentationType="BINARY",
        SegmentsOverlap="NO",
        SegmentSequence=[_create_segment(number, label, model) for number, label in enumerate(result.labels) if number],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        PixelRepresentation=0,
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
    )
    seg.update(result.create_dataset("LossyImageCompression"))
    seg.LossyImageCompression = seg.LossyImageCompression or "00"
    seg.ReferencedSeriesSequence = [
        create_item(SeriesInstanceUID=uid, ReferencedInstanceSequence=instances)
        for uid, instances in group_instances_by_series(result.frames).items()
    ]
    return seg


@suppress_pydicom_messages()
def write_seg(path: Path, mask: np.ndarray, result: Result) -> None:
    """Write `mask` (columns, rows, planes) with a segment for every label, so that a segment's number is its value."""
    seg = _create_header(result)
    has_positions = result.series.first.modality != "US"
    if has_positions:
        seg.PositionReferenceIndicator = ""
    else:
        seg.PatientOrientation = ""
    _add_dimensions(seg, has_positions)
    seg.SharedFunctionalGroupsSequence = [_create_shared_groups(result)]
    _add_frames(seg, mask, result)
    seg.file_meta = FileMetaDataset(create_item(TransferSyntaxUID=ExplicitVRLittleEndian))
    seg.save_as(path, enforce_file_format=True)
