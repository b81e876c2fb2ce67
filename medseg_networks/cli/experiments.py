"""The commands that compare models and reproduce the papers' tables."""

from pathlib import Path

from medseg_networks.cli.arguments import parse_flag
from medseg_networks.errors import MedsegError


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def compare(*evaluations: str, output: str, names: str = "", overwrite: str = "False") -> None:
    """Compare models on the same cases: paired differences and tests, in OUTPUT/comparison.csv and report.html.

    Args:
        evaluations: Two or more output directories of `medseg evaluate` or evaluate.json. The first is the reference.
        output: The directory for the comparison.
        names: A name for each model, separated by commas. By default, the part in which the directories' paths differ.
        overwrite: Write even if OUTPUT has another comparison, which is then kept in OUTPUT/previous.
    """
    from medseg_networks.evaluation.comparison_report import compare_directories

    directories = [Path(evaluation) for evaluation in evaluations]
    compare_directories(directories, Path(output), _split_list(names), parse_flag("overwrite", overwrite))


def reproduce(
    table: str = "",
    *,
    data: str = "",
    output: str = "",
    scale: str = "paper",
    rows: str = "",
    seeds: str = "0",
    overlay: str = "",
    device: str = "",
    estimate: str = "False",
) -> None:
    """Train and score the rows of a paper's table, and write it as Markdown, CSV and LaTeX with the published scores.

    The same command resumes an interrupted run.

    Args:
        table: Such as rlunet-table5. Without it, the tables and their rows are listed.
        data: The data set's official download.
        output: The directory for the runs and the table.
        scale: paper, which needs a GPU, or compact, a small network and a short schedule for a CPU.
        rows: The names or numbers of the rows to run, separated by commas. By default all.
        seeds: The random seeds to run each row with, separated by commas, such as 0,1,2.
        overlay: A JSON or YAML file with options for every row, such as test_patients or epochs.
        device: Such as cpu or cuda:1. By default CUDA if it is available.
        estimate: Print the estimated time and stop.
    """
    from medseg_networks.experiments.tables import format_table_list, get_table

    if not table:
        print(format_table_list())
        return
    selected_table = get_table(table)
    if not data or not output:
        raise MedsegError(f"{table} requires --data with the download for {selected_table.bundle}, and --output")
    seed_texts = _split_list(seeds)
    if not seed_texts or not all(text.isdecimal() for text in seed_texts):
        raise MedsegError(f"--seeds must be non-negative integers separated by commas, got {seeds!r}")
    from medseg_networks.experiments.reproduce import reproduce_table

    reproduce_table(
        selected_table,
        Path(data),
        Path(output),
        scale,
        _split_list(rows),
        [int(text) for text in seed_texts],
        overlay,
        device or None,
        parse_flag("estimate", estimate),
    )
