"""Finding the labels and the predictions of volumes and 2D images, and pairing them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.channels import infer_channels
from medseg_networks.datasets.custom import derive_case_names, discover_dataset, is_case_list, name_cases
from medseg_networks.datasets.inventory import DiscoveredDataset
from medseg_networks.datasets.labelled import pair_labels
from medseg_networks.datasets.layouts import CustomLayout, Layout
from medseg_networks.datasets.matching import strip_role
from medseg_networks.datasets.patients import assign_patients, make_patient_pseudonym
from medseg_networks.datasets.scans import make_unique_names
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.pairs import Pairing
from medseg_networks.evaluation.predictions import (
    LabelledCase,
    Matches,
    Prediction,
    create_pairing,
    match_predictions,
    read_records,
)
from medseg_networks.io.annotations.definition import LabelDeclaration
from medseg_networks.io.annotations.json_files import COCO, detect_json_format, read_drawing
from medseg_networks.io.annotations.names import normalize_name
from medseg_networks.io.annotations.reader import read_values
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.dicom.privacy import PrivatePaths, make_pseudonym
from medseg_networks.io.formats import TRANSUNET, get_format, get_stem, iter_files, to_paths
from medseg_networks.io.masks import MASK_SUFFIX
from medseg_networks.io.slides.names import has_suffix
from medseg_networks.io.slides.rle import read_encodings
from medseg_networks.results.records import Record

LABEL_ENDINGS = ("_gt", "_mask", "_label", "_seg")  # The first that any file has marks the labels.
CHANNEL_SUFFIX = "_0000"  # of a scan in nnU-Net's layout
WHOLE_NAME = ".+"  # the `patient_pattern` by which each case is a patient of its own


class GenericLayout(Layout):
    """The layout of data without a bundle."""


@dataclass(frozen=True)
class Naming:
    """How labels and predictions are named.

    Attributes:
        layout, label_ending, patient_pattern: the bundle's options.
        structures: the structures that a file may be named after.
        private_paths: the paths that case names must not reveal.
    """

    layout: Layout
    label_ending: str = "_gt"
    patient_pattern: str | None = None
    structures: Collection[str] = ()
    private_paths: PrivatePaths = field(default_factory=PrivatePaths)

    def describe_prediction(self, prediction: Prediction) -> str:
        """Return a name for a prediction that identifies no patient."""
        is_private = self.private_paths.is_private(prediction.path) and not prediction.record
        return make_pseudonym(prediction.path) if is_private else prediction.name


@dataclass(frozen=True)
class LabelSet:
    """One interpretation of the labels: its cases, what its `dataset.json` declares, and its first error, if any."""

    cases: Sequence[LabelledCase]
    declaration: LabelDeclaration = field(default_factory=LabelDeclaration)
    error: str = ""


def is_list_of_cases(path: Path) -> bool:
    """Return whether `path` lists cases, and is not itself a label in CSV or JSON."""
    if not is_case_list(path):
        return False
    with suppress(MedsegError):
        return not (read_drawing(path) if has_suffix(path, ".json") else read_encodings(path))
    return True


def create_label_set(dataset: DiscoveredDataset, naming: Naming) -> LabelSet:
    """Name the cases of a data set as training does."""
    layout = naming.layout
    if isinstance(layout, GenericLayout) and dataset.cases:
        channels = infer_channels(dataset.cases)
        layout = CustomLayout(channels) if len(channels) > 1 or channels == (CHANNEL_SUFFIX[1:],) else layout
    cases = name_cases(dataset, layout, naming.patient_pattern)
    path_names = [name.removesuffix(CHANNEL_SUFFIX) for name in derive_case_names(dataset, layout)]
    labelled = list(map(LabelledCase, cases, path_names))
    error = dataset.private_paths.redact(next(iter(dataset.errors), ""))
    return LabelSet(labelled, dataset.manifest.declaration, error)


def create_path_label_set(cases: Sequence[Case], naming: Naming) -> LabelSet:
    """Give patients to cases that are named by their paths, and pseudonyms to those whose paths are private."""
    labelled = []
    for case in assign_patients([replace(case, patient="") for case in cases], naming.layout, naming.patient_pattern):
        label = to_paths(case["label"])[0]
        hidden = replace(case, name=make_pseudonym(label), patient=make_patient_pseudonym(case.patient), private=True)
        labelled.append(LabelledCase(hidden if naming.private_paths.is_private(label) else case, case.name))
    return LabelSet(labelled)


def _list_mask_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in iter_files(path) if get_format(file)]


def _group_by_directory(files: Sequence[Path]) -> dict[Path, list[str]]:
    """Return the normalized stems of each directory's files."""
    stems = defaultdict(list)
    for file in files:
        stems[file.parent].append(normalize_name(get_stem(file)))
    return stems


def _find_structure_directories(files: Sequence[Path], structures: Collection[str]) -> list[Path]:
    """Return the directories that have a file named after one of the `structures`."""
    keys = set(map(normalize_name, structures))
    return [directory for directory, stems in _group_by_directory(files).items() if keys.intersection(stems)]


def _find_recurring_structures(files: Sequence[Path]) -> list[str]:
    """Return the file names that recur in several directories, if they are two or more and denote binary masks."""
    counts = Counter(map(get_stem, files))
    recurring = [file for file in files if counts[get_stem(file)] > 1]
    stems = list(dict.fromkeys(map(get_stem, recurring)))
    if len(stems) < 2:
        return []
    voxels = read_values(LabelSource(recurring[:1])).voxels
    return stems if len(np.unique(voxels[voxels != 0])) <= 1 else []


def _create_directory_label_set(directories: Sequence[Path], naming: Naming) -> LabelSet:
    locations = [path if strip_role(path.name) else path.parent for path in map(Path.absolute, directories)]
    cases = [Case(name, label=str(path)) for name, path in zip(make_unique_names(locations), directories, strict=True)]
    return create_path_label_set(cases, naming)


def _iter_label_sets(labels: Path, excluded: Collection[Path], naming: Naming) -> Iterator[LabelSet]:
    """Yield the interpretations of `labels`, the preferred first. `excluded` has the predictions' resolved paths."""
    if is_list_of_cases(labels) or (labels.is_file() and detect_json_format(labels) == COCO):
        yield create_label_set(discover_dataset(labels), naming)
        return
    files = [file for file in _list_mask_files(labels) if labels.is_file() or file.resolve() not in excluded]
    by_ending = (pair_labels(files, ending, naming.layout) for ending in (naming.label_ending, *LABEL_ENDINGS))
    label_sets = [create_path_label_set(next(filter(None, by_ending), []), naming)]
    if labels.is_dir():
        dataset = discover_dataset(labels)
        if not any(file.resolve() in excluded for case in dataset.cases for file in to_paths(case["label"])):
            # A shipped bundle's layout knows its download's patients and groups, but not the series of a DICOM scan.
            has_own_rules = not isinstance(naming.layout, GenericLayout | CustomLayout)
            is_preferred = not has_own_rules or naming.private_paths.is_private(labels)
            label_sets.insert(0 if is_preferred else 1, create_label_set(dataset, naming))
    yield from (label_set for label_set in label_sets if label_set.cases)
    if not any(label_set.cases for label_set in label_sets):  # There are no scans, so every file is a label.
        structures = [*naming.structures, *_find_recurring_structures(files)] if labels.is_dir() else []
        if directories := _find_structure_directories(files, structures):
            yield _create_directory_label_set(directories, naming)
        yield create_path_label_set(pair_labels(files, "", naming.layout), naming)


def _list_file_predictions(
    root: Path, files: Sequence[Path], records: Mapping[Path, Record], naming: Naming
) -> list[Prediction]:
    predictions = []
    for file in files:
        names = (naming.layout.get_label_case(file, ending) for ending in (MASK_SUFFIX, naming.label_ending))
        name = next(filter(None, names), get_stem(file))
        directory = file.parent.relative_to(root) if root.is_dir() else Path()
        name = (directory / name).as_posix().removesuffix(CHANNEL_SUFFIX)
        predictions.append(Prediction(name, file, records.get(file, {})))
    return predictions


def _list_directory_predictions(root: Path, files: Sequence[Path], structures: Collection[str]) -> list[Prediction]:
    """Return a prediction for each directory that has a file for each structure, as TotalSegmentator writes them."""
    directories = _find_structure_directories(files, structures) if root.is_dir() else []
    return [
        Prediction((path.relative_to(root) if path != root else root.resolve()).as_posix(), path)
        for path in directories
    ]


def _list_structures(label_set: LabelSet, naming: Naming) -> list[str]:
    """Return the structures that a prediction's file may be named after."""
    names = [name for labelled in label_set.cases[:1] for name in LabelSource.from_case(labelled.case).list_names()]
    return [*naming.structures, *label_set.declaration.names.values(), *names]


def _match_arguments(cases: Sequence[LabelledCase], found: Sequence[Prediction], roots: Sequence[Path]) -> Matches:
    """Match one prediction and one label that are the two arguments themselves, whatever their names."""
    if len(cases) == len(found) == 1 and [found[0].path, to_paths(cases[0].case["label"])[0]] == list(roots):
        return {cases[0]: found[0]}
    return match_predictions(cases, found)


def pair_volume_predictions(predictions: Path, labels: Path, naming: Naming) -> Pairing:
    """Pair masks with labels, under the interpretation of both arguments that gives the most pairs.

    Args:
        predictions: one mask, or a directory of masks or of directories with a file for each structure.
        labels: the same, a data set with its scans, or a list of cases.
        naming: the bundle's conventions.

    Returns:
        At least one pair, and the unpaired cases.
    """
    files = [file for file in _list_mask_files(predictions) if get_format(file) != TRANSUNET]
    if not files:
        raise MedsegError(f"{predictions}: holds no masks as volumes or 2D images; check the path")
    masks = [file for file in files if get_stem(file).endswith(MASK_SUFFIX)] or files
    records = read_records(predictions)
    by_file = _list_file_predictions(predictions, masks, records, naming)
    recorded = [name for prediction in by_file[:1] for name in prediction.record.get("labels", ())]
    naming = replace(naming, structures=[*naming.structures, *recorded])
    is_same = predictions.resolve() == labels.resolve()
    best: tuple[Matches, LabelSet, list[Prediction]] = ({}, LabelSet([]), by_file)
    for label_set in _iter_label_sets(labels, set() if is_same else {file.resolve() for file in masks}, naming):
        if label_set.error and labels.is_file():
            raise MedsegError(label_set.error)
        found = _list_directory_predictions(predictions, masks, _list_structures(label_set, naming)) or by_file
        matches = _match_arguments(label_set.cases, found, (predictions, labels))
        best = max(best, (matches, label_set, found), key=lambda candidate: len(candidate[0]))
        if len(matches) == len(found):
            break
    matches, label_set, found = best
    if label_set.error or not matches:
        raise MedsegError(
            label_set.error
            or f"{predictions}: none of its masks, such as {naming.describe_prediction(found[0])}, has a label in "
            f"{labels}; a mask X or X{MASK_SUFFIX} needs a label named X, X{naming.label_ending} or as in an official "
            "download, and a directory with a file for each structure needs --bundle or --label-map"
        )
    pairing = create_pairing(label_set.cases, found, matches, naming.describe_prediction)
    return replace(pairing, declaration=label_set.declaration)
