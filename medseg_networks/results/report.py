"""The cohort report: one offline page that holds every case's numbers, and loads a case's images on demand."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.rendering import GENERATOR_TAG, render_page
from medseg_networks.results.cohort import Cohort, compute_case_confidence
from medseg_networks.results.records import OK, REJECTED, SEGMENTED, Record, Row, format_model, is_slide_record
from medseg_networks.results.store import ResultStore, read_json
from medseg_networks.utils.files import write_file

REPORT_NAMES = ("report.html", "segmentation.html")  # The second is used where the first is an evaluation's.
TITLE_TAG = "<title>Segmentation results</title>"
HEAD_BYTES = 2000
MAX_EMBEDDED_BYTES = 4 * 2**20  # The first cases' images are embedded, so a small report is a single file.
PREVIEW_PREFIX = "addPreview("
MIN_OUTLIER_SAMPLE_SIZE = 10
OUTLIER_IQR_FACTOR = 1.5
MIN_OUTLIER_VALUE = 1e-3  # Smaller values, such as a count of 0, are compared as this one.
VALUE_UNITS = {"count_per_mm2": "per mm²", "volume_ml": "mL", "area_mm2": "mm²", "voxels": "pixels"}
DETAIL_KEYS = ("status", "confidence", "mean_intensity", "std_intensity", "count", "mean_area_um2")


def get_report_path(directory: Path) -> Path:
    """Return the path to write a directory's report to.

    Raises:
        MedsegError: if that would replace a page that this package did not generate.
    """
    for path in (directory / name for name in REPORT_NAMES):
        if not path.exists():
            return path
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES).decode(errors="replace")
        if GENERATOR_TAG not in head:
            break
        if TITLE_TAG in head:
            return path
    raise MedsegError(
        f"{path.name}: exists in the output directory and is not a segmentation report; move it, or use another "
        "output directory"
    )


def write_preview(store: ResultStore, name: str, preview: Row) -> None:
    """Write a case's images as a script, since a page that is opened from a disk can load no other kind of data."""
    text = json.dumps({"case": name, **preview}, separators=(",", ":"))
    write_file(store.get_preview_path(name), f"{PREVIEW_PREFIX}{text})".encode(), durable=False)


def _convert_earlier_preview(store: ResultStore, name: str) -> None:
    """Write the preview script of a case of release 0.5.0 or earlier, whose images have the overlay drawn in."""
    part = read_json(store.get_part_path(name)) or {}
    slices = [{"title": image["title"], "scan": image["url"]} for image in part.get("pictures", ())]
    views = [{"name": "", "start": part.get("start", 0), "slices": slices}] if slices else []
    write_preview(store, name, {"views": views, "legend": part.get("legend", {})})


def find_outliers(values: Sequence[float]) -> np.ndarray:
    """Return which values lie outside the quartiles by over `OUTLIER_IQR_FACTOR` times the interquartile range.

    The scale is logarithmic. On a linear one, the lower limit of most organs' volumes would be below zero.
    """
    array = np.log(np.maximum(values, MIN_OUTLIER_VALUE))
    if len(array) < MIN_OUTLIER_SAMPLE_SIZE:
        return np.zeros(len(array), bool)
    lower, upper = np.percentile(array, (25, 75))
    margin = OUTLIER_IQR_FACTOR * (upper - lower)
    return (array < lower - margin) | (array > upper + margin)


def _describe_structures(record: Record) -> list[Row]:
    """Return a case's structures for the page. A cine is described by its frame with the most foreground."""
    totals: dict[int, int] = defaultdict(int)
    for row in record.get("sizes", ()):
        totals[row.get("frame", 1)] += row.get("voxels", 0)
    frame = max(totals, key=totals.__getitem__, default=1)
    structures = []
    for row in (row for row in record.get("sizes", ()) if row.get("frame", 1) == frame):
        column = next(column for column in VALUE_UNITS if column in row)
        value = row[column] if row.get("voxels", 1) else None
        details = {key: row[key] for key in DETAIL_KEYS if row.get(key) is not None}
        structures.append({"name": row["structure"], "unit": VALUE_UNITS[column], "value": value, **details})
    return structures


def _describe_geometry(record: Record) -> str:
    if is_slide_record(record):
        return f"{record['width']}×{record['height']} pixels of {record['mpp'][1]:.4g} µm"
    size = record["grid"].partition(" from ")[0] if record.get("spacing_mm", True) else record["grid"].split()[0]
    return size + (f", {record['frames']} frames (sizes are those of the largest)" if record["frames"] > 1 else "")


def _describe_case(record: Record, store: ResultStore) -> Row:
    """Return a case for the page. It has no UID and no directory of an input."""
    reason = record.get("reason", "")
    for directory in {Path(file).parent for file in record["input"].get("files", ())}:
        reason = reason.replace(os.path.join(directory, ""), "") if directory.name else reason
    case = {
        "name": record["case"],
        "status": record["status"],
        "reason": reason,
        "flags": record.get("flags", []),
        "repairs": record.get("repairs", []),
        "confidence": compute_case_confidence(record),
        "structures": _describe_structures(record),
    }
    if record["status"] == SEGMENTED:
        script = store.get_preview_path(record["case"]).relative_to(store.directory).as_posix()
        case["script"] = quote(os.fsencode(script))
        case["details"] = " · ".join([_describe_geometry(record), format_model(record), *record["outputs"][:1]])
    return case


def _summarize_columns(cases: Sequence[Row]) -> list[Row]:
    """Mark each structure's outliers, and return the table's columns. Truncated values count in no statistic."""
    by_column: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for case in cases:
        for structure in case["structures"]:
            by_column[structure.pop("name"), structure.pop("unit")].append(structure)
    columns = []
    for index, ((name, unit), structures) in enumerate(by_column.items()):
        for structure in structures:
            structure["column"] = index
        complete = [entry for entry in structures if entry["value"] is not None and entry.get("status", OK) == OK]
        values = [entry["value"] for entry in complete]
        for outlier_index in np.flatnonzero(find_outliers(values)):
            complete[outlier_index]["outlier"] = True
        quartiles = np.percentile(values, (25, 50, 75)).tolist() if values else None
        columns.append({"name": name, "unit": unit, "count": len(values), "quartiles": quartiles})
    return columns


def _get_review_rank(case: Row) -> tuple[int, float]:
    """Order the cases as flagged, rejected, with an outlier, other and skipped, and each group by confidence."""
    has_outlier = any(structure.get("outlier") for structure in case["structures"])
    groups = [bool(case["flags"]), case["status"] == REJECTED, has_outlier, case["status"] == SEGMENTED, True]
    return groups.index(True), 1.0 if case["confidence"] is None else case["confidence"]


def _collect_previews(store: ResultStore, names: Sequence[str]) -> list[Row]:
    """Make sure that each case has a preview script, and return the previews that fit into the page."""
    previews = []
    byte_count = 0
    for name in names:
        path = store.get_preview_path(name)
        if not path.exists():
            _convert_earlier_preview(store, name)
        if byte_count < MAX_EMBEDDED_BYTES:
            content = path.read_bytes()
            byte_count += len(content)
            previews.append(json.loads(content[len(PREVIEW_PREFIX) : -1] or "{}"))
    return previews


def render_report(cohort: Cohort) -> str:
    """Return the HTML of a cohort's report."""
    cases = [_describe_case(record, cohort.store) for record in cohort.records]
    columns = _summarize_columns(cases)
    cases.sort(key=_get_review_rank)
    content = {
        "cases": cases,
        "columns": columns,
        "hearts": cohort.hearts,
        "models": sorted({format_model(record) for record in cohort.segmented}),
        "previews": _collect_previews(cohort.store, [case["name"] for case in cases if case["status"] == SEGMENTED]),
    }
    return render_page("cohort.html", report=content)
