"""Dividing labelled cases into training, validation and test cases."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.custom import find_custom_cases, find_listed_private_paths, list_case_paths
from medseg_networks.datasets.kinds import select_pipeline_kind
from medseg_networks.datasets.labelled import assign_names, find_labelled, hide_private_names
from medseg_networks.datasets.layouts import CustomLayout, Layout, LayoutName, get_layout
from medseg_networks.datasets.manifests import describe_missing_file, is_manifest, read_manifest
from medseg_networks.datasets.patients import (
    assign_patients,
    hash_to_fraction,
    make_patient_pseudonym,
    normalize_patient,
    sort_by_hash,
)
from medseg_networks.datasets.slides import find_labelled_slides
from medseg_networks.datasets.subsets import (
    SUBSETS,
    TEST,
    TRAINING,
    VALIDATION,
    group_subsets_by_patient,
    select_strictest_subset,
)
from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io.annotations.json_files import detect_json_format
from medseg_networks.io.annotations.names import is_structure_name, normalize_name
from medseg_networks.io.formats import FilePath, to_paths
from medseg_networks.utils.files import expand_user_path

CHALLENGE = "challenge"
ACDC_CHALLENGE_CASE = re.compile(r"patient1(0[1-9]|[1-4]\d|50)_frame\d\d")
# The patients of the public data sets. The shipped bundles list them, and a part of a download may lack any of them.
PUBLIC_PATIENT = re.compile(
    r"patient(0\d\d|1[0-4]\d|150)|case00[0-4]\d|brats.+\d|(benign|malignant|normal) \(\d{1,3}\)|[0-9a-f]{9}"
)


class Split:
    """The labelled cases of a directory or a list, divided by patient.

    A patient is in the most strictly held out subset that the data or the lists of patients give to any of their
    cases. The 50 test patients of the ACDC challenge are the subset "challenge" if there are other test patients.

    Args:
        dataset_dir: a directory, or a CSV or JSON list of cases.
        layout, label_ending: how the files are named.
        validation_patients, test_patients: the names of patients or of their cases, in any letter case. Training is
            rejected if the data lacks one, unless it is a patient of a public data set.
        held_out_share: for data that has none of those patients, the fraction of patients for validation, and again
            for testing. A hash of the name decides, so a patient is in the same subset in any part of the data set.
        groups: the kinds of case to use, where the layout has kinds. By default all are used.
        split_file: a list that overrides the options above. Its paths start from `dataset_dir`, or without that from
            its own directory.
        labels: the names of the label values, which `split_file` must not contradict.
        patient_pattern: a regular expression for the start of a case's name that is its patient, instead of the
            layout's rule. A patient that the data states takes precedence.
        fold, folds: for cross-validation, which of how many equal parts of the patients is for validation. The parts
            are of all but the test patients.
    """

    def __init__(
        self,
        dataset_dir: FilePath | None,
        layout: LayoutName,
        label_ending: str = "_gt",
        validation_patients: Sequence[str] = (),
        test_patients: Sequence[str] = (),
        held_out_share: float = 0.0,
        groups: Sequence[str] | None = None,
        split_file: FilePath | None = None,
        labels: Sequence[str] = (),
        patient_pattern: str | None = None,
        fold: int | None = None,
        folds: int = 5,
    ) -> None:
        if not isinstance(held_out_share, int | float) or not 0 <= held_out_share < 0.5:
            raise MedsegError(f"held_out_share must be from 0 to below 0.5, got {held_out_share!r}")
        check_choice("fold", fold, (None, *range(folds)))
        self._layout = get_layout(layout)
        self._unknown_patient_error = ""
        data = expand_user_path(dataset_dir) if dataset_dir else None
        cases: list[Case] = []
        if split_file:
            cases = _read_split_file(expand_user_path(split_file), data, self._layout, labels, patient_pattern)
        elif data:
            cases = _find_cases(data, layout, label_ending, patient_pattern)
            listed = {VALIDATION: _to_names(validation_patients), TEST: _to_names(test_patients)}
            subsets = self._assign_subsets(cases, listed, held_out_share)
            selected = (case for case in cases if groups is None or case.group in ("", *_to_names(groups)))
            cases = [replace(case, subset=subsets[case.patient]) for case in selected]
        self._cases: dict[str, list[Case]] = {subset: [] for subset in (*SUBSETS, CHALLENGE)}
        for case in cases:
            self._cases[case.subset or TRAINING].append(replace(case, subset=""))
        if not self._cases[TEST]:
            self._cases |= {TEST: self._cases[CHALLENGE], CHALLENGE: []}
        if fold is not None and cases:
            self._select_fold(fold, folds)

    def _assign_subsets(
        self, cases: Sequence[Case], listed: Mapping[str, list[str]], fraction: float
    ) -> dict[str, str]:
        """Return the subset of each patient."""
        stated = group_subsets_by_patient(cases)
        from_lists = self._match_listed_patients(cases, listed)
        subsets = {
            patient: select_strictest_subset([stated[patient], from_lists.get(patient, "")]) for patient in stated
        }
        if not from_lists:
            subsets = {patient: subset or _draw_subset(patient, fraction) for patient, subset in subsets.items()}
        if not isinstance(self._layout, CustomLayout):
            challenge = {case.patient for case in cases if ACDC_CHALLENGE_CASE.fullmatch(Path(case.name).name)}
            subsets |= {patient: CHALLENGE for patient in challenge if subsets[patient] != VALIDATION}
        return subsets

    def _match_listed_patients(self, cases: Sequence[Case], listed: Mapping[str, list[str]]) -> dict[str, str]:
        """Return the subset of each patient that is listed by any of their names."""
        patients_by_key: dict[str, set[str]] = {}
        for case in cases:
            name = Path(case.name).name
            aliases = () if case.private else (name, self._layout.get_patient(name))
            for alias in (case.patient, case.name, *aliases):
                patients_by_key.setdefault(normalize_patient(alias), set()).add(case.patient)
        subsets: dict[str, str] = {}
        for subset, names in listed.items():
            for name in names:
                key = normalize_patient(name)
                patients = patients_by_key.get(key) or patients_by_key.get(make_patient_pseudonym(name), set())
                is_public = not isinstance(self._layout, CustomLayout) and PUBLIC_PATIENT.fullmatch(key)
                if not patients and not is_public:
                    self._unknown_patient_error = _describe_unknown_patient(subset, name, cases)
                # A shipped bundle's test patient is in both lists if the user has chosen it for validation.
                subsets |= {patient: subsets.get(patient, subset) if is_public else subset for patient in patients}
        return subsets

    def _select_fold(self, fold: int, folds: int) -> None:
        cases = self._cases[TRAINING] + self._cases[VALIDATION]
        patients = sort_by_hash({case.patient for case in cases})
        if len(patients) < folds:
            raise MedsegError(f"{folds} folds need as many patients, but there are {len(patients)}; lower folds")
        held_out = set(patients[fold::folds])
        self._cases[TRAINING] = [case for case in cases if case.patient not in held_out]
        self._cases[VALIDATION] = [case for case in cases if case.patient in held_out]

    def cases(self, subset: str, required: bool = False) -> list[Case]:
        """Return the cases of one subset.

        Args:
            subset: "training", "validation", "test", "challenge" or "all".
            required: whether to reject data that has only cases of other subsets.
        """
        check_choice("subset", subset, (*self._cases, "all"))
        if subset == TRAINING and self._unknown_patient_error:
            raise MedsegError(self._unknown_patient_error)
        selected = [case for name, cases in self._cases.items() if subset in (name, "all") for case in cases]
        others = " and ".join(f"{len(cases)} {name}" for name, cases in self._cases.items() if cases)
        if required and others and not selected:
            raise MedsegError(f"there are no {subset} cases, only {others} cases; set --subset to those, or to all")
        return selected


def _find_cases(data: Path, layout: LayoutName, label_ending: str, patient_pattern: str | None) -> list[Case]:
    naming = get_layout(layout)
    is_slide = select_pipeline_kind(layout).is_streamed
    if is_slide and (detect_json_format(data) or not is_manifest(data)):
        return find_labelled_slides(data, patient_pattern)
    if isinstance(naming, CustomLayout) or is_manifest(data):
        return find_custom_cases(data, naming, patient_pattern)
    return find_labelled(data, label_ending, layout=layout, patient_pattern=patient_pattern)


def _to_names(value: Any) -> list[str]:
    """A command line gives one name as a string, and 7 as a number."""
    return [str(name) for name in (value if isinstance(value, list | tuple) else [value]) if name not in (None, "")]


def _describe_unknown_patient(subset: str, name: str, cases: Sequence[Case]) -> str:
    patients = sorted({case.patient for case in cases})
    example = (get_close_matches(name, patients, 1) or patients)[0]
    return (
        f"{subset}_patients must list patients of the data, such as {example!r}, got {name!r}; correct or remove that "
        "name, so that no held-out patient is trained on"
    )


def _draw_subset(patient: str, fraction: float) -> str:
    position = hash_to_fraction(patient)
    return TEST if position < fraction else VALIDATION if position < 2 * fraction else TRAINING


def _read_split_file(
    file: Path, root: Path | None, layout: Layout, labels: Sequence[str], patient_pattern: str | None
) -> list[Case]:
    """Return the listed cases. Those of a patient that the list states are all in one subset."""
    manifest = read_manifest(file, root.parent if root and root.is_file() else root)
    entries = [entry for entry in manifest.entries if entry.label]
    if not entries or not all(entry.image for entry in entries):
        raise MedsegError(f'{file}: lists no labelled cases with their scans under "training", "validation" or "test"')
    _check_label_names(file, manifest.declaration.names, labels)
    private_paths = find_listed_private_paths(entries)
    subsets: dict[Path, str] = {}
    with private_paths.redact_errors():
        for entry in entries:
            if missing := [path for path in list_case_paths(entry) if not path.exists()]:
                raise MedsegError(f"{describe_missing_file(file, missing[0])}, or give --dataset_dir")
            scan = to_paths(entry["image"])[0]
            location = scan.parent.resolve() / layout.get_scan_case(scan)
            subset = entry.subset or TRAINING
            if location in subsets:
                raise MedsegError(
                    f"{file}: lists {scan} under {subsets[location]} and again under {subset}; remove one"
                )
            subsets[location] = subset
    stated = group_subsets_by_patient(assign_patients((entry for entry in entries if entry.patient), layout))
    stated = {normalize_patient(patient): subset for patient, subset in stated.items()}
    cases = [
        replace(
            case,
            subset=stated.get(normalize_patient(case.patient), case.subset),
            private=private_paths.is_private(to_paths(case["image"])[0]),
        )
        for case in assign_names(entries, list(subsets), layout)
    ]
    return hide_private_names(assign_patients(cases, layout, patient_pattern), layout)


def _check_label_names(file: Path, listed: Mapping[int, str], labels: Sequence[str]) -> None:
    """The Decathlon's brain tumours, for example, have the labels of BraTS in another order."""
    keys = [normalize_name(label) for label in labels]
    for value, name in listed.items():
        if is_structure_name(name) and (key := normalize_name(name)) in keys and keys.index(key) != value:
            raise MedsegError(
                f"{file}: has {name} as label {value}, where this bundle has {keys.index(key)}; describe that "
                "numbering in label_schemes, and set label_scheme to it"
            )
