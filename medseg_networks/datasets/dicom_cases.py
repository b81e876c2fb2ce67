"""Training cases from DICOM series, and their SEG and RTSTRUCT files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.inventory import DiscoveredDataset
from medseg_networks.datasets.patients import make_patient_pseudonym
from medseg_networks.datasets.scans import to_entry
from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.source import open_dicom_labels
from medseg_networks.io.dicom.discovery import DicomInventory, discover_series
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import get_format, iter_files, to_paths


def get_series_patient(series: Series) -> str:
    """Return the pseudonym of the series' patient ID, or "" if it has none."""
    return make_patient_pseudonym(patient_id) if (patient_id := series.first.study.patient_id) else ""


def _create_series_cases(scans: Sequence[Series]) -> list[Case]:
    """A series is given by its directory or zip, unless another series is in that too."""
    series_counts = Counter(path for scan in scans for path in (scan.first.file.path, *scan.first.file.path.parents))
    cases = []
    for scan in scans:
        files = sorted({frame.file.path for frame in scan.frames})
        location = files[0] if len(files) == 1 else scan.directory
        image = to_entry(files if series_counts[location] > 1 else [location])
        cases.append(Case(image=image, patient=get_series_patient(scan), series=scan.name))
    return cases


def _find_annotated_scan(file: Path, scans: Sequence[Series]) -> int | None:
    """Return the index of the series that `file` references or, if it references none, of the only one beside it."""
    if uids := open_dicom_labels(file).series_uids:
        return next((index for index, scan in enumerate(scans) if uids & {frame.series for frame in scan.frames}), None)
    nearby = [index for index, scan in enumerate(scans) if scan.directory.is_relative_to(file.parent)]
    return nearby[0] if len(nearby) == 1 else None


def add_annotated_series(dataset: DiscoveredDataset, inventory: DicomInventory) -> list[Case]:
    """Add a case for each series that has SEG or RTSTRUCT files, and return the other series as cases."""
    labels: list[list[Path]] = [[] for _ in inventory.scans]
    annotations = sorted(file for files in inventory.annotations.values() for file in files)
    for file in annotations:
        try:
            if (index := _find_annotated_scan(file, inventory.scans)) is None:
                dataset.warn_about_file(file, "the series that it labels is not here, so it is left out")
            else:
                labels[index].append(file)
        except MedsegError as error:
            dataset.errors.append(str(error))
    dataset.warnings += map(str, inventory.failed)
    scan_files = {frame.file.path for scan in inventory.scans for frame in scan.frames}
    dataset.accounted.update(scan_files, annotations, (entry.path for entry in inventory.failed if entry.path))
    dataset.mark_unused("DICOM that is no usable scan", sorted(inventory.used - dataset.accounted))
    cases = _create_series_cases(inventory.scans)
    dataset.cases += [replace(case, label=to_entry(files)) for case, files in zip(cases, labels, strict=True) if files]
    return [case for case, files in zip(cases, labels, strict=True) if not files]


def identify_listed_series(cases: Sequence[Case]) -> list[Case]:
    """Give the listed DICOM scans their series, and their patients unless the list states them."""
    cases = list(cases)
    first_paths = {to_paths(case["image"])[0]: index for index, case in enumerate(cases)}
    indices = {path: index for path, index in first_paths.items() if not get_format(path)}
    files = (file for path in indices for file in (iter_files(path) if path.is_dir() else [path]))
    for series in discover_series(files).scans:
        file = series.first.file.path
        index = next(indices[path] for path in (file, *file.parents) if path in indices)
        cases[index] = replace(
            cases[index], series=series.name, patient=cases[index].patient or get_series_patient(series)
        )
    return cases
