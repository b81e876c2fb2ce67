"""multi_gpu_train.json under torchrun, with two processes over gloo."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents

from medseg_networks.bundle.workflow import run_workflow
from tests.helpers import assert_user_error, get_config_paths, parse_configs, run_python

pytestmark = pytest.mark.slow


class Recorder:
    """A handler that saves what its process did, and a copy of each epoch's resume state."""

    def __init__(self, directory, validator):
        self.path = Path(directory, f"rank{os.environ['RANK']}.pt")
        self.validator = validator
        self.observations = {"validated": [], "images": [], "opened": []}

    def attach(self, trainer):
        sys.addaudithook(self.record_file)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.record_batch)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self.save_observations)
        self.validator.add_event_handler(IterationEvents.FORWARD_COMPLETED, self.record_case)

    def record_file(self, event, arguments):
        if event == "open" and "/bundle/" in str(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.observations["opened"].append(str(arguments[0]))

    def record_batch(self, trainer):
        self.observations["images"].append(trainer.state.output["image"])

    def record_case(self):
        self.observations["validated"].append(int(self.validator.state.output["label"].count_nonzero()))

    def save_observations(self, trainer):
        score = self.validator.state.metrics["val_mean_dice"]
        torch.save(
            self.observations | {"weights": trainer.network.module.state_dict(), "score": float(score)}, self.path
        )
        if trainer.state.rank == 0:
            directory = self.path.parent
            shutil.copy(directory / "bundle/models/resume/model.pt", directory / f"state_{trainer.state.epoch}.pt")


def run_torchrun(bundle, data, *options):
    handlers = json.loads((bundle / "configs/train.json").read_text())["train"]["handlers"]
    recorder = {"_target_": f"{__name__}.Recorder", "directory": str(bundle.parent), "validator": "@validate#evaluator"}
    (overlay := bundle.parent / "recorder.json").write_text(json.dumps({"train#handlers": [*handlers, recorder]}))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    files = str([*get_config_paths(bundle, "train multi_gpu_train"), str(overlay)])
    run = ["-m", "monai.bundle", "run", "--config_file", files, "--bundle_root", bundle, "--dataset_dir", data]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = run_python(*launch, *run, *options, cwd=Path(__file__).parents[2], env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stderr, [torch.load(bundle.parent / f"rank{rank}.pt") for rank in range(2)]


def test_replicas_stay_equal_each_case_is_validated_once_and_one_process_writes(untrained, phantoms):
    held_out = ["phantom0", "phantom1", "phantom2"]
    options = ["--validation_patients", str(held_out), "--epochs", 1, "--steps_per_epoch", 40, "--batch_size", 6]
    log, (main, other) = run_torchrun(untrained, phantoms, *options)
    torch.testing.assert_close(main["weights"], other["weights"], rtol=0, atol=0)
    assert len(main["images"][0]) == len(other["images"][0]) == 3
    assert not torch.equal(main["images"][0], other["images"][0])

    single_process = parse_configs(untrained, "train", dataset_dir=str(phantoms), validation_patients=held_out)
    single_process.get_parsed_content("network").load_state_dict(main["weights"])
    validator = single_process.get_parsed_content("validate#evaluator")
    cases = [int(case["label"].count_nonzero()) for case in validator.data_loader]
    assert (main["validated"], other["validated"]) == (cases[::2], cases[1::2])
    assert len(list((untrained / "runs").rglob("run.json"))) == log.count("epoch 1/1") == 1
    validator.run()
    assert main["score"] == other["score"] == pytest.approx(validator.state.metrics["val_mean_dice"], abs=0.002)
    assert main["opened"]
    assert not other["opened"]
    run_workflow(untrained, "inference", dataset_dir=phantoms / "phantom0.nii.gz")


def test_two_processes_with_one_validation_case_resume_exactly(untrained, phantoms):
    _, uninterrupted = run_torchrun(untrained, phantoms)
    assert [len(process["validated"]) for process in uninterrupted] == [2, 0]
    (untrained.parent / "state_1.pt").replace(untrained / "models/resume/model.pt")
    _, resumed = run_torchrun(untrained, phantoms, "--resume", "True")
    for process in resumed:
        assert len(process["images"]) == 2
        torch.testing.assert_close(process["weights"], uninterrupted[0]["weights"], rtol=0, atol=0)


def test_the_overlay_and_torchrun_need_each_other(untrained, phantoms, monkeypatch):
    with assert_user_error("needs torchrun"):
        run_workflow(untrained, "train", untrained / "configs/multi_gpu_train.json", dataset_dir=phantoms)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with assert_user_error("add multi_gpu_train.json after"):
        run_workflow(untrained, "train", dataset_dir=phantoms)
