"""Ventricular volumes, ejection fractions and myocardial mass, where a short-axis stack supports them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from medseg_networks.results.records import Record, Row

LEFT_VENTRICLE = "left ventricle"
RIGHT_VENTRICLE = "right ventricle"
MYOCARDIUM = "myocardium"
CARDIAC_STRUCTURES = {LEFT_VENTRICLE, RIGHT_VENTRICLE, MYOCARDIUM}
MYOCARDIUM_G_PER_ML = 1.05
PHASE_IN_NAME = re.compile(r"(.+)[_-](frame\d+|ED|ES)", re.IGNORECASE)

# The limits admit the end-diastolic reference labels of all 100 ACDC training patients.
MIN_SLICE_COUNT = 4
MAX_SLICE_SPACING_MM = 15.0
MAX_APICAL_AREA_FRACTION = 0.6
MIN_OPEN_LENGTH_MM = 49.0  # for a ventricle that is still wide in the first or last slice


def find_coverage_fault(cavity: np.ndarray, slice_spacing: float) -> str:
    """Return why a stack does not support cardiac function, or "" if it does.

    Args:
        cavity: the left ventricle at end-diastole, bool (slices, rows, columns).
        slice_spacing: the distance between slices in mm.
    """
    areas = cavity.sum((1, 2))
    found = np.flatnonzero(areas)
    if slice_spacing > MAX_SLICE_SPACING_MM:
        return f"the slices are {slice_spacing:.3g} mm apart"
    if len(found) < MIN_SLICE_COUNT:
        return f"the left ventricle is in only {len(found)} slices"
    if len(found) <= found[-1] - found[0]:
        return "the left ventricle is missing from a slice between its base and its apex"
    if cavity[:, [0, -1]].any() or cavity[:, :, [0, -1]].any():
        return "the left ventricle extends beyond the field of view"
    apical_fraction, basal_fraction = np.sort(areas[[0, -1]]) / areas.max()
    if apical_fraction > MAX_APICAL_AREA_FRACTION:
        return "the stack ends before the apex"
    if basal_fraction > MAX_APICAL_AREA_FRACTION and len(found) * slice_spacing < MIN_OPEN_LENGTH_MM:
        return "the stack ends before the base"
    return ""


@dataclass(frozen=True)
class Phase:
    """One frame of a heart: its row for each structure, and the result of `find_coverage_fault`."""

    name: str
    record: Record
    rows: dict[str, Row]
    coverage_fault: str

    def get_volume(self, structure: str) -> float:
        return self.rows[structure]["volume_ml"] or 0.0


@dataclass
class Heart:
    """A cine, or files on one grid whose names differ only in the phase."""

    name: str
    phases: list[Phase] = field(default_factory=list)

    @property
    def end_diastole(self) -> Phase:
        return max(self.phases, key=lambda phase: phase.get_volume(LEFT_VENTRICLE))

    @property
    def end_systole(self) -> Phase:
        return min(self.phases, key=lambda phase: phase.get_volume(LEFT_VENTRICLE))

    @property
    def fault(self) -> str:
        """Why the heart's function cannot be given, or "" if it can."""
        if not self.end_systole.get_volume(LEFT_VENTRICLE):
            return f"no left ventricle was found in {self.end_systole.name}"
        return self.end_diastole.coverage_fault

    def compute_function(self) -> Row:
        """Return the heart's row of cardiac.csv."""
        diastole = self.end_diastole
        systole = self.end_systole
        row: Row = {"case": self.name, "end_diastole": diastole.name, "end_systole": systole.name}
        for prefix, ventricle in (("lv", LEFT_VENTRICLE), ("rv", RIGHT_VENTRICLE)):
            edv = diastole.get_volume(ventricle)
            esv = systole.get_volume(ventricle)
            row[f"{prefix}_edv_ml"] = edv or None
            row[f"{prefix}_esv_ml"] = esv or None
            row[f"{prefix}_ef_percent"] = round(100 * (1 - esv / edv), 1) if 0 < esv <= edv else None
        row["myocardial_mass_g"] = round(MYOCARDIUM_G_PER_ML * diastole.get_volume(MYOCARDIUM), 1) or None
        used = [phase.rows[structure] for phase in (diastole, systole) for structure in CARDIAC_STRUCTURES]
        confidences = [size["confidence"] for size in used if size.get("confidence") is not None]
        source = {"bundle": diastole.record["bundle"], "diastolic_case": diastole.record["case"]}
        return row | {"confidence": min(confidences, default=None), **source}


def _iter_phases(record: Record, phase_name: str = "") -> Iterator[Phase]:
    by_frame: dict[int, dict[str, Row]] = defaultdict(dict)
    for row in record["sizes"]:
        if "volume_ml" in row:
            by_frame[row["frame"]][row["structure"]] = row
    faults = record.get("coverage_faults") or [""] * record["frames"]
    for frame, rows in by_frame.items():
        if rows.keys() >= CARDIAC_STRUCTURES:
            yield Phase(phase_name or f"frame {frame}", record, rows, faults[frame - 1])


def _pair_phase_files(records: Sequence[Record]) -> Iterator[Heart]:
    """Group the files of one phase each. Files in different directories are joined only if their stem is unique."""
    by_stem: dict[tuple[str, ...], list[tuple[str, Phase]]] = defaultdict(list)
    for record in records:
        if match := PHASE_IN_NAME.fullmatch(record["case"]):
            key = (PurePosixPath(match[1]).name, record["grid"], record["weights_sha256"])
            by_stem[key] += [(match[1], phase) for phase in _iter_phases(record, match[2])]
    for members in by_stem.values():
        is_unique = len({name for name, _ in members}) == 1
        hearts: dict[object, Heart] = {}
        for name, phase in members:
            files = phase.record["input"].get("files")
            group = Path(files[0]).parent if files and not is_unique else name
            hearts.setdefault(group, Heart(name)).phases.append(phase)
        yield from hearts.values()


def find_hearts(records: Sequence[Record]) -> list[Heart]:
    """Return the hearts with at least two phases among the records of segmented volumes, sorted by name."""
    cines = [record for record in records if record["frames"] > 1 and record["heartbeat"]]
    hearts = [Heart(record["case"], list(_iter_phases(record))) for record in cines]
    hearts += _pair_phase_files([record for record in records if record["frames"] == 1])
    return sorted((heart for heart in hearts if len(heart.phases) > 1), key=lambda heart: heart.name)
