"""Running a bundle's inference over a cohort, in this process or on a cluster."""

import os
from pathlib import Path
from typing import Any

from medseg_networks.bundle.workflow import build_workflow, run_workflow
from medseg_networks.errors import MedsegError, unwrap_user_errors
from medseg_networks.io.formats import FilePath, Files
from medseg_networks.results.records import Record
from medseg_networks.utils.files import expand_user_path


def _predict_on_cluster(
    bundle: Path, inputs: Files, overlay: FilePath, logs: bool, workers: int, scheduler: str, options: dict[str, Any]
) -> list[Record]:
    try:
        from medseg_networks.bundle.cluster import WorkerSpec, build_evaluator, run_on_cluster
    except ModuleNotFoundError as error:
        raise MedsegError(
            f"workers and scheduler need the package {error.name}; install medseg-networks[cluster]"
        ) from error

    # A worker has another working directory.
    bundle = bundle.absolute()
    overlay = overlay and os.path.abspath(overlay)
    options |= {key: expand_user_path(options[key]).absolute() for key in ("output_dir", "weights") if key in options}
    workflow = build_workflow(bundle, "inference", overlay, logs, **{**options, "device": "cpu"}, dataset_dir=inputs)
    with unwrap_user_errors():
        evaluator = build_evaluator(workflow)
        spec = WorkerSpec(bundle, str(overlay), options, evaluator.results.settings.digest, workers)
        run_on_cluster(evaluator, spec, scheduler)
    return evaluator.results.records


def predict_cohort(
    bundle: Path,
    inputs: Files,
    output: FilePath,
    overlay: FilePath = "",
    logs: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> list[Record]:
    """Segment the scans in `inputs` into the result store `output`.

    Args:
        bundle, overlay, logs, options: see `build_workflow`.
        inputs: files, directories or archives.
        output: the output directory.
        workers: the number of local Dask workers to start. By default, the scans are segmented in this process.
        scheduler: the address of an existing Dask scheduler to use instead.

    Returns:
        The record of each case that is segmented, now or earlier.
    """
    if workers is not None and (type(workers) is not int or workers < 1):
        raise MedsegError(f"workers must be an integer of at least 1, got {workers!r}")
    if workers and scheduler:
        raise MedsegError("workers starts a local cluster and scheduler uses an existing one; give only one of them")
    options = {key: value for key, value in options.items() if value is not None} | {"output_dir": Path(output)}
    if workers or scheduler:
        return _predict_on_cluster(bundle, inputs, overlay, logs, workers or 0, scheduler or "", options)
    parser = run_workflow(bundle, "inference", overlay, logs, dataset_dir=inputs, **options).parser
    return parser.get_parsed_content("results").records if "results" in parser else []
