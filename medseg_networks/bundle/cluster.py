"""Running a bundle's inference on the workers of a Dask cluster. This module needs the extra "cluster"."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import dask
import torch
from distributed import Client, Future, KilledWorker, LocalCluster, as_completed, get_worker
from monai.bundle import ConfigWorkflow

from medseg_networks.bundle.options import check_options
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.errors import MedsegError, format_error, unwrap_user_errors
from medseg_networks.inference.jobs import Job, JobRunner
from medseg_networks.models.checkpoint import load_weights
from medseg_networks.results.batch import Batch
from medseg_networks.results.records import Record
from medseg_networks.utils.resources import get_cpu_count

logger = logging.getLogger(__name__)

MAX_SUBMITTED_TASKS = 1000  # It bounds the scheduler's memory, whatever the size of the cohort.
LOCAL_DASK_CONFIG = {
    "distributed.scheduler.allowed-failures": 0,  # `_dispatch_jobs` retries a case itself.
}

_loading_lock = threading.Lock()


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker needs to build the workflow of the client. Specs are equal only within one run.

    Attributes:
        bundle, overlay, options: the arguments of `build_workflow`, with absolute paths and without the inputs.
        settings_digest: the digest of the weights and options, as the client has read them.
        local_worker_count: the number of workers that share this machine, or 0 on an existing cluster.
    """

    bundle: Path
    overlay: str
    options: dict[str, Any] = field(compare=False)
    settings_digest: str
    local_worker_count: int
    run_id: str = field(default_factory=lambda: uuid4().hex)


def build_evaluator(workflow: ConfigWorkflow) -> Any:
    """Return an inference workflow's `CaseEvaluator` without running it."""
    if "results" not in workflow.parser:
        raise MedsegError("the bundle's inference.json has no entry 'results', which workers and scheduler need")
    check_options(workflow)
    workflow.initialize()
    return workflow.evaluator  # Unlike the parser, this property lets `running_config` find the workflow.


@lru_cache(maxsize=1)
def _load_runner(spec: WorkerSpec) -> JobRunner:
    """Build this worker's predictor and its access to the result store."""
    worker = get_worker()
    options = dict(spec.options)
    if spec.local_worker_count and not options.get("device") and torch.cuda.device_count() > 1:
        options["device"] = f"cuda:{worker.name % torch.cuda.device_count()}"
    thread_count = get_cpu_count() // spec.local_worker_count if spec.local_worker_count else worker.state.nthreads
    torch.set_num_threads(max(1, thread_count))
    if not Path(options["output_dir"]).is_dir() or not spec.bundle.is_dir():
        raise MedsegError(
            f"the worker {worker.address} cannot see the bundle or the output directory; they must be on a file "
            "system that all workers share"
        )
    with unwrap_user_errors():
        evaluator = build_evaluator(build_workflow(spec.bundle, "inference", spec.overlay, False, **options))
        settings = evaluator.results.settings
        if settings.digest != spec.settings_digest:
            raise MedsegError(f"the worker {worker.address} reads other weights or options than the client does")
        load_weights(evaluator.network.eval(), settings.weights)
        return evaluator.runner


def _run_job(spec: WorkerSpec, job: Job) -> tuple[str, bool, Record | None]:
    """Run a job on a worker, and return its failure, whether it was segmented, and its record."""
    with _loading_lock:
        runner = _load_runner(spec)
    with unwrap_user_errors():
        runner.run_job(job)
    assert isinstance(runner.results, Batch)
    return job.failure, job.is_segmented, runner.results.finished.pop(job.case.identity, None)


def _iter_completed(client: Client, spec: WorkerSpec, jobs: Sequence[Job]) -> Iterator[tuple[Job, Future]]:
    """Yield each job with its future as that completes, submitting further jobs meanwhile."""
    remaining = iter(jobs)
    submitted: dict[Future, Job] = {}
    completed = as_completed(loop=client.loop)

    def submit_jobs(count: int) -> None:
        for job in islice(remaining, count):
            future = client.submit(_run_job, spec, job, key=f"segment-{uuid4().hex}")
            submitted[future] = job
            completed.add(future)

    submit_jobs(MAX_SUBMITTED_TASKS)
    for future in completed:
        submit_jobs(1)
        yield submitted.pop(future), future


def _dispatch_jobs(
    client: Client, spec: WorkerSpec, results: Batch, jobs: Sequence[Job], on_end: Callable[[Job], None]
) -> None:
    """Run all jobs. One whose worker died is run again on its own, as a neighbour may have been the cause."""

    def collect_result(job: Job, future: Future) -> bool:
        try:
            job.failure, job.is_segmented, record = future.result()
        except KilledWorker:
            return False
        if record:
            results.finished[job.case.identity] = record
        if job.is_segmented:
            logger.info("segmented %s", job.case.name)
        on_end(job)
        return True

    interrupted = [job for job, future in _iter_completed(client, spec, jobs) if not collect_result(job, future)]
    for job in interrupted:
        if not collect_result(*next(_iter_completed(client, spec, [job]))):
            reason = f"{job.case.name}: its worker died repeatedly; the scan may need more memory than a worker has"
            job.failure = results.add_failure(job.case, reason)
            on_end(job)


@contextmanager
def _connect_client(worker_count: int, scheduler: str) -> Iterator[Client]:
    """Connect to `scheduler`, or else start a cluster on the loopback interface that only this process can use."""
    with ExitStack() as stack:
        address: Any = scheduler
        if not scheduler:
            stack.enter_context(patch.dict(os.environ))  # Dask sets its workers' variables in this process.
            stack.enter_context(dask.config.set(LOCAL_DASK_CONFIG))
            address = stack.enter_context(
                LocalCluster(
                    n_workers=worker_count,
                    threads_per_worker=1,
                    memory_limit=0,
                    host="127.0.0.1",
                    security=True,
                    dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False},
                    silence_logs=logging.CRITICAL,
                )
            )
        try:
            client = stack.enter_context(Client(address, set_as_default=False))
        except (OSError, ValueError) as error:
            raise MedsegError(f"cannot connect to the scheduler {scheduler!r}: {format_error(error)}") from error
        if not any(client.nthreads().values()):
            logger.info("waiting for workers")
        yield client


def run_on_cluster(evaluator: Any, spec: WorkerSpec, scheduler: str) -> None:
    """Run the jobs of a `CaseEvaluator` on a cluster, and write the tables and the report from this process.

    Args:
        evaluator: the client's evaluator, which has discovered the cases. Its results must be a `Batch`.
        spec: how each worker builds its own.
        scheduler: the address of an existing scheduler, or "" for `spec.local_worker_count` local workers.
    """
    with _connect_client(spec.local_worker_count, scheduler) as client:
        evaluator.run_with(partial(_dispatch_jobs, client, spec, evaluator.results))
