"""Writing a mask as an RT structure set."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from medseg_networks.io.contours import trace_keyhole_polygons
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

STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def _iter_contours(mask: np.ndarray, frame: Frame) -> Iterator[Dataset]:
    steps = frame.pixel_steps
    for polygon in trace_keyhole_polygons(mask):
        contour = create_item(ContourImageSequence=[create_reference(frame)], ContourGeometricType="CLOSED_PLANAR")
        contour.NumberOfContourPoints = len(polygon)
        # The value is passed as encoded bytes, because pydicom would create an object for every number.
        text = "\\".join(map("{:.4f}".format, (frame.position + polygon @ steps).ravel().tolist())).encode()
        text += b" " * (len(text) % 2)
        contour["ContourData"] = RawDataElement(Tag("ContourData"), "DS", len(text), text, 0, True, True)
        contour.set_original_encoding(True, True, contour._character_set)
        yield contour


@suppress_pydicom_messages()
def write_rtstruct(path: Path, mask: np.ndarray, result: Result) -> None:
    """Write `mask` (columns, rows, planes) with a region of interest for every label, numbered by its value."""
    frames = result.frames
    now = datetime.now()
    structures = result.create_dataset()
    contours: dict[int, list[Dataset]] = {number: [] for number in range(1, len(result.labels))}
    for index in result.find_acquired_planes():
        plane = mask[:, :, index]
        for number in np.unique(plane[plane > 0]).tolist():
            contours[number] += _iter_contours(plane == number, frames[index])
    series = [
        create_item(SeriesInstanceUID=uid, ContourImageSequence=instances)
        for uid, instances in group_instances_by_series(frames).items()
    ]
    study = create_item(
        ReferencedSOPClassUID=STUDY_CLASS,
        ReferencedSOPInstanceUID=structures.StudyInstanceUID,
        RTReferencedSeriesSequence=series,
    )
    reference_uid = structures.FrameOfReferenceUID
    structures.update(
        create_item(
            **EQUIPMENT,
            SOPClassUID=RTStructureSetStorage,
            SOPInstanceUID=generate_uid(),
            Modality="RTSTRUCT",
            SeriesInstanceUID=generate_uid(),
            SeriesNumber=9501 + result.phase,
            SeriesDescription=result.description,
            InstanceNumber=1,
            OperatorsName="",
            PositionReferenceIndicator="",
            ManufacturerModelName=truncate_text(result.model),
            StructureSetLabel="medseg",
            StructureSetDate=f"{now:%Y%m%d}",
            StructureSetTime=f"{now:%H%M%S}",
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[
                create_item(FrameOfReferenceUID=reference_uid, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[
                create_item(
                    ROINumber=number,
                    ReferencedFrameOfReferenceUID=reference_uid,
                    ROIName=truncate_text(result.labels[number]),
                    ROIGenerationAlgorithm="AUTOMATIC",
                )
                for number in contours
            ],
            ROIContourSequence=[
                create_item(
                    ReferencedROINumber=number,
                    ROIDisplayColor=PALETTE[number].tolist(),
                    **({"ContourSequence": items} if items else {}),
                )
                for number, items in contours.items()
            ],
            RTROIObservationsSequence=[
                create_item(
                    ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter=""
                )
                for number in contours
            ],
        )
    )
    # An explicit VR would limit a contour to 64 kB.
    structures.file_meta = FileMetaDataset(create_item(TransferSyntaxUID=ImplicitVRLittleEndian))
    structures.save_as(path, enforce_file_format=True)
