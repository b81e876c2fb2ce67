"""Runs that are interrupted by a kill, a full disk or a NaN."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Events

from medseg_networks import load_weights
from medseg_networks.bundle.configs.generate import write_configs
from medseg_networks.bundle.workflow import build_workflow
from tests.helpers import TINY, assert_user_error, parse_configs
from tests.training.conftest import SMALL, mirror_label

pytestmark = pytest.mark.slow


class Killed(BaseException):
    pass


@pytest.fixture
def train(train_small):
    return partial(train_small, epochs=3)


def fail_at_write(patch, number, error):
    """Raise in the middle of the given write, counted from 0."""
    writes = count()

    def sync_file(_):
        if next(writes) == number:
            raise error

    patch.setattr(os, "fsync", sync_file)


def interrupt_and_resume(train, bundle, monkeypatch, write_index):
    """Return the final weights of a run that is killed in one write, or None if it has fewer writes."""
    with monkeypatch.context() as patch:
        fail_at_write(patch, write_index, Killed())
        try:
            train(bundle)
            return None
        except Killed:
            pass
    return train(bundle, resume=True)


def test_a_run_killed_in_any_write_ends_with_the_same_weights(train, tmp_path, monkeypatch):
    expected = train(tmp_path / "uninterrupted")
    results = (interrupt_and_resume(train, tmp_path / str(index), monkeypatch, index) for index in count())
    weights = list(takewhile(bool, results))
    assert len(weights) >= 5
    assert set(weights) == {expected}


@pytest.mark.parametrize(
    "options",
    [
        {"validation_patients": [], "optimizer#_target_": "torch.optim.SGD", "optimizer#momentum": 0.9},
        {"steps_per_epoch": None, "batch_size": 12, "val_interval": 2},
        {"validate#evaluator#metric_cmp_fn": {"_target_": "operator.lt", "_mode_": "callable"}},
    ],
    ids=["sgd and no validation", "passes over the slices", "an early best epoch"],
)
def test_other_recipes_resume_to_the_same_weights(train, tmp_path, monkeypatch, options):
    train = partial(train, **options)
    expected = train(tmp_path / "uninterrupted")
    assert interrupt_and_resume(train, tmp_path / "resumed", monkeypatch, write_index=3) == expected


def test_a_process_killed_repeatedly_ends_with_the_same_weights(phantoms, tmp_path):
    def start_training(name):
        write_configs(TINY, tmp_path / name)
        options = ["--data", phantoms, "--epochs", "20", "--resume"]
        return subprocess.Popen([Path(sys.executable).with_name("medseg"), "train", tmp_path / name, *options])

    assert start_training("uninterrupted").wait() == 0
    state = tmp_path / "killed/models/resume/model.pt"
    for delay in np.random.default_rng(0).uniform(0, 0.3, 2):
        process = start_training("killed")
        started = time.time()
        while process.poll() is None and not (state.exists() and state.stat().st_mtime > started):
            time.sleep(0.02)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -9
    assert start_training("killed").wait() == 0
    assert max(json.loads(path.read_text())["first_epoch"] for path in tmp_path.glob("killed/runs/*/run.json")) > 2
    assert len({(tmp_path / name / "models/model.pt").read_bytes() for name in ("uninterrupted", "killed")}) == 1


@pytest.fixture
def stopped(train, tmp_path, monkeypatch):
    """A bundle whose disk filled up after the first of three epochs, and beside it an uninterrupted one."""
    train(tmp_path / "uninterrupted")  # It also fills the cache, whose writes would be counted.
    with monkeypatch.context() as patch:
        fail_at_write(patch, 3, OSError(errno.ENOSPC, "No space left on device"))
        with assert_user_error("model.pt: the disk is full"):
            train(tmp_path / "bundle")
    return tmp_path / "bundle"


def test_a_full_disk_leaves_intact_files(stopped):
    load_weights(parse_configs(stopped, "train", **SMALL).get_parsed_content("network"), stopped / "models/model.pt")
    assert torch.load(stopped / "models/resume/model.pt")["epoch"] == 1
    assert not list(stopped.rglob(".*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"epochs": 4}, "began with epochs 3, not 4"), ({"seed": 1}, "seed 0"), ({"resume": "yes"}, "resume must be")],
)
def test_resuming_with_other_options_is_rejected(train, stopped, change, message):
    with assert_user_error(message):
        train(stopped, **{"resume": True, **change})


def test_the_data_may_move_but_not_change(train, stopped, phantoms, tmp_path):
    moved = shutil.copytree(phantoms, tmp_path / "moved")
    label = (moved / "phantom3_gt.nii.gz").rename(tmp_path / "aside")
    with assert_user_error("other cases"):
        train(stopped, resume=True, dataset_dir=moved)
    shutil.copy(label, moved / "phantom3_gt.nii.gz")
    mirror_label(moved / "phantom3_gt.nii.gz")
    with assert_user_error("other contents of the scans or labels"):
        train(stopped, resume=True, dataset_dir=moved)
    label.replace(moved / "phantom3_gt.nii.gz")
    assert train(stopped, resume=True, dataset_dir=moved) == (tmp_path / "uninterrupted/models/model.pt").read_bytes()


def test_a_new_run_keeps_an_unfinished_state(train, stopped):
    state = (stopped / "models/resume/model.pt").read_bytes()
    train(stopped)
    assert [file.read_bytes() for file in (stopped / "models/resume/previous").iterdir()] == [state]


def test_a_damaged_state_is_rejected(train, stopped):
    (stopped / "models/resume/model.pt").write_bytes(b"cut")
    with assert_user_error("is damaged"):
        train(stopped, resume=True)


def test_resuming_a_finished_run_changes_nothing(train, tmp_path):
    train(tmp_path / "bundle")
    files = {file: file.stat().st_mtime_ns for file in (tmp_path / "bundle/models").rglob("*.pt")}
    train(tmp_path / "bundle", resume=True)
    assert {file: file.stat().st_mtime_ns for file in (tmp_path / "bundle/models").rglob("*.pt")} == files


def test_a_nan_late_in_a_run_leaves_the_last_good_epoch(untrained, phantoms):
    trainer = parse_configs(untrained, "train", dataset_dir=str(phantoms), steps_per_epoch=30).get_parsed_content(
        "train#trainer"
    )
    loss = trainer.loss_function
    trainer.loss_function = lambda *pair: loss(*pair) * (1 if trainer.state.epoch == 1 else np.nan)
    with assert_user_error("not finite in epoch 2"):
        trainer.run()
    assert trainer.state.iteration < 60
    state = torch.load(untrained / "models/resume/model.pt")
    assert state["epoch"] == 1
    assert all(value.isfinite().all() for value in state["network"].values())


def test_the_record_describes_the_run_and_repeats_its_split(train, tmp_path):
    weights = train(tmp_path / "first", seed=7)
    (file,) = tmp_path.glob("first/runs/*/run.json")
    record = json.loads(file.read_text())
    assert (record["seed"], record["config"]["network_def"]["width"]) == (7, 4)
    assert record["versions"]["torch"] == torch.__version__
    assert [case["case"] for case in record["training"]] == ["phantom2", "phantom3", "phantom4"]
    assert train(tmp_path / "second", seed=7, split_file=file, validation_patients=[]) == weights


def test_a_state_of_format_1_is_restored_completely(phantoms, tmp_path):
    """The stored bundle was stopped after the first of two epochs. Never regenerate it."""
    bundle = shutil.copytree(Path(__file__).parents[1] / "stored/stopped_0.2.0", tmp_path / "bundle")
    stored = torch.load(bundle / "models/resume/model.pt")
    seen = []
    workflow = build_workflow(bundle, "train", dataset_dir=phantoms, resume=True)
    workflow.initialize()
    trainer = workflow.parser.get_parsed_content("train#trainer")

    @trainer.on(Events.EPOCH_STARTED)
    def compare_states():
        restored = trainer.network.state_dict()
        assert not restored.pop("domain_statistics").any()  # The stored release has no such buffer.
        torch.testing.assert_close(restored, stored["network"], rtol=0, atol=0)
        torch.testing.assert_close(
            trainer.optimizer.state_dict()["state"], stored["optimizer"]["state"], rtol=0, atol=0
        )
        seen.append((trainer.state.epoch, workflow.parser.get_parsed_content("validate#evaluator").state.best_metric))

    workflow.run()
    assert seen == [(2, stored["best_metric"])]
    assert (bundle / "models/model.pt").is_file()  # although the stored run's best weights are missing
