"""Reading all of a user's cases: what kind they are, what their labels are, and everything that is wrong with them."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.custom import (
    derive_case_names,
    discover_dataset,
    get_dataset_directory,
    is_case_list,
    name_cases,
)
from medseg_networks.datasets.inventory import PAIRING_HINT, DiscoveredDataset
from medseg_networks.datasets.kinds import ULTRASOUND
from medseg_networks.datasets.layouts import get_layout
from medseg_networks.datasets.patients import infer_patient_pattern
from medseg_networks.datasets.scans import ANY_MODALITY
from medseg_networks.datasets.slides import discover_labelled_slides
from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io.annotations.slices import ALL_SLICES, NONEMPTY_SLICES
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.annotations.survey import MAX_READ_THREADS, survey_labels
from medseg_networks.io.diagnostics import capture_log_messages
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.slides.opening import check_mpp
from medseg_networks.planning.dataset_summary import DatasetSummary
from medseg_networks.planning.detection import contains_slides, infer_layout
from medseg_networks.planning.diagnostics import abbreviate_list, diagnose_dataset
from medseg_networks.planning.statistics import CaseStatistics, measure_slide, measure_volume
from medseg_networks.transforms import loading
from medseg_networks.transforms.labels import LoadLabeld
from medseg_networks.utils.resources import get_cpu_count

FAT_HU = -50


def _select_modality(summary: DatasetSummary) -> None:
    """A CT states its modality, has air or, if it is cropped, at least has fat."""
    layout = get_layout(summary.layout)
    if summary.kind.spatial_dims == 2:
        summary.modality = ULTRASOUND if layout.dicom else ANY_MODALITY
        return
    errors = [entry.modality_errors for entry in summary.statistics]
    ct_count = sum(
        "MR" in entry.modality_errors or ("CT" not in entry.modality_errors and entry.intensities[0] < FAT_HU)
        for entry in summary.statistics
    )
    summary.modality = "MR" if ct_count <= len(errors) / 2 else ANY_MODALITY if layout.sequences else "CT"
    summary.errors += [by_modality[summary.modality] for by_modality in errors if summary.modality in by_modality]


def _merge_repeated_notes(notes: Sequence[str]) -> list[str]:
    """Return one line for each text that follows "<file>: " in `notes`."""
    files_by_text = defaultdict(list)
    for file, _, text in (note.partition(": ") for note in notes):
        files_by_text[text].append(file)
    return [f"{abbreviate_list(files)}: {text}" for text, files in files_by_text.items()]


def _measure_cases(summary: DatasetSummary, cases: Sequence[Case], measure: Callable[[Case], CaseStatistics]) -> None:
    def measure_quietly(case: Case) -> CaseStatistics:
        with capture_log_messages(loading.__name__):  # The repairs are listed with the other warnings.
            return measure(case)

    with ThreadPoolExecutor(min(MAX_READ_THREADS, get_cpu_count())) as pool:
        results = list(tqdm(pool.map(measure_quietly, cases), "reading", len(cases), False, unit="case", disable=None))
    summary.errors += dict.fromkeys(error for entry in results for error in entry.errors)
    summary.warnings += _merge_repeated_notes([note for entry in results for note in entry.notes])
    summary.statistics = [entry for entry in results if not entry.errors]


def _measure_volumes(summary: DatasetSummary, cases: Sequence[Case], labelled_slices: str) -> None:
    layout = get_layout(summary.layout)
    definition = summary.definition
    measure = partial(
        measure_volume,
        load_image=loading.LoadImageVolumed("image", summary.layout, summary.sequence_order),
        load_label=LoadLabeld(
            "label", definition.labels, definition.schemes, definition.scheme, labelled_slices=labelled_slices
        ),
        channels=3 if layout.colour else max(1, len(layout.sequences)),
        spatial_dims=summary.kind.spatial_dims,
    )
    _measure_cases(summary, cases, measure)
    _select_modality(summary)


def _name_cases(summary: DatasetSummary, dataset: DiscoveredDataset, show_paths: bool) -> list[Case]:
    layout = get_layout(summary.layout)
    names = derive_case_names(dataset, layout)
    summary.patient_pattern = infer_patient_pattern(names, any(case.private for case in dataset.cases))
    cases = name_cases(dataset, layout, summary.patient_pattern)
    if show_paths:
        return [replace(case, name=name, private=False) for case, name in zip(cases, names, strict=True)]
    return cases


def _inspect_cases(
    summary: DatasetSummary,
    dataset: DiscoveredDataset,
    cases: Sequence[Case],
    names: Sequence[str],
    mpp: Any,
    labelled_slices: str,
) -> None:
    sources = [LabelSource.from_case(case) for case in cases]
    summary.definition = survey_labels(sources, names, dataset.manifest.declaration, summary.kind.is_streamed)
    summary.errors += [f"{summary.data}: {error}" for error in summary.definition.errors]
    summary.warnings += summary.definition.warnings
    if summary.definition.errors:
        return
    if summary.kind.is_streamed:
        reader = summary.definition.create_reader()
        _measure_cases(summary, cases, partial(measure_slide, reader=reader, mpp=mpp))
    else:
        _measure_volumes(summary, cases, labelled_slices)
    diagnose_dataset(summary)


def _describe_unused(dataset: DiscoveredDataset, root: Path) -> Iterator[str]:
    for reason, files in dataset.unused.items():
        names = [os.path.relpath(file, root) for file in files if not dataset.private_paths.is_private(file)]
        yield f"{len(files)} file(s), {reason}" + (f": {abbreviate_list(names)}" if names else "")
    if dataset.manifest.unused_columns:
        yield f"the column(s) {', '.join(dataset.manifest.unused_columns)}"


def inspect_dataset(
    data: Path, names: Sequence[str] = (), mpp: Any = None, labelled_slices: str = ALL_SLICES, show_paths: bool = False
) -> DatasetSummary:
    """Read every labelled case as training will.

    Args:
        data: a directory, a list of cases or a COCO file.
        names: the structures to use or, if the labels have only values, the names of those but 0 in ascending order.
        mpp: the µm per pixel, which makes 2D images tiles of slides.
        labelled_slices: "all", or "nonempty" if only the slices that contain a structure are labelled.
        show_paths: whether messages show the paths in a DICOM export, which may name patients.

    Returns:
        The measurements, and every problem.
    """
    check_mpp(mpp)
    check_choice("--labelled-slices", labelled_slices, (ALL_SLICES, NONEMPTY_SLICES))
    data = Path(os.path.abspath(data))
    root = get_dataset_directory(data)
    dataset = discover_dataset(data)
    is_slide = mpp is not None or contains_slides(root, dataset)
    if is_slide and not is_case_list(data):
        dataset = discover_labelled_slides(root)
    if show_paths:
        dataset.private_paths = PrivatePaths()
    summary = DatasetSummary(data, errors=dataset.errors, warnings=dataset.warnings)
    summary.unused = list(_describe_unused(dataset, root))
    try:
        if not dataset.cases:
            raise MedsegError(f"{data}: holds no scan with a label; {PAIRING_HINT}")
        if not is_slide:
            with capture_log_messages(loading.__name__):
                summary.layout, summary.sequence_order = infer_layout(dataset, is_case_list(data))
        cases = _name_cases(summary, dataset, show_paths)
        _inspect_cases(summary, dataset, cases, names, mpp, labelled_slices)
    except MedsegError as error:
        summary.errors.append(str(error))
    summary.errors = list(map(dataset.private_paths.redact, summary.errors))
    summary.warnings = list(map(dataset.private_paths.redact, summary.warnings))
    return summary
