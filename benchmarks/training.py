"""A training step with its data."""

from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import CARDIAC_BUNDLE, PIPELINES, build_pipeline, print_timings, time_jobs

# Both pipelines get crops at one spacing, and the paper's optimiser.
PAPER = {
    "spacing": 1.5,
    "start_from": None,
    "optimizer": {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.05, "momentum": 0.9},
}


def run_next_epoch(trainer: Any) -> None:
    trainer.state.max_epochs = trainer.state.epoch + 1
    trainer.run()


def benchmark_training(data: Path, scratch: Path, rounds: int, paper: bool) -> None:
    steps = 32 if paper else 16
    options = {"dataset_dir": str(data), "cache_dir": str(scratch / "cache"), "steps_per_epoch": steps}
    options |= {"train#handlers": [], "validate#dataset": None, **(PAPER if paper else {})}
    pipelines = {
        name: build_pipeline(CARDIAC_BUNDLE, name, "train paper" if paper else "train", options) for name in PIPELINES
    }
    jobs = {name: partial(run_next_epoch, get_entry("train#trainer")) for name, get_entry in pipelines.items()}
    timings = time_jobs(jobs, rounds)
    notes = {
        name: f"{steps * pipelines[name]('batch_size') / median(timings[name]):.0f} slices/s" for name in PIPELINES
    }
    print_timings(
        f"a training step with its data{', at the size of the paper' * paper}", timings, notes, item_count=steps
    )
