"""Listing the predictions in a directory, and matching them with labelled cases."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.matching import to_match_name
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.pairs import Pair, Pairing
from medseg_networks.io.annotations.names import are_placeholders
from medseg_networks.io.formats import compute_content_digest
from medseg_networks.results.identity import compute_input_id
from medseg_networks.results.records import Record
from medseg_networks.results.store import ResultStore

Key = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Prediction:
    """A predicted mask.

    Attributes:
        name: the case that its path names, with the directories below the root.
        path: its file, or its directory with a file for each structure.
        record: its record in a result store, or nothing.
    """

    name: str
    path: Path
    record: Record = field(default_factory=dict)

    @property
    def input_name(self) -> str:
        """`name` below the directories of the scan's file, which the record may state and `name` may omit."""
        files = self.record.get("input", {}).get("files")
        is_named_after_file = files and Path(files[0]).name.startswith(PurePosixPath(self.name).name)
        return Path(files[0]).with_name(PurePosixPath(self.name).name).as_posix() if is_named_after_file else self.name

    def create_pair(self, case: Case) -> Pair:
        """Return the pair with `case`. A record gives the names of the mask's values."""
        names = self.record.get("labels", [])[1:]
        values = (self.record.get("mask_values") or range(len(names) + 1))[1:]
        value_names = {} if are_placeholders(names) else dict(zip(values, names, strict=True))
        return Pair(case, str(self.path), value_names=value_names, weights_sha256=self.record.get("weights_sha256", ""))


@dataclass(frozen=True, eq=False)
class LabelledCase:
    """A case whose name identifies no patient, and the name that its path gives it, which may."""

    case: Case
    path_name: str


Matches = dict[LabelledCase, Prediction]


def read_records(predictions: Path) -> dict[Path, Record]:
    """Return the records of `medseg predict` for a directory or for one mask, by the path of each output file."""
    store = ResultStore(predictions if predictions.is_dir() else predictions.parent)
    return {store.directory / name: record for record in store.iter_records() for name in record["outputs"]}


# What identifies a scan in a case and in a record, the cheapest first: its id, its DICOM series, and its content.
RECORD_RULES: Sequence[tuple[Callable[[Case], str], Callable[[Record], str | None]]] = (
    (compute_input_id, lambda record: record.get("id")),
    (lambda case: case.series, lambda record: record.get("input", {}).get("name")),
    (lambda case: compute_content_digest(case["image"]).hex(), lambda record: record.get("input_sha256")),
)


def _match_by_record(cases: Sequence[LabelledCase], predictions: Sequence[Prediction]) -> Matches:
    """Match the predictions that were made from the cases' scans, whatever their names."""
    matches: Matches = {}
    remaining = [prediction for prediction in predictions if prediction.record]
    for identify_case, identify_record in RECORD_RULES:
        by_identifier = defaultdict(list)
        for prediction in remaining:
            if identifier := identify_record(prediction.record):
                by_identifier[identifier].append(prediction)
        for labelled in cases:
            if by_identifier and labelled.case.image and labelled not in matches:
                candidates = by_identifier.pop(identify_case(labelled.case), [])
                matches |= {labelled: candidates[0]} if len(candidates) == 1 else {}
        matched = set(matches.values())
        remaining = [prediction for prediction in remaining if prediction not in matched]
    return matches


def _split_name(name: str) -> Key:
    return PurePosixPath(name).parts


def _split_without_roles(name: str) -> Key:
    """Return `("p1",)` for both `images/p1` and `P1/segmentations`."""
    return tuple(filter(None, map(to_match_name, _split_name(name))))


def _split_directories(name: str) -> Key:
    return _split_without_roles(name)[:-1]


# The keys of a prediction and of a case, from the strictest rule on. The last pairs `p1/liver.nii` with `p1/ct.nii`.
NAME_RULES = (
    (_split_name, _split_name),
    (_split_without_roles, _split_without_roles),
    (_split_without_roles, _split_directories),
)


def _has_common_suffix(first: Key, second: Key) -> bool:
    return first[-len(second) :] == second[-len(first) :]


def _match_by_name(
    cases: Sequence[LabelledCase],
    predictions: Sequence[Prediction],
    get_prediction_key: Callable[[str], Key],
    get_case_key: Callable[[str], Key],
) -> Matches:
    """Match by the last component of the keys and, where several cases have that, by the directories before it."""
    by_last: dict[str, dict[LabelledCase, Key]] = defaultdict(dict)
    for labelled in cases:
        for key in filter(None, map(get_case_key, (labelled.case.name, labelled.path_name))):
            by_last[key[-1]][labelled] = key
    matches: Matches = {}
    for prediction in predictions:
        key = get_prediction_key(prediction.input_name)
        keys = by_last.get(key[-1], {}) if key else {}
        candidates = [labelled for labelled in keys if len(keys) == 1 or _has_common_suffix(key, keys[labelled])]
        if len(candidates) > 1 or (candidates and candidates[0] in matches):
            raise MedsegError(
                f"{prediction.path}: more than one prediction or label has its name; give one directory of each"
            )
        matches |= dict.fromkeys(candidates, prediction)
    return matches


def match_predictions(cases: Sequence[LabelledCase], predictions: Sequence[Prediction]) -> Matches:
    """Match by the store's records, and the rest by the first of the `NAME_RULES` that matches any."""
    matches = _match_by_record(cases, predictions)
    matched = set(matches.values())
    cases = [labelled for labelled in cases if labelled not in matches]
    predictions = [prediction for prediction in predictions if prediction not in matched]
    for rule in NAME_RULES[:1] if matches else NAME_RULES:
        if named_matches := _match_by_name(cases, predictions, *rule):
            return matches | named_matches
    return matches


def create_pairing(
    cases: Sequence[LabelledCase],
    predictions: Sequence[Prediction],
    matches: Mapping[LabelledCase, Prediction],
    describe_prediction: Callable[[Prediction], str],
) -> Pairing:
    """Return the pairs in the order of `cases`, and the names of the unmatched cases and predictions."""
    matched = set(matches.values())
    return Pairing(
        [matches[labelled].create_pair(labelled.case) for labelled in cases if labelled in matches],
        [labelled.case.name for labelled in cases if labelled not in matches],
        [describe_prediction(prediction) for prediction in predictions if prediction not in matched],
    )
