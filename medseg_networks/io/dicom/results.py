"""What a DICOM SEG and an RT structure set have in common: their patient, study, equipment and source images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import generate_uid

from medseg_networks import __version__
from medseg_networks.io.dicom.files import DicomFile, Opener
from medseg_networks.io.dicom.frames import Frame, compute_depths, group_by_key
from medseg_networks.io.dicom.series import Series, sanitize_uid

MANUFACTURER = "medseg-networks"
EQUIPMENT = {"Manufacturer": MANUFACTURER, "SoftwareVersions": __version__}
REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")


@dataclass(frozen=True)
class Result:
    """Describes the mask of one phase of a series.

    Attributes:
        phase: the phase's index.
        labels: the name of each label value.
        model: the name of the model that made the mask.
    """

    series: Series
    phase: int
    labels: Sequence[str]
    model: str

    @property
    def frames(self) -> list[Frame]:
        """The source image of each plane of the mask."""
        return [copies[0] for copies in self.series.phases[self.phase]]

    @property
    def description(self) -> str:
        return truncate_text(self.model + (f" phase {self.phase + 1}" if len(self.series.phases) > 1 else ""))

    def find_acquired_planes(self) -> list[int]:
        """Return, for each source image, the index of the plane nearest to it. Any others were added by resampling."""
        frames = self.frames
        if len(frames) == 1:
            return [0]
        depths = compute_depths(frames)
        plane_depths: np.ndarray = np.linspace(float(depths[0]), float(depths[-1]), len(frames))
        distances = abs(depths - plane_depths).tolist()
        groups = group_by_key(range(len(frames)), frames.__getitem__)
        return [min(indices, key=distances.__getitem__) for indices in groups]

    def create_dataset(self, *extra_keywords: str) -> Dataset:
        """Return a data set with the source's patient and study, and its values of any `extra_keywords`.

        Anonymisers remove attributes that must be present, and some remove the UIDs too. Those are filled in.
        """
        first = self.series.first
        dataset = Dataset()
        dataset.SpecificCharacterSet = "ISO_IR 192"
        with Opener() as opener:
            header = opener.read(first.file)
            present = [keyword for keyword in (*OPTIONAL_KEYWORDS, *extra_keywords) if keyword in header]
            for keyword in (*REQUIRED_KEYWORDS, *present):
                setattr(dataset, keyword, str(header.get(keyword) or ""))
        seed = first.series or self.series.identity
        dataset.StudyInstanceUID = self.series.study_uid or generate_uid(entropy_srcs=["study", seed])
        if first.modality != "US":
            stated_uid = sanitize_uid(first.study.frame_of_reference)
            dataset.FrameOfReferenceUID = stated_uid or generate_uid(entropy_srcs=["frame of reference", seed])
        return dataset


def truncate_text(text: str) -> str:
    """Return `text` as a DICOM long string: at most 64 bytes, and no backslash, which separates values."""
    return text.replace("\\", "/").encode()[:64].decode(errors="ignore")


def create_item(**values: object) -> Dataset:
    """Return a data set with the given attributes."""
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def create_reference(frame: Frame, numbered: bool = True) -> Dataset:
    """Return a reference to the frame's file and, if `numbered`, to the frame within a multi-frame file."""
    number = {"ReferencedFrameNumber": frame.number} if frame.number and numbered else {}
    return create_item(ReferencedSOPClassUID=frame.sop_class, ReferencedSOPInstanceUID=frame.sop_instance, **number)


def group_instances_by_series(frames: Sequence[Frame]) -> dict[str, list[Dataset]]:
    """Return a reference to each file of `frames`, by series UID."""
    instances = {(frame.series, frame.sop_instance): frame for frame in frames}.values()
    return {
        members[0].series: [create_reference(frame, numbered=False) for frame in members]
        for members in group_by_key(instances, lambda frame: frame.series)
    }


def is_generated_dicom(path: Path) -> bool:
    """Return whether this package wrote the DICOM file at `path`."""
    with Opener() as opener:
        return opener.is_dicom(DicomFile(path)) and opener.read(DicomFile(path)).get("Manufacturer") == MANUFACTURER
