"""An evaluation's three files, and which existing files they may replace."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.outputs import encode_text, is_generated_page, select_page_name, write_reports
from medseg_networks.evaluation.report import TITLE, Metrics
from medseg_networks.io.tables import format_csv

JSON_FILE = "metrics.json"
CSV_FILE = "metrics.csv"
ALTERNATIVE_PAGE = "evaluation.html"  # for a directory whose report.html is a prediction report or a user's file
IDENTITY_KEYS = ("about", "inputs_sha256", "protocol", "tolerance")


def format_metrics_csv(metrics: Metrics) -> str:
    """Return `metrics.csv`: a row for each case and structure."""
    rules = {key: metrics[key] for key in ("distance_unit", "protocol") if key in metrics}
    rows = []
    for case in metrics["cases"]:
        trained_on = {"trained_on": case["trained_on"]} if "trained_on" in case else {}  # Added in 0.6.0.
        for name, score in case["structures"].items():
            rows.append({"case": case["case"], "group": case["group"], "structure": name} | score | rules | trained_on)
    return format_csv(list(rows[0]), rows)


def _find_conflict(directory: Path, identity: Mapping[str, Any]) -> str | None:
    """Return the file that the evaluation `identity` must not replace, with the reason, or None."""
    json_path = directory / JSON_FILE
    csv_path = directory / CSV_FILE
    page_path = directory / select_page_name(directory, TITLE, ALTERNATIVE_PAGE)
    stored_csv = None
    if json_path.exists():
        try:
            stored = json.loads(json_path.read_bytes())
            stored_csv = encode_text(format_metrics_csv(stored))
        except (ValueError, LookupError, TypeError, AttributeError):
            return f"{json_path}: exists and is not a result of medseg evaluate"
        if key := next((key for key in identity if stored.get(key, identity[key]) != identity[key]), None):
            difference = f"{key} {stored[key]}" if key in ("protocol", "tolerance") else "other inputs"
            return f"{json_path}: holds another evaluation, with {difference}"
    if csv_path.exists() and csv_path.read_bytes() != stored_csv:
        return f"{csv_path}: exists and {'was edited' if stored_csv else 'is not a result of medseg evaluate'}"
    if page_path.exists() and not is_generated_page(page_path, TITLE):
        return f"{page_path}: exists and is not a result of medseg evaluate"
    return None


def check_output_directory(directory: Path, identity: Mapping[str, Any]) -> None:
    """Raise a `MedsegError` if an evaluation would replace a user's file or another evaluation.

    Args:
        directory: the output directory, which need not exist.
        identity: entries of the new `metrics.json`. A stored evaluation that agrees in those of `IDENTITY_KEYS` is an
            earlier run of the same one.
    """
    if conflict := _find_conflict(directory, {key: identity[key] for key in IDENTITY_KEYS if key in identity}):
        raise MedsegError(
            f"{conflict}; give another output directory, or set --overwrite, which keeps the files in previous/"
        )


def write_evaluation(directory: Path, metrics: Metrics, page: str, overwrite: bool = False) -> list[str]:
    """Write `metrics.json`, `metrics.csv` and the HTML `page`, and return the file names.

    Files that change are kept in `previous/`. Without `overwrite`, only an earlier run of this evaluation may.
    """

    def create_texts() -> dict[str, str]:
        if not overwrite:
            check_output_directory(directory, metrics)
        return {
            JSON_FILE: json.dumps(metrics, indent=2, ensure_ascii=False, allow_nan=False),
            CSV_FILE: format_metrics_csv(metrics),
            select_page_name(directory, TITLE, ALTERNATIVE_PAGE): page,
        }

    return write_reports(directory, create_texts)
