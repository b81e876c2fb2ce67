"""Finding a user's labelled cases in a directory or a list, and naming them."""

import os
from dataclasses import replace
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.dicom_cases import identify_listed_series
from medseg_networks.datasets.directories import discover_directory
from medseg_networks.datasets.inventory import DiscoveredDataset
from medseg_networks.datasets.labelled import hide_private_names
from medseg_networks.datasets.layouts import Layout
from medseg_networks.datasets.manifests import describe_missing_file, is_manifest, read_manifest
from medseg_networks.datasets.matching import strip_role
from medseg_networks.datasets.patients import assign_patients
from medseg_networks.datasets.scans import make_unique_names
from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.json_files import detect_json_format
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.exports import find_private_paths
from medseg_networks.io.formats import get_format, to_paths
from medseg_networks.io.slides.names import SLIDE_SUFFIXES, get_slide_name, has_suffix


def list_case_paths(case: Case) -> list[Path]:
    """Return the files and directories of a case's scan and label."""
    return [path for key in ("image", "label") for path in to_paths(case.get(key, ())) if path.name]


def find_listed_private_paths(cases: list[Case]) -> PrivatePaths:
    """If any listed scan is DICOM or is beside DICOM, all listed paths may name a patient."""
    images = [path for case in cases for path in to_paths(case.get("image", ())) if path.name]
    exports = find_private_paths(images)
    is_private = any(map(exports.is_private, images))
    return PrivatePaths(path for case in cases if is_private for path in list_case_paths(case))


def _discover_listed_cases(file: Path) -> DiscoveredDataset:
    manifest = read_manifest(file)
    dataset = DiscoveredDataset(manifest=manifest, private_paths=find_listed_private_paths(manifest.entries))
    seen = set()
    for number, entry in enumerate(manifest.entries, 1):
        scans = to_paths(entry.get("image", ()))
        if not entry.label:
            dataset.warnings.append(
                f"{file}: {scans[0] if scans else f'entry {number}'} has no label, so it is left out"
            )
        elif not scans or Path() in scans:
            dataset.errors.append(f"{file}: entry {number} lacks a scan; fill it in, or remove the entry")
        elif missing := [path for path in list_case_paths(entry) if not os.path.exists(path)]:
            dataset.errors += [f"{describe_missing_file(file, path)} (entry {number})" for path in missing]
        elif scans[0].resolve() in seen:
            dataset.errors.append(f"{file}: lists {scans[0]} twice; remove one")
        else:
            seen.add(scans[0].resolve())
            dataset.cases.append(entry)
    dataset.cases = identify_listed_series(dataset.cases)
    if 0 < (unstated_count := sum(not case.patient for case in dataset.cases)) < len(dataset.cases):
        dataset.warnings.append(f"{file}: {unstated_count} entries state no patient, so their names are used instead")
    return dataset


def is_case_list(data: Path) -> bool:
    """Return whether `data` is a list of cases, and neither a directory nor a COCO file."""
    return is_manifest(data) and not detect_json_format(data)


def get_dataset_directory(data: Path) -> Path:
    """Return the directory that a COCO file stands for: its own or, if that is `annotations`, the one above."""
    if not detect_json_format(data):
        return data
    return data.parent if strip_role(data.parent.name) else data.parent.parent


def discover_dataset(data: Path) -> DiscoveredDataset:
    """Find the labelled cases of `data`, which is a directory, a list of cases or a COCO file."""
    data = Path(os.path.abspath(data))
    if is_case_list(data):
        dataset = _discover_listed_cases(data)
    else:
        dataset = discover_directory(get_dataset_directory(data), data if data.is_file() else None)
    patients = {case.patient for case in dataset.cases}
    has_one_anonymous_id = len(patients) == 1 and all(case.series for case in dataset.cases)
    is_stated = any(entry.patient for entry in dataset.manifest.entries)
    dataset.cases = [
        replace(
            case,
            patient="" if has_one_anonymous_id and not is_stated else case.patient,
            private=dataset.private_paths.is_private(to_paths(case["image"])[0]),
        )
        for case in dataset.cases
    ]
    return dataset


def _locate_case(case: Case, layout: Layout) -> Path:
    """Return the directory of a case followed by its plain name."""
    first = to_paths(case["image"])[0]
    if get_format(first) or has_suffix(first, SLIDE_SUFFIXES):
        return first.with_name(layout.get_scan_case(first))
    if case.series and isinstance(case.image, list):
        return first.parent.with_name(f"{first.parent.name}_{case.series}")
    return first.with_name(get_slide_name(first)) if strip_role(first.name) else first.parent


def derive_case_names(dataset: DiscoveredDataset, layout: Layout) -> list[str]:
    """Return the unique names that the paths give the cases. They may identify the patients of private cases."""
    with dataset.private_paths.redact_errors():
        return make_unique_names([_locate_case(case, layout) for case in dataset.cases])


def name_cases(dataset: DiscoveredDataset, layout: Layout, patient_pattern: str | None = None) -> list[Case]:
    """Return the cases with their patients, and with the names that `medseg predict` gives their scans."""
    names = derive_case_names(dataset, layout)
    cases = [replace(case, name=name) for case, name in zip(dataset.cases, names, strict=True)]
    return hide_private_names(assign_patients(cases, layout, patient_pattern), layout)


def find_custom_cases(data: Path, layout: Layout, patient_pattern: str | None = None) -> list[Case]:
    """Return `name_cases` of the data set `data`, or raise its first error."""
    dataset = discover_dataset(data)
    if dataset.errors or not dataset.cases:
        problem = dataset.errors[0] if dataset.errors else f"{data}: holds no labelled scans; run medseg check on it"
        raise MedsegError(dataset.private_paths.redact(problem))
    return name_cases(dataset, layout, patient_pattern)
