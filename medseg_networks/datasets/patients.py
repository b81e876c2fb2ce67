"""Grouping cases by patient, and replacing names that may identify one."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.layouts import Layout
from medseg_networks.datasets.matching import find_common_prefix
from medseg_networks.errors import MedsegError

NUMBERED_PATIENT = r"\D*\d[^_\-/]*"  # up to the end of the first part of a name that has a digit


def normalize_patient(name: object) -> str:
    """Return a key that ignores letter case, surrounding spaces and the Unicode form."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def _hash_name(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="surrogateescape")).digest()


def make_patient_pseudonym(name: str) -> str:
    """Return the 10 hexadecimal digits that stand for a DICOM patient ID or for a patient's directory."""
    return _hash_name(name).hex()[:10]


def hash_to_fraction(patient: str) -> float:
    """Return a pseudo-random number from 0 to below 1 that is the same on every machine."""
    return int.from_bytes(_hash_name(patient)[:4]) / 2**32


def sort_by_hash(patients: Iterable[str]) -> list[str]:
    """Return `patients` in a pseudo-random order that is the same on every machine."""
    return sorted(patients, key=lambda patient: (hash_to_fraction(patient), patient))


def infer_patient_pattern(names: Sequence[str], is_private: bool = False) -> str:
    """Return a `patient_pattern` for cases of these `names`. A digit in a common prefix, as in `Task04_1`, is skipped.

    If the names are private, the pattern has only the prefix's length.
    """
    prefix = find_common_prefix(names)
    if not re.search(r"\d", prefix):
        return NUMBERED_PATIENT
    return (f".{{{len(prefix)}}}" if is_private else re.escape(prefix)) + NUMBERED_PATIENT


def _derive_patient(case: Case, layout: Layout, pattern: str | None) -> str:
    if not pattern:
        return layout.get_patient(Path(case.name).name)
    try:
        match = re.match(pattern, case.name)
    except re.error as error:
        raise MedsegError(f"patient_pattern must be a regular expression, got {pattern!r} ({error})") from error
    return match[0] if match and match[0] else case.name


def assign_patients(cases: Iterable[Case], layout: Layout, pattern: str | None = None) -> list[Case]:
    """Give each case its patient, in one spelling for each patient.

    Args:
        cases: a case that has a patient keeps it.
        layout: derives the patient from a case's name, unless there is a `pattern`.
        pattern: a regular expression for the start of a name that is its patient. A name that does not match is one.

    Returns:
        The cases. A patient that is derived from the name of a private case is a pseudonym.
    """
    spellings: dict[str, str] = {}
    assigned = []
    for case in cases:
        patient = case.patient or _derive_patient(case, layout, pattern)
        patient = spellings.setdefault(normalize_patient(patient), patient)
        is_identifying = case.private and not case.patient
        assigned.append(replace(case, patient=make_patient_pseudonym(patient) if is_identifying else patient))
    return assigned
