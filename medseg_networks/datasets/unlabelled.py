"""Selecting the unlabelled scans that training may use."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.dicom_cases import get_series_patient
from medseg_networks.datasets.discovery import Discovery
from medseg_networks.datasets.layouts import LayoutName, get_layout
from medseg_networks.datasets.patients import assign_patients, make_patient_pseudonym, normalize_patient
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import to_paths

logger = logging.getLogger(__name__)


def _expand_names(names: Iterable[object]) -> set[str]:
    """Return the normalised names and their pseudonyms, which stand for the patients of DICOM and private cases."""
    texts = [str(name) for name in names if name]
    return {*map(normalize_patient, texts), *map(make_patient_pseudonym, texts)}


def _add_dicom_patient(case: Case) -> Case:
    return replace(case, patient=get_series_patient(case.image)) if isinstance(case.image, Series) else case


def _get_directory(image: Any) -> Path:
    path = image.frames[0].file.full_path if isinstance(image, Series) else to_paths(image)[0]
    return Path(os.path.abspath(path)).parent


def select_unlabelled_cases(
    discovery: Discovery,
    layout: LayoutName,
    held_out_cases: Sequence[Mapping[str, Any]] = (),
    held_out_patients: Sequence[object] | str = (),
    patient_pattern: str | None = None,
) -> list[Case]:
    """Remove the scans of held-out patients from unlabelled scans, by DICOM patient ID, file name and directory.

    Args:
        discovery: the result of `find_images` or `find_slides`.
        layout: how the files are named.
        held_out_cases: the validation and test cases.
        held_out_patients: the names of further patients, such as test patients without a labelled scan.
        patient_pattern: as for `Split`.

    Returns:
        The remaining cases, each with its "patient".
    """
    for problem in (*discovery.skipped, *discovery.failed):
        logger.warning("not used as an unlabelled scan: %s", problem)
    cases = assign_patients(map(_add_dicom_patient, discovery.cases), get_layout(layout), patient_pattern)
    listed = held_out_patients if isinstance(held_out_patients, list | tuple) else [held_out_patients]
    held_out = _expand_names([*listed, *(case.get("patient") for case in held_out_cases)])
    directories = [_get_directory(case.image) for case in cases]
    root = Path(os.path.commonpath(directories)).parent if cases else Path()
    selected = [
        case
        for case, directory in zip(cases, directories, strict=True)
        if held_out.isdisjoint(
            _expand_names([case.patient, *Path(case.name).parts, *directory.relative_to(root).parts])
        )
    ]
    if len(selected) < len(cases):
        logger.info(
            "%d unlabelled scans are left out, as they are named after held-out patients", len(cases) - len(selected)
        )
    return selected
