"""The Ignite engine that segments a data set, with reading and writing overlapping the network."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from os import PathLike
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.engines import SupervisedEvaluator
from monai.transforms import Compose
from torch import nn
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.discovery import Discovery
from medseg_networks.errors import MedsegError
from medseg_networks.inference.jobs import Job, JobRunner, NoResults, Results
from medseg_networks.inference.predictor import BasePredictor
from medseg_networks.inference.windows import WindowInferer
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import get_stem, to_paths
from medseg_networks.models.checkpoint import load_weights
from medseg_networks.utils.workers import create_executor, get_worker_count

logger = logging.getLogger(__name__)

MAX_PREFETCH_BYTES = 2**28  # A larger scan is not held in memory together with the previous and the next one.
MAX_PARALLEL_BYTES = 2**24  # Smaller scans run side by side on a CPU. The inferer divides a larger one's slices.

# Runs all jobs, and calls its second argument with each one that has ended.
Dispatcher = Callable[[Sequence[Job], Callable[[Job], None]], None]


def _to_case(sample: Mapping[str, Any]) -> Case:
    """Return the case that a plain mapping in a config's data list stands for."""
    if isinstance(sample, Case):
        return sample
    image = sample["image"]
    return Case(
        sample.get("case") or (image.name if isinstance(image, Series) else get_stem(to_paths(image)[0])), image
    )


class CaseDataset(Dataset):
    """A MONAI `Dataset` of cases that also keeps the inputs that discovery skipped or rejected.

    Args:
        data: the result of `find_images` or `find_slides`, or mappings with the keys "image" and "case".
        transform: the preprocessing.
        steps: if given, only the first so many transforms of a `Compose` are applied.
    """

    def __init__(self, data: Sequence[Mapping[str, Any]], transform: Any, steps: int | None = None) -> None:
        samples = [sample for sample in data if "image" in sample]
        super().__init__(samples, transform if steps is None else Compose(transform.transforms[:steps]))
        self.discovery = data if isinstance(data, Discovery) else Discovery([_to_case(sample) for sample in samples])


class CaseEvaluator(SupervisedEvaluator):
    """A `SupervisedEvaluator` that reads the next case and writes the previous one while the network runs.

    `run` finishes all other cases after one is rejected, and then raises `MedsegError`. So it does without any case.

    Args:
        val_data_loader: a `CaseDataset`, or a loader of one, of which only the data set is used.
        postprocessing: runs on the writing thread, so handlers do not see its output.
        results: decides which cases are finished already, and records the others.
        kwargs: the other arguments of `SupervisedEvaluator`.
    """

    def __init__(
        self, val_data_loader: Any, postprocessing: Callable[..., Any], results: Results | None = None, **kwargs: Any
    ) -> None:
        self.dataset: CaseDataset = getattr(val_data_loader, "dataset", val_data_loader)
        super().__init__(val_data_loader=range(len(self.dataset)), decollate=False, **kwargs)
        self.results = results or NoResults()
        predictor = BasePredictor(self.network, self.inferer, self.dataset.transform, postprocessing, self.state.device)
        self.runner = JobRunner(predictor, self.results)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Segment the cases in this process."""
        self.run_with(lambda jobs, on_end: self._run_jobs(jobs, on_end, global_epoch))

    def run_with(self, dispatch: Dispatcher) -> None:
        """Register the inputs, have `dispatch` run their jobs, and write the tables, the report and a summary."""
        discovery = self.dataset.discovery
        for skipped in discovery.skipped:
            logger.info("skipped %s", skipped)
        for failed in discovery.failed:
            logger.error("%s", failed)
        if not discovery.cases and not discovery.failed and not discovery.skipped:
            raise MedsegError("there are no scans to segment: give --dataset_dir")
        cases = self.results.register_inputs(discovery)
        jobs = [Job(case, {**sample, "case": case.name}) for case, sample in zip(cases, self.dataset.data, strict=True)]
        progress = tqdm(desc="segmenting", total=len(jobs), unit="case", leave=False, disable=None)

        def report_job(job: Job) -> None:
            if job.failure:
                logger.error("%s", job.failure)
            progress.update()

        with progress, logging_redirect_tqdm() if sys.stderr.isatty() else nullcontext():
            if jobs:
                dispatch(jobs, report_job)
        self.results.write_views()
        self._summarize_jobs(jobs, discovery)

    @staticmethod
    def _summarize_jobs(jobs: Sequence[Job], discovery: Discovery) -> None:
        total_count = len(jobs) + len(discovery.failed)
        if not total_count:
            raise MedsegError("there are no scans to segment: see above why each was skipped")
        segmented_count = sum(job.is_segmented for job in jobs)
        rejected_count = sum(bool(job.failure) for job in jobs) + len(discovery.failed)
        counts = (segmented_count, total_count - segmented_count - rejected_count, rejected_count)
        logger.info("%d segmented, %d finished earlier, %d rejected, %d skipped", *counts, len(discovery.skipped))
        if rejected_count:
            raise MedsegError(f"{rejected_count} of {total_count} scans were rejected, for the reasons above")

    def _run_jobs(self, jobs: Sequence[Job], on_end: Callable[[Job], None], global_epoch: int) -> None:
        self._jobs = jobs
        self._on_end = on_end
        self._reading: Future[Job] | None = None
        self._writing: deque[Future[None]] = deque()
        is_thread_safe = isinstance(self.inferer, WindowInferer)
        self._worker_count = get_worker_count(self.runner.predictor.device) if is_thread_safe and jobs[1:] else 1
        thread_count = torch.get_num_threads() // self._worker_count
        with (
            self.mode(self.network),
            self.runner.predictor.cache_verification(),
            create_executor(self._worker_count, thread_count) as self._workers,
            create_executor(1, thread_count) as self._reader,
            create_executor(1, thread_count) as self._writer,
        ):
            try:
                super().run(global_epoch)
                self._wait_for_writer(0)
            finally:
                self._release_jobs()

    def _release_jobs(self) -> None:
        """Release every claim, also after an interruption. The reader may be waiting for one of them."""
        self._writer.shutdown()
        for job in self._jobs:
            self.results.release_case(job.case)
        self._reader.shutdown()
        for job in self._jobs:
            self.results.release_case(job.case)

    def _wait_for_writer(self, pending_count: int) -> None:
        while len(self._writing) > pending_count:
            self._writing.popleft().result()

    def _write_job(self, job: Job, segmenting: Future[None] | None) -> None:
        if segmenting:
            segmenting.result()
        self.runner.write_result(job)
        self._on_end(job)

    def _iteration(self, engine: SupervisedEvaluator, batchdata: Any) -> dict[str, Any]:
        index = batchdata
        job = self._reading.result() if self._reading else self.runner.read_scan(self._jobs[index])
        byte_count = getattr(job.data and job.data["image"], "nbytes", 0)  # A slide is streamed, and has no size.
        is_large = byte_count > MAX_PREFETCH_BYTES
        self._reading = None
        if index + 1 < len(self._jobs) and not is_large:
            self._reading = self._reader.submit(self.runner.read_scan, self._jobs[index + 1])
        segmenting = None
        if self._worker_count > 1 and 0 < byte_count <= MAX_PARALLEL_BYTES:
            self._wait_for_writer(self._worker_count)
            segmenting = self._workers.submit(self.runner.run_network, job)
        else:
            self.runner.run_network(job)
            self._wait_for_writer(0)
        self._writing.append(self._writer.submit(self._write_job, job, segmenting))
        if is_large:
            self._wait_for_writer(0)
        return {}


class WeightsLoader:
    """A handler that loads all of a network's weights when the engine starts.

    Args:
        network: the network.
        path: the file of its weights. If they do not fit, the run ends with a `WeightsError`.
    """

    def __init__(self, network: nn.Module, path: str | PathLike[str]) -> None:
        self.network = network
        self.path = path

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, lambda: load_weights(self.network, self.path))
