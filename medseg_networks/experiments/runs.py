"""One run of an experiment: a row at one scale with one seed, trained and scored in its own directory."""

import gc
import hashlib
import json
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from ignite.engine import Engine, Events
from monai.bundle import ConfigParser, ReferenceResolver

from medseg_networks.bundle.configs.syntax import Config, escape_text, to_json
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.workflow import build_workflow, run_workflow
from medseg_networks.datasets.manifests import SUBSETS
from medseg_networks.errors import MedsegError, unwrap_user_errors
from medseg_networks.experiments.tables import Row
from medseg_networks.utils.files import write_file

SETTINGS_FILE = "experiment.json"
OVERLAY_FILE = "overlay.json"
MAX_TIMED_STEPS = 30
MAX_TIMED_SECONDS = 2.0


def merge_paper_config(bundle: str, *overrides: Config) -> Config:
    """Return the bundle's `paper.json` with each of `overrides` applied in turn, as one self-contained overlay."""
    parser = ConfigParser(ConfigParser.load_config_file(get_shipped_directory(bundle) / "configs/paper.json"))
    nested_overrides = {}  # of entries that are in another config
    for options in overrides:
        for key, value in json.loads(json.dumps(options)).items():
            root, *path = ReferenceResolver.split_id(key)
            if path and root not in parser.get():
                nested_overrides[key] = value
            else:
                parser[key] = value
    return parser.get() | nested_overrides


@dataclass(frozen=True)
class SplitSummary:
    """The number of cases in each subset, and a digest of their names."""

    case_counts: dict[str, int]
    digest: str


@dataclass(frozen=True)
class Run:
    """A row of a table, with one seed.

    Attributes:
        row: the row.
        seed: the random seed.
        bundle: the name of the shipped bundle, which is not modified.
        config: the overlay for the bundle's configs.
        directory: where the weights, masks and scores are written.
        data: the data set's directory or list.
        device: the torch device, or None for the default.
    """

    row: Row
    seed: int
    bundle: str
    config: Config
    directory: Path
    data: Path
    device: str | None = None

    def __str__(self) -> str:
        return f"{self.row.name}, seed {self.seed}"

    def read_metrics(self) -> dict[str, Any] | None:
        """Return the contents of `metrics.json`, or None if the run has not finished."""
        path = self.directory / "metrics.json"
        return json.loads(path.read_bytes()) if path.is_file() else None

    def summarize_split(self) -> SplitSummary:
        """Discover and divide the data, and raise a `MedsegError` if there are no test cases."""
        split = self._parse_entry("split")
        names = {subset: sorted(case["case"] for case in split.cases(subset)) for subset in SUBSETS}
        if not names["test"]:
            raise MedsegError(
                f"{self.data}: has none of the test patients of {self.bundle}; give the whole download, or an "
                '--overlay that lists "test_patients"'
            )
        counts = {subset: len(subset_names) for subset, subset_names in names.items()}
        return SplitSummary(counts, hashlib.sha256(json.dumps(names).encode()).hexdigest())

    def check_directory(self, split: SplitSummary) -> None:
        """Raise a `MedsegError` if the directory has a run with other options or cases."""
        path = self.directory / SETTINGS_FILE
        if not path.is_file():
            return
        stored = json.loads(path.read_bytes())
        for key, value in self._get_settings(split).items():
            if stored.get(key) != value:
                raise MedsegError(
                    f"{self.directory}: was run with another value of {key}; repeat its --data and --overlay, or give "
                    "another --output"
                )

    def estimate_seconds(self) -> float:
        """Time a few training steps and return the time for all steps. This also fills the training cache."""
        trainer = self._parse_entry("train#trainer", **{"train#handlers": []})
        end_times: list[float] = []

        def record_step(engine: Engine) -> None:
            float(trainer.state.output["loss"])  # Waits for the device.
            end_times.append(time.perf_counter())
            if len(end_times) > MAX_TIMED_STEPS or end_times[-1] - end_times[0] > MAX_TIMED_SECONDS:
                engine.terminate()

        trainer.add_event_handler(Events.ITERATION_COMPLETED, record_step)
        with unwrap_user_errors():
            trainer.run()
        durations = [end - start for start, end in pairwise(end_times)]
        return median(durations or [0.0]) * trainer.state.max_epochs * trainer.state.epoch_length

    def train_and_evaluate(self, split: SplitSummary) -> None:
        """Train, resuming after the last finished epoch, and score the test cases."""
        write_file(self.directory / SETTINGS_FILE, to_json(self._get_settings(split)).encode())
        overlay = self._write_overlay(self.directory)
        bundle = get_shipped_directory(self.bundle)
        options = self._get_options(self.directory)
        run_workflow(bundle, "train", overlay, **options, resume=True)
        gc.collect()
        run_workflow(bundle, "train evaluate", overlay, logs=False, **options, subset="test")

    def _get_settings(self, split: SplitSummary) -> Config:
        return {"cases": split.digest, "option names": sorted(self.config), **self.config}

    def _get_options(self, directory: Path) -> dict[str, Any]:
        return {"dataset_dir": self.data, "device": self.device, "output_dir": directory}

    def _write_overlay(self, directory: Path) -> Path:
        weights = escape_text(str(directory.resolve() / "model.pt"))
        write_file(directory / OVERLAY_FILE, to_json(self.config | {"weights": weights}).encode())
        return directory / OVERLAY_FILE

    def _parse_entry(self, config_id: str, **overrides: Any) -> Any:
        """Instantiate an entry of the training config without writing to the run's directory."""
        with TemporaryDirectory() as name, unwrap_user_errors():
            overlay = self._write_overlay(Path(name))
            options: dict[str, Any] = self._get_options(Path(name)) | {"validate#handlers": []} | overrides
            workflow = build_workflow(get_shipped_directory(self.bundle), "train", overlay, logs=False, **options)
            return workflow.parser.get_parsed_content(config_id)
