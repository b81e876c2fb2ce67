"""The result of inspecting a data set."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medseg_networks.datasets.kinds import PipelineKind, select_pipeline_kind
from medseg_networks.datasets.layouts import SLIDES, LayoutName
from medseg_networks.io.annotations.definition import LabelDefinition
from medseg_networks.planning.statistics import CaseStatistics

MAX_SPECK_PIXELS = 25
MAX_SPECK_FRACTION = 0.05  # of the typical object's area


@dataclass
class DatasetSummary:
    """What is known about a data set. No message in it identifies the patient of a DICOM export.

    Attributes:
        data: its directory or list.
        statistics: those of each case that could be read.
        errors: what would break training.
        warnings: what is left out, or is doubtful.
        unused: a line for each kind of file or column that is not used.
        layout, modality, sequence_order, patient_pattern: the options of these names.
        definition: its labels.
        duplicated_patients: the patients who have a scan in common with another.
    """

    data: Path
    statistics: list[CaseStatistics] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    layout: LayoutName = SLIDES
    modality: str = "SM"
    sequence_order: list[str] | None = None
    patient_pattern: str = ""
    definition: LabelDefinition = field(default_factory=LabelDefinition)
    duplicated_patients: set[str] = field(default_factory=set)

    @property
    def kind(self) -> PipelineKind:
        return select_pipeline_kind(self.layout, self.modality)

    @property
    def labels(self) -> dict[int, str]:
        """The name of each label index from 1 on."""
        return dict(enumerate(self.definition.labels[1:], 1))

    @property
    def patients(self) -> set[str]:
        return {entry.case.patient for entry in self.statistics}

    def compute_speck_limit(self) -> float:
        """Return the area in pixels up to which a slide's object is taken to be stray pixels.

        The typical object is the one that contains the median labelled pixel, which no number of specks can shift.
        """
        areas = np.sort(
            [area for entry in self.statistics for area in (*entry.object_areas, *entry.border_object_areas)]
        )
        if not len(areas):
            return 0
        typical_area = areas[np.searchsorted(areas.cumsum(), areas.sum() / 2)]
        return min(MAX_SPECK_PIXELS, MAX_SPECK_FRACTION * float(typical_area))
