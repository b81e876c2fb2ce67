"""An evaluation's scores as tables for the terminal and as one offline HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medseg_networks.evaluation.pairs import Preview
from medseg_networks.rendering import render_page
from medseg_networks.rendering.curves import read_charts

TITLE = "Segmentation scores"
PREVIEW_COUNT = 8
SHOWN_NAME_COUNT = 8
HEADINGS = {
    "dice": "Dice, %",
    "hd95": "HD95, {distance_unit}",
    "surface_dice": "surface Dice at {tolerance:g} {distance_unit}, %",
    "precision": "precision, %",
    "recall": "recall, %",
}
NOTICES = {
    "labels_without_prediction": "labels have no prediction and are not scored",
    "predictions_without_label": "predictions have no label and are not scored",
    "structures_without_prediction": "structures are named in no prediction and are not scored",
}

Metrics = Mapping[str, Any]


def format_score(value: float | None, metric: str = "dice", format_spec: str = ".2f") -> str:
    """Return a distance as it is, and a fraction in percent, as the papers give them."""
    return "–" if value is None else format(value if metric == "hd95" else 100 * value, format_spec)


def format_names(names: Sequence[str]) -> str:
    """Return the first few `names`, separated by commas."""
    return ", ".join(names[:SHOWN_NAME_COUNT]) + (", …" if len(names) > SHOWN_NAME_COUNT else "")


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as lines of left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_estimate(estimate: Mapping[str, Any], metric: str) -> str:
    interval = "–".join(format_score(end, metric) for end in estimate["interval"] or ())
    return format_score(estimate["mean"], metric) + (f" ({interval})" if interval else "")


def _build_table(summary: Mapping[str, Any], metrics: Metrics) -> list[list[str]]:
    shown_metrics = [metric for metric in HEADINGS if metric in summary["mean"]]
    counts = [key for key in summary["mean"] if key.endswith("_objects")] or ["missed", "invented"]
    counts += ["unlabelled"] if summary["mean"]["unlabelled"] else []
    rows = list(summary["structures"].items())
    rows += [("mean", summary["mean"])] if len(rows) > 1 else []
    headings = [HEADINGS[metric].format(**metrics) for metric in shown_metrics]
    table = [["structure", *headings, *(key.replace("_", " ") for key in counts)]]
    for name, row in rows:
        estimates = [_format_estimate(row[metric], metric) for metric in shown_metrics]
        table.append([name, *estimates, *(str(row[key]) for key in counts)])
    return table


def _build_tables(metrics: Metrics) -> dict[str, list[list[str]]]:
    """Return, by title, the table for all cases and one for each group."""
    return {
        f"{name}: {summary['cases']} case(s) of {summary['patients']} patient(s)": _build_table(summary, metrics)
        for name, summary in {"all": metrics["summary"], **metrics["groups"]}.items()
    }


def _collect_notices(metrics: Metrics) -> dict[str, list[str]]:
    """Return the names of the cases or structures that each notice is about."""
    notices = {f"{len(metrics[key])} {text}": metrics[key] for key, text in NOTICES.items() if metrics[key]}
    if names := [case["case"] for case in metrics["cases"] if case["trained_on"]]:
        notices[f"{len(names)} of the scored cases are not held out: the weights were trained on them"] = names
    return notices


def format_summary(metrics: Metrics) -> str:
    """Return the tables of `metrics`, the contents of `metrics.json`, for the terminal."""
    lines = [f"Means with 95 % intervals, by the {metrics['protocol']} protocol. {metrics['rules']}"]
    for title, table in _build_tables(metrics).items():
        lines += ["", title, format_columns(table)]
    notices = [f"{text} ({format_names(names)})" for text, names in _collect_notices(metrics).items()]
    return "\n".join([*lines, "", *notices])


def render_report(metrics: Metrics, previews: Sequence[Preview], directory: Path) -> str:
    """Render the HTML report.

    Args:
        metrics: the contents of `metrics.json`, whose cases are sorted by ascending Dice.
        previews: one for each of the first cases.
        directory: the output directory. If it is a training run's, the report shows its curves.

    Returns:
        The page.
    """
    return render_page(
        "scores.html",
        **metrics,
        tables=_build_tables(metrics),
        notices=_collect_notices(metrics),
        previews=previews,
        charts=read_charts(directory),
        format_score=format_score,
    )
