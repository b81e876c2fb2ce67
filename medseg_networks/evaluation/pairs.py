"""Predictions paired with labelled cases, their scores, and what a scorer provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Protocol

from medseg_networks.datasets.case import Case, Entry
from medseg_networks.io.annotations.definition import LabelDeclaration
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.dicom.privacy import PrivatePaths

STATUSES = ("found", "missed", "invented", "absent", "unlabelled")


def to_case(sample: Mapping[str, Any]) -> Case:
    """Return `sample` as a `Case`. Hosts and stored configs pass dictionaries, whose key for the name is "case"."""
    known = {each.name: sample[each.name] for each in fields(Case) if each.name in sample}
    return sample if isinstance(sample, Case) else Case(**known | {"name": sample.get("case", "")})


@dataclass(frozen=True)
class Pair:
    """A labelled case and its prediction.

    Attributes:
        case: the case, whose `label` is set.
        prediction: the mask's file, or its directory with a file for each structure.
        value_names: the structure of each value in the mask, if its record states them.
        weights_sha256: the digest of the weights that made the prediction, if its record states it.
        trained_on: whether the weights that made the prediction are known to have been trained on the case.
    """

    case: Case
    prediction: Entry
    value_names: Mapping[int, str] = field(default_factory=dict)
    weights_sha256: str = ""
    trained_on: bool = False

    def create_label_source(self) -> LabelSource:
        return LabelSource.from_case(self.case)

    def create_prediction_source(self) -> LabelSource:
        return LabelSource.from_case({"label": self.prediction, "label_names": self.value_names})


@dataclass(frozen=True)
class Pairing:
    """What is scored, and what cannot be.

    Attributes:
        pairs: the cases that have both a label and a prediction.
        without_prediction: the names of the cases that have only a label.
        without_label: the names of those that have only a prediction.
        unpredicted_structures: the structures that are not scored because no prediction names them.
        declaration: the names of the label values, if the data set states them.
        private_paths: the paths that messages must not show.
    """

    pairs: Sequence[Pair]
    without_prediction: Sequence[str] = ()
    without_label: Sequence[str] = ()
    unpredicted_structures: Sequence[str] = ()
    declaration: LabelDeclaration = field(default_factory=LabelDeclaration)
    private_paths: PrivatePaths = field(default_factory=PrivatePaths)


@dataclass(frozen=True)
class ScoredCase:
    """A pair with a dataclass of scores for each structure. Distances are in `unit`."""

    pair: Pair
    scores: Mapping[str, Any]
    unit: str


@dataclass(frozen=True)
class Preview:
    """An image of a label and its prediction as a data URL, with the CSS colour of each legend entry."""

    url: str
    legend: Mapping[str, str]


class Scorer(Protocol):
    """What evaluation requires of `Scoring` and `SlideScoring`."""

    @property
    def metrics(self) -> Sequence[str]:
        """The fields of a structure's scores that are averaged over the cases."""

    @property
    def counts(self) -> Sequence[str]:
        """The fields of a structure's scores that are summed over the cases."""

    def get_prediction_path(self, case: Case, directory: Path) -> Path:
        """Return the file in `directory` to which a bundle writes the case's prediction."""

    def score_pair(self, pair: Pair) -> ScoredCase:
        """Score the structures that the label or the prediction has."""

    def add_absent_structures(self, results: Sequence[ScoredCase]) -> list[ScoredCase]:
        """Return the results with the same structures, in the same order, in each."""

    def describe_rules(self, results: Sequence[ScoredCase] = ()) -> dict[str, Any]:
        """Return the entries of `metrics.json` that state the protocol and, given `results`, their unit."""

    def render_preview(self, pair: Pair) -> Preview:
        """Draw where the prediction differs from the label."""
