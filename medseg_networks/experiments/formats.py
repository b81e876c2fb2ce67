"""A reproduced table as Markdown, CSV and LaTeX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Any

from medseg_networks.experiments.tables import Column, Row, Table
from medseg_networks.io.tables import format_csv

MISSING = "–"
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", MISSING: "--"}
)


@dataclass(frozen=True)
class RowResult:
    """A row with the contents of `metrics.json` for each seed that has finished, and whether any seed failed."""

    row: Row
    evaluations: Mapping[int, Mapping[str, Any]]
    failed: bool = False

    def get_scores(self, column: Column) -> list[float]:
        """Return the column's score for each seed that has one."""
        scores = (_get_score(metrics, column) for metrics in self.evaluations.values())
        return [score for score in scores if score is not None]

    def get_published(self, column_index: int) -> float | None:
        return self.row.published[column_index] if self.row.published else None


@dataclass(frozen=True)
class TableResult:
    """A table with the results of its rows, the name of their scale, and the sentences of its caption."""

    table: Table
    rows: Sequence[RowResult]
    scale: str
    notes: Sequence[str]

    @property
    def title(self) -> str:
        return f"{self.table.title} ({self.table.name}, {self.scale} scale)"


def _get_score(metrics: Mapping[str, Any], column: Column) -> float | None:
    """Return the score in the paper's unit, or None if the test cases lack the column's structure or group."""
    summaries = [metrics["groups"].get(group) for group in column.groups] or [metrics["summary"]]
    if not all(summaries):
        return None
    rows = [summary["structures"][column.structure] if column.structure else summary["mean"] for summary in summaries]
    means = [row[column.metric]["mean"] for row in rows]
    return None if None in means else mean(means) * (100 if column.metric == "dice" else 1)


def _format_scores(result: RowResult, column: Column) -> str:
    if not result.evaluations:
        return "failed" if result.failed else "not run"
    scores = result.get_scores(column)
    if len(scores) > 1:
        return f"{mean(scores):.2f} ± {stdev(scores):.2f}"
    return f"{scores[0]:.2f}" if scores else MISSING


def _build_cells(result: TableResult) -> list[list[str]]:
    """Return the header and the rows. The published score follows each measured one."""
    columns = result.table.columns
    cells = [["row", "seeds", *(title for column in columns for title in (column.title, f"{column.title}, paper"))]]
    for row_result in result.rows:
        line = [row_result.row.title, str(len(row_result.evaluations))]
        for index, column in enumerate(columns):
            published = row_result.get_published(index)
            line += [_format_scores(row_result, column), MISSING if published is None else f"{published:.2f}"]
        cells.append(line)
    return cells


def format_markdown(result: TableResult) -> str:
    """Return the table as Markdown, padded so that it is also legible in a terminal."""
    header, *rows = _build_cells(result)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [
        "| " + " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + " |"
        for line in (header, rule, *rows)
    ]
    return "\n".join([f"## {result.title}", "", *lines, "", *(f"- {note}" for note in result.notes), ""])


def format_latex(result: TableResult) -> str:
    """Return the table as a LaTeX `table` environment that needs no package."""
    header, *rows = ([cell.translate(_LATEX_ESCAPES) for cell in line] for line in _build_cells(result))
    caption = " ".join([f"{result.title}.", *result.notes]).translate(_LATEX_ESCAPES)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\hline",
        " & ".join(header) + r" \\",
        r"\hline",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def format_table_csv(result: TableResult) -> str:
    """Return the table as CSV, with one line for each row and score."""
    records = []
    for row_result in result.rows:
        for index, column in enumerate(result.table.columns):
            scores = row_result.get_scores(column)
            records.append(
                {
                    "table": result.table.name,
                    "scale": result.scale,
                    "row": row_result.row.name,
                    "score": column.title,
                    "seeds": len(scores),
                    "mean": mean(scores) if scores else None,
                    "standard_deviation": stdev(scores) if len(scores) > 1 else None,
                    "published": row_result.get_published(index),
                }
            )
    return format_csv(list(records[0]), records)
