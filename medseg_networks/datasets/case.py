"""The results of discovery: cases, and the inputs that did not become one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from medseg_networks.io.dicom.series import Series

Entry = str | list[str]  # the path of a file or a directory, or the paths of several files


@dataclass(frozen=True, eq=False)
class Case(Mapping[str, Any]):
    """A scan, its label or both.

    MONAI's data sets and dictionary transforms take mappings, so a case is also one: of its fields that are set, with
    `name` under the key "case".

    Attributes:
        name: unique among the cases that were discovered together. It may contain directories.
        image: the scan's file, files, directory or DICOM series.
        label: the label's file or files.
        patient: what the cases of one patient have in common.
        group: the kind of case, where a data set's scores are given by kind.
        subset: "training", "validation" or "test", if the data states it.
        series: the name of the DICOM series that `image` holds.
        identity: that of the DICOM series; "" for files.
        private: whether its paths may name the patient, so that no message or record may show them.
        file_structures: the structure of each label file, if each is the mask of one.
        label_names: the structure of each stored label value, if the data names them for this case.
        labelled_structures, labelled_slices: what the label covers, if the data declares that; see `LabelSource`.
    """

    name: str = ""
    image: Entry | Series | None = None
    label: Entry | None = None
    patient: str = ""
    group: str = ""
    subset: str = ""
    series: str = ""
    identity: str = ""
    private: bool = False
    file_structures: tuple[str, ...] = ()
    label_names: Mapping[str, str] = field(default_factory=dict)
    labelled_structures: tuple[str, ...] = ()
    labelled_slices: str = ""

    def to_sample(self) -> dict[Any, Any]:
        """Return the input of a dictionary transform."""
        return {"case" if key == "name" else key: value for key, value in vars(self).items() if value}

    def __getitem__(self, key: str) -> Any:
        return self.to_sample()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_sample())

    def __len__(self) -> int:
        return len(self.to_sample())


@dataclass(frozen=True)
class SkippedInput:
    """An input that is no scan for this bundle, such as a scout. Leaving it out is not a failure.

    Attributes:
        name: what messages call the input. It identifies no patient.
        reason: why it is left out.
        source: its path or series, if it has one of its own. It must not appear in a message.
        identity, private: as for `Case`.
        study_uid, series_uid: those of a DICOM series.
    """

    name: str
    reason: str
    source: Entry | Series | None = None
    identity: str = ""
    private: bool = False
    study_uid: str = ""
    series_uid: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


@dataclass(frozen=True)
class FailedInput:
    """An input that should have been a scan but cannot be used. The attributes are those of `SkippedInput`."""

    name: str
    reason: str
    source: Entry | Series | None = None
    identity: str = ""
    private: bool = False
    study_uid: str = ""
    series_uid: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"
