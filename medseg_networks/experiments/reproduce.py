"""`medseg reproduce`: train and score the rows of a paper's table, and write the table."""

import json
import logging
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from medseg_networks.bundle.configs.syntax import Config
from medseg_networks.bundle.overlay import read_overlay
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.outputs import write_reports
from medseg_networks.experiments.formats import RowResult, TableResult, format_latex, format_markdown, format_table_csv
from medseg_networks.experiments.runs import Run, SplitSummary, merge_paper_config
from medseg_networks.experiments.scales import Scale, create_scale
from medseg_networks.experiments.tables import Table

logger = logging.getLogger(__name__)


def reproduce_table(
    table: Table,
    data: Path,
    output_directory: Path,
    scale_name: str = "paper",
    row_names: Sequence[str] = (),
    seeds: Sequence[int] = (0,),
    overlay: str = "",
    device: str | None = None,
    estimate_only: bool = False,
) -> TableResult | None:
    """Run the rows that have not finished, and write the table as Markdown, CSV and LaTeX.

    Args:
        table: the table.
        data: the data set's directory or list.
        output_directory: receives the table, and each run in `runs/<scale>/<bundle>/<row>/seed<seed>`.
        scale_name: "paper" or "compact".
        row_names: the rows to run; by default all. The table also shows other rows that finished earlier.
        seeds: each row is run with each of these.
        overlay: a JSON or YAML file whose options override the scale's. A row's own options override both.
        device: the torch device, or None for the default.
        estimate_only: whether to stop after printing the estimated time.

    Returns:
        The table, or None with `estimate_only`.

    Raises:
        MedsegError: if a run failed. The other runs are finished and the table is written first.
    """
    selected_rows = table.select_rows(row_names)
    scale = create_scale(scale_name, table)
    user_options = _read_user_options(table, overlay)
    runs = _create_runs(table, scale, user_options, seeds, data, output_directory, device)
    split = runs[0].summarize_split()
    for run in runs:
        run.check_directory(split)
    selected_runs = [run for run in runs if run.row in selected_rows]
    pending_runs = [run for run in selected_runs if run.read_metrics() is None]
    print(f"{table.title}. {scale.description}\n{_describe_split(table, split)}")
    print(f"{len(selected_runs) - len(pending_runs)} of {len(selected_runs)} runs have finished.", flush=True)
    _print_estimate(pending_runs)
    if estimate_only:
        return None

    failed_runs = [run for run in pending_runs if not _execute_run(run, split)]
    result = _collect_results(table, scale, runs, failed_runs, split, user_options)
    _write_table(result, output_directory)
    _print_compare_command(runs, output_directory / f"{_get_file_stem(result)}-comparison")
    if failed_runs:
        raise MedsegError(f"{len(failed_runs)} of {len(selected_runs)} runs failed: {'; '.join(map(str, failed_runs))}")
    return result


def _read_user_options(table: Table, overlay: str) -> Config:
    if not overlay:
        return {}
    build_workflow(get_shipped_directory(table.bundle), "train", overlay, logs=False)  # Rejects an invalid file.
    return read_overlay(Path(overlay))


def _create_runs(
    table: Table,
    scale: Scale,
    user_options: Config,
    seeds: Sequence[int],
    data: Path,
    output_directory: Path,
    device: str | None,
) -> list[Run]:
    """Return a run for each row of the table and each seed."""
    protocol = {"protocol": table.protocol} if table.protocol else {}
    runs = []
    for row in table.rows:
        row_directory = output_directory / "runs" / scale.directory_name / table.bundle / row.name
        for seed in dict.fromkeys(seeds):
            overrides = (protocol, scale.options, user_options, dict(row.options), {"seed": seed})
            config = merge_paper_config(table.bundle, *overrides)
            runs.append(Run(row, seed, table.bundle, config, row_directory / f"seed{seed}", data, device))
    return runs


def format_duration(seconds: float) -> str:
    """Return a duration in the largest unit of which it has at least two."""
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"


def _print_estimate(runs: Sequence[Run]) -> None:
    seconds_by_row: dict[str, float] = {}
    for run in runs:
        if run.row.name not in seconds_by_row:
            seconds_by_row[run.row.name] = run.estimate_seconds()
            print(f"  {run.row.name}: about {format_duration(seconds_by_row[run.row.name])} a seed", flush=True)
    if runs:
        total = format_duration(sum(seconds_by_row[run.row.name] for run in runs))
        print(f"Estimated training time: {total}, less any epochs already trained, plus scoring.", flush=True)


def _execute_run(run: Run, split: SplitSummary) -> bool:
    """Return whether the run finished. A row that diverges must not prevent the others from running."""
    print(f"\nRunning {run} in {run.directory}", flush=True)
    run.directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(run.directory / ".run.lock", blocking=False):
            run.check_directory(split)
            if run.read_metrics() is None:
                run.train_and_evaluate(split)
    except Timeout:
        logger.error("%s: another process is running it", run)
        return False
    except MedsegError as error:
        logger.error("%s: %s", run, error)
        return False
    return True


def _describe_split(table: Table, split: SplitSummary) -> str:
    counts = ", ".join(f"{count} {subset}" for subset, count in split.case_counts.items() if count)
    return f"Cases: {counts}. The paper has {table.paper_split}."


def _describe_scores(evaluations: Sequence[Mapping], seed_count: int) -> list[str]:
    notes = [f"Dice is in percent. Protocol {metrics['protocol']}: {metrics['rules']}" for metrics in evaluations[:1]]
    return [*notes, "± is the standard deviation over the seeds."] if seed_count > 1 else notes


def _collect_results(
    table: Table,
    scale: Scale,
    runs: Sequence[Run],
    failed_runs: Collection[Run],
    split: SplitSummary,
    user_options: Config,
) -> TableResult:
    row_results = []
    for row in table.rows:
        row_runs = [run for run in runs if run.row is row]
        evaluations = {run.seed: metrics for run in row_runs if (metrics := run.read_metrics())}
        row_results.append(RowResult(row, evaluations, any(run in failed_runs for run in row_runs)))
    all_evaluations = [metrics for result in row_results for metrics in result.evaluations.values()]
    notes = [
        scale.description,
        f"Changed by --overlay: {json.dumps(user_options)}." if user_options else "",
        _describe_split(table, split),
        *_describe_scores(all_evaluations, len({run.seed for run in runs})),
        table.note,
        "" if table.rows[0].published else "The published scores were not available to transcribe.",
    ]
    return TableResult(table, row_results, scale.name, [note for note in notes if note])


def _get_file_stem(result: TableResult) -> str:
    return result.table.name if result.scale == "paper" else f"{result.table.name}-{result.scale}"


def _write_table(result: TableResult, output_directory: Path) -> None:
    stem = _get_file_stem(result)
    texts = {
        f"{stem}.md": format_markdown(result),
        f"{stem}.csv": format_table_csv(result),
        f"{stem}.tex": format_latex(result),
    }
    print(f"\n{texts[f'{stem}.md']}")
    print(f"wrote {', '.join(write_reports(output_directory, lambda: texts))} to {output_directory}")


def _print_compare_command(runs: Sequence[Run], output_directory: Path) -> None:
    directories = [str(run.directory) for run in runs if run.seed == runs[0].seed and run.read_metrics()]
    if len(directories) > 1:
        print("Compare the rows:", shlex.join(["medseg", "compare", *directories, "--output", str(output_directory)]))
