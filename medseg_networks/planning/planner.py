"""The training settings that follow from a data set's summary, each with its reason."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil, prod
from typing import Any

import numpy as np

from medseg_networks.datasets.kinds import IMAGE_KIND, SLIDE_KIND, VOLUME_KIND
from medseg_networks.datasets.layouts import get_layout
from medseg_networks.datasets.patients import sort_by_hash
from medseg_networks.datasets.subsets import TEST, VALIDATION, group_subsets_by_patient
from medseg_networks.inference.components import MIN_COMPONENT_FRACTION
from medseg_networks.io.volume import ANY_ORIENTATION
from medseg_networks.planning.dataset_summary import DatasetSummary

SLICE_WIDTH_IN_WINDOWS = 1.6  # A window must cover most of a slice, as the networks have no context beyond it.
MIN_STRUCTURE_PIXELS = 8
OBJECT_FRACTION_OF_WINDOW = 50 / 160
BATCH_PIXELS = 16 * 160**2
MIN_PATIENTS_FOR_TEST = 30
MIN_CASES_FOR_MIN_PIECE = 30
MAX_VALUE_LENGTH = 22
MAX_ANISOTROPY = 2.5  # the slice spacing, in pixel sizes, up to which neighbouring slices are useful
SLAB_DEPTH = 16
SLABS_PER_BATCH = 4
MAX_CPU_WINDOW = 160

Settings = Mapping[str, Any]


@dataclass
class Plan:
    """Top-level options of the configs, and the reason for each, by name."""

    values: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def set_option(self, name: str, value: Any, reason: str) -> None:
        """Record the `value` of the option `name`."""
        self.values[name] = value
        self.reasons[name] = reason

    def format_table(self) -> str:
        """Return a line for each option."""
        lines = []
        for name, value in self.values.items():
            is_long_list = name.endswith("_patients") and len(str(value)) > MAX_VALUE_LENGTH
            text = f"{len(value)} patients" if is_long_list else str(value)
            lines.append(f"{name:<20} {text:<{MAX_VALUE_LENGTH}} {self.reasons[name]}")
        return "\n".join(lines)


def _round_to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def _reuse_spacing(plan: Plan, spacing: float, source: Settings) -> bool:
    """Keep the spacing of the starting weights if it is within a factor of 2, and return whether it is."""
    if not source.get("spacing") or not source["spacing"] / 2 <= spacing <= source["spacing"] * 2:
        return False
    plan.set_option(
        "spacing", source["spacing"], f"that of the starting weights; the data alone would give {spacing:.3g}"
    )
    return True


def _plan_geometry(summary: DatasetSummary, plan: Plan, max_window: int, source: Settings) -> None:
    entries = summary.statistics
    is_image = summary.kind.spatial_dims == 2
    median_spacing = float(np.median([min(entry.spacing[1:]) for entry in entries]))
    extent: np.ndarray = np.median([np.multiply(entry.shape[1:], entry.spacing[1:]) for entry in entries], axis=0)
    widths = ([entry.widths[index] for entry in entries if index in entry.widths] for index in summary.labels)
    narrowest = min((float(np.median(by_case)) for by_case in widths if by_case), default=np.inf)
    coverage_spacing = extent.max() / (SLICE_WIDTH_IN_WINDOWS * max_window)
    detail_spacing = narrowest / MIN_STRUCTURE_PIXELS
    spacing = max(median_spacing, min(coverage_spacing, detail_spacing))
    if is_image and (get_layout(summary.layout).dicom or median_spacing < extent.max() / max_window <= detail_spacing):
        plan.set_option("spacing", None, "each image is resized to the window")
        plan.set_option("roi_size", [max_window, max_window], "the largest window of this network size")
        return
    if not _reuse_spacing(plan, spacing, source):
        reason = "the scans' median pixel size"
        if spacing != median_spacing:
            is_for_coverage = coverage_spacing < detail_spacing
            goal = "so that a window covers most of a slice" if is_for_coverage else "as the narrowest structure allows"
            reason = f"coarser than the median {median_spacing:.3g} {'pixels' if is_image else 'mm'}, {goal}"
        plan.set_option("spacing", _round_to_three_digits(spacing), reason)
    sides = extent / plan.values["spacing"]
    plan.set_option(
        "roi_size",
        [min(max_window, max(32, 16 * ceil(side / 16))) for side in sides],
        f"the median slice has {sides[0]:.0f}×{sides[1]:.0f} such pixels; at most {max_window}",
    )


def _plan_slabs(plan: Plan, slice_spacing: float | None, reason: str) -> None:
    plan.set_option("slice_spacing", slice_spacing, f"3D: {reason}")
    window_reason = f"slabs of {SLAB_DEPTH} slices; {plan.reasons['roi_size']}"
    plan.set_option("roi_size", [SLAB_DEPTH, *plan.values["roi_size"]], window_reason)


def _plan_context(summary: DatasetSummary, plan: Plan, max_window: int, source: Settings) -> None:
    """Choose between single slices, neighbouring slices as channels, and slabs."""
    entries = summary.statistics
    stored_spacing = float(np.median([entry.spacing[0] for entry in entries]))
    pixel_size = plan.values["spacing"]
    step = _round_to_three_digits(stored_spacing * max(1, round(pixel_size / stored_spacing)))
    slice_count = np.median([entry.shape[0] * entry.spacing[0] for entry in entries]) / step
    distance = f"slices are {stored_spacing:.3g} mm apart"
    if min(entry.shape[0] for entry in entries) == 1:
        plan.set_option("slice_spacing", None, "2D: some scans have a single slice")
    elif len(source.get("roi_size", ())) == 3:
        _plan_slabs(
            plan, source["slice_spacing"] if pixel_size == source["spacing"] else step, "as the starting weights"
        )
    elif source.get("context") and pixel_size == source["spacing"]:
        plan.set_option("context", source["context"], "2D with neighbouring slices, as the starting weights")
    elif stored_spacing > MAX_ANISOTROPY * pixel_size:
        plan.set_option("slice_spacing", None, f"2D: {distance}, too far for context at pixels of {pixel_size:.3g} mm")
    elif max_window > MAX_CPU_WINDOW and slice_count >= SLAB_DEPTH:
        _plan_slabs(plan, step, f"{distance}, and a network of this size is trained on a GPU")
    else:
        multiples = (1,) if get_layout(summary.layout).sequences else (1, 2)
        cause = "a CPU learns faster than from slabs" if slice_count >= SLAB_DEPTH else "scans are too short for slabs"
        reason = f"2D with neighbours as channels: {distance}, and {cause}"
        plan.set_option("context", [_round_to_three_digits(step * multiple) for multiple in multiples], reason)


def _plan_intensities(summary: DatasetSummary, plan: Plan, source: Settings) -> None:
    source_range = source.get("intensity_range")
    if summary.modality != "CT":
        reason = "percentiles of each scan, as its values have no fixed scale"
        plan.set_option("intensity_range", source_range or [0.5, 99.8], reason)
        return
    # A case whose label is a few stray voxels has no widths.
    entries = [entry for entry in summary.statistics if entry.widths] or summary.statistics
    values: np.ndarray = np.concatenate([entry.foreground_values for entry in entries])
    if source_range and np.mean((values >= source_range[0]) & (values <= source_range[1])) > 0.8:
        plan.set_option("intensity_range", source_range, "the HU of the starting weights, which cover the labels")
        return
    low, high = np.percentile(values, (0.5, 99.5))
    margin = max(0.1 * (high - low), (200 - high + low) / 2)
    plan.set_option(
        "intensity_range", [round(low - margin), round(high + margin)], "HU around 99 % of the labelled voxels"
    )


def _plan_mirroring(summary: DatasetSummary, plan: Plan) -> None:
    for index, name in summary.labels.items():
        offsets = np.array([entry.offsets[index] for entry in summary.statistics if index in entry.offsets])
        if len(offsets) and max(np.mean(offsets > 0.03), np.mean(offsets < -0.03)) > 0.9:
            plan.set_option("mirror", False, f"{name} is always on the same side")
            return
    plan.set_option("mirror", True, "no structure is always on the same side")


def _plan_component_removal(summary: DatasetSummary, plan: Plan) -> None:
    complete = [entry for entry in summary.statistics if entry.counts and not entry.ignored_count]
    if len(complete) < MIN_CASES_FOR_MIN_PIECE:
        reason = f"under {MIN_CASES_FOR_MIN_PIECE} complete labels cannot show that small components are always wrong"
        plan.set_option("min_piece", 0.0, reason)
    elif count := sum(entry.has_small_components for entry in complete):
        plan.set_option("min_piece", 0.0, f"all components are kept, as {count} label(s) have small ones")
    else:
        reason = "no label has small components, so those under this fraction of the largest are removed"
        plan.set_option("min_piece", MIN_COMPONENT_FRACTION, reason)


def _plan_slices(summary: DatasetSummary, plan: Plan, max_window: int, source: Settings) -> None:
    """Plan what volumes and 2D images have in common."""
    if sum(entry.has_thick_slices for entry in summary.statistics) >= len(summary.statistics) / 2:
        plan.set_option("plane", "acquired", "the scans are stacks of acquired slices")
    else:
        plan.set_option("plane", "axial", "the voxels are nearly isotropic")
    _plan_geometry(summary, plan, max_window, source)
    _plan_intensities(summary, plan, source)
    _plan_mirroring(summary, plan)
    _plan_component_removal(summary, plan)


def _plan_volumes(summary: DatasetSummary, plan: Plan, max_window: int, source: Settings) -> None:
    _plan_slices(summary, plan, max_window, source)
    _plan_context(summary, plan, max_window, source)
    if not all(entry.oriented for entry in summary.statistics):
        plan.set_option("orientation", ANY_ORIENTATION, "some scans state none, so their stored axes are used")


def _collect_object_areas(summary: DatasetSummary) -> list[float]:
    """Return the areas in µm² of the slides' objects without specks, and without those on a border if others exist."""
    limit = summary.compute_speck_limit()
    inside = []
    on_border = []
    for entry in summary.statistics:
        inside += [area * prod(entry.spacing[1:]) for area in entry.object_areas if area > limit]
        on_border += [area * prod(entry.spacing[1:]) for area in entry.border_object_areas if area > limit]
    return inside or on_border


def _plan_slides(summary: DatasetSummary, plan: Plan, max_window: int, source: Settings) -> None:
    areas = _collect_object_areas(summary)
    diameter = 2 * (float(np.median(areas)) / np.pi) ** 0.5
    median_spacing = float(np.median([entry.spacing[2] for entry in summary.statistics]))
    short_side = float(np.median([min(entry.shape[1:]) * entry.spacing[2] for entry in summary.statistics]))
    window_side = min(diameter / OBJECT_FRACTION_OF_WINDOW, short_side)
    spacing = _round_to_three_digits(max(median_spacing, window_side / max_window))
    if not _reuse_spacing(plan, spacing, source):
        reason = f"µm; the median object is {diameter:.0f} µm across, and should fill a third of a window"
        plan.set_option("spacing", spacing, reason)
    plan.set_option("roi_size", [max_window, max_window], "the largest window of this network size")
    min_area = _round_to_three_digits(float(np.percentile(areas, 1)) / 2)
    plan.set_option("min_area", min_area, "µm²; half of the labelled objects' first percentile")
    plan.set_option("mirror", True, "a tissue section has no left and right")
    plan.set_option("rotation_degrees", 180.0, "a tissue section has no fixed orientation")


def _find_required_patients(summary: DatasetSummary) -> set[str]:
    """Return the patients that must be trained on: those with a duplicated scan, and a structure's only patient."""
    required = set(summary.duplicated_patients)
    for index in summary.labels:
        patients = {entry.case.patient for entry in summary.statistics if index in entry.counts}
        required |= patients if len(patients) == 1 else set()
    return required


def _plan_split(summary: DatasetSummary, plan: Plan) -> None:
    cases = [entry.case for entry in summary.statistics]
    subsets = group_subsets_by_patient(cases)
    stated = {subset: sorted(p for p in subsets if subsets[p] == subset) for subset in (VALIDATION, TEST)}
    remaining = summary.patients.difference(*stated.values())
    candidates = sort_by_hash(remaining - _find_required_patients(summary))
    is_large = len(remaining) >= MIN_PATIENTS_FOR_TEST
    count = min(len(remaining) - 1, round(len(remaining) / 10) if is_large else max(1, round(len(remaining) / 5)))
    drawn = {VALIDATION: candidates[: max(0, count)], TEST: candidates[count : 2 * count] if is_large else []}
    reasons = {
        VALIDATION: "drawn by patient; they select the best epoch"
        if drawn[VALIDATION]
        else "there are too few patients",
        TEST: "never seen in training" if drawn[TEST] else f"none are held out below {MIN_PATIENTS_FOR_TEST} patients",
    }
    plan.set_option(
        "patient_pattern", summary.patient_pattern, f"{cases[-1].name} is of the patient {cases[-1].patient}"
    )
    for subset, patients in stated.items():
        reason = "as the data states" if patients else reasons[subset]
        plan.set_option(f"{subset}_patients", patients or sorted(drawn[subset]), reason)


PLANNERS = {VOLUME_KIND: _plan_volumes, IMAGE_KIND: _plan_slices, SLIDE_KIND: _plan_slides}


def plan_training(summary: DatasetSummary, max_window: int, source: Settings) -> Plan:
    """Choose the settings for a data set.

    Args:
        summary: the data set's summary, without errors.
        max_window: the largest side of a window, in pixels.
        source: the options of the starting weights, if they are for the same kind of data.

    Returns:
        The options with their reasons.
    """
    plan = Plan()
    PLANNERS[summary.kind](summary, plan, max_window, source)
    if len(plan.values["roi_size"]) == 3:
        plan.set_option("batch_size", SLABS_PER_BATCH, "slabs")
    else:
        batch_size = int(np.clip(BATCH_PIXELS // prod(plan.values["roi_size"]), 16, 32))
        plan.set_option("batch_size", batch_size, "larger for small windows")
    _plan_split(summary, plan)
    return plan
