"""One case's way through a predictor and into a result store, in steps that may run on different threads."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock
from time import perf_counter
from typing import Any, Protocol

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.discovery import Discovery
from medseg_networks.errors import MedsegError, WeightsError, find_cause, format_error
from medseg_networks.inference.predictor import BasePredictor
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.transforms.loading import list_sample_paths

logger = logging.getLogger(__name__)


class Results(Protocol):
    """Stores what is known about each input. `medseg_networks.results.batch.Batch` documents the methods."""

    def register_inputs(self, discovery: Discovery) -> list[Case]: ...
    def claim_case(self, case: Case) -> bool: ...
    def mark_incomplete(self, case: Case) -> None: ...
    def add_result(self, case: Case, data: Mapping[str, Any], seconds: Mapping[str, float]) -> None: ...
    def add_failure(self, case: Case, reason: str, image: Any = None) -> str: ...
    def release_case(self, case: Case) -> None: ...
    def write_views(self) -> None: ...


class NoResults:
    """The `Results` of a workflow without a store: every case is segmented, and nothing is recorded."""

    def register_inputs(self, discovery: Discovery) -> list[Case]:
        return discovery.cases

    def claim_case(self, case: Case) -> bool:
        return True

    def mark_incomplete(self, case: Case) -> None:
        pass

    def add_result(self, case: Case, data: Mapping[str, Any], seconds: Mapping[str, float]) -> None:
        pass

    def add_failure(self, case: Case, reason: str, image: Any = None) -> str:
        return reason

    def release_case(self, case: Case) -> None:
        pass

    def write_views(self) -> None:
        pass


@dataclass
class Job:
    """The state of one case.

    Attributes:
        case: the case, with its name in the store.
        sample: the input of the preprocessing.
        data: the output of the last step. It is None for a case that was finished earlier, has failed or is written.
        seconds: the duration of each step.
        failure: why the case was rejected, if it was.
        is_segmented: whether this run has written its result.
    """

    case: Case
    sample: Mapping[str, Any]
    data: dict[str, Any] | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    failure: str = ""
    is_segmented: bool = False


def _describe_failure(error: BaseException, case: Case, step: str) -> str:
    """Describe the exception behind MONAI's wrappers. For a private case, no path and no library's text is quoted."""
    if user_error := find_cause(error, MedsegError):
        return PrivatePaths(list_sample_paths(case, ["image"]) if case.private else ()).redact(str(user_error))
    while error.__cause__:
        error = error.__cause__
    details = "" if case.private else f" ({format_error(error)})"
    return f"{case.name}: failed with {type(error).__name__}{details} in the {step} step"


@dataclass(frozen=True)
class JobRunner:
    """Runs the steps of jobs. An error in a step ends that job alone, and is recorded as its failure."""

    predictor: BasePredictor
    results: Results
    _network_lock: Lock = field(default_factory=Lock)  # A cluster's worker may run several jobs at once.

    @contextmanager
    def _run_step(self, job: Job, step: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        except Exception as error:
            if find_cause(error, WeightsError):  # It would reject every case.
                raise
            logger.debug("in the %s step", step, exc_info=True)
            reason = _describe_failure(error, job.case, step)
            job.failure = self.results.add_failure(job.case, reason, (job.data or {}).get("image"))
            job.data = None
        job.seconds[step] = perf_counter() - start

    def read_scan(self, job: Job) -> Job:
        """Claim the case and, unless it is finished, read and preprocess its scan."""
        with self._run_step(job, "reading"):
            if self.results.claim_case(job.case):
                job.data = self.predictor.preprocess(job.sample)
        return job

    def run_network(self, job: Job) -> None:
        if job.data:
            with self._run_step(job, "network"):
                job.data = self.predictor.infer(job.data)

    def write_result(self, job: Job) -> None:
        """Write the mask and the record, and release the case."""
        if job.data:
            with self._run_step(job, "writing"):
                self.results.mark_incomplete(job.case)
                job.data = self.predictor.postprocess(job.data)
        if job.data:
            with self._run_step(job, "report"):
                self.results.add_result(job.case, job.data, job.seconds)
                job.is_segmented = True
        job.data = None
        self.results.release_case(job.case)

    def run_job(self, job: Job) -> None:
        """Run all steps of a job on the calling thread."""
        try:
            self.read_scan(job)
            with self._network_lock:
                self.run_network(job)
            self.write_result(job)
        finally:
            self.results.release_case(job.case)
