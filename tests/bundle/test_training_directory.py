"""The directories that a training writes to."""

import pytest
import torch

from medseg_networks import MedsegError, make_run_path
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.training_directory import prepare_training_directory
from medseg_networks.training.weights_files import lock_weights
from tests.helpers import assert_user_error, parse_configs, run_cli


def test_runs_of_the_same_second_have_different_directories(untrained):
    assert len({make_run_path(untrained) for _ in range(20)}) == 20
    assert len({parse_configs(untrained, "train").get_parsed_content("output_dir") for _ in range(2)}) == 2


def test_second_training_of_the_same_weights_is_rejected(untrained, phantoms):
    weights = untrained / "models/model.pt"
    with lock_weights(weights, fold=None), lock_weights(weights, fold=0):
        result = run_cli("train", untrained, "--data", phantoms)
    assert "another training is writing this file" in result.stderr
    with lock_weights(weights, fold=None):
        assert not weights.exists()


def test_new_copy_has_no_weights_that_look_like_a_result(tmp_path):
    with prepare_training_directory("rlunet_acdc", tmp_path / "copy") as bundle:
        assert not (bundle / "models/model.pt").exists()
        shipped = get_shipped_directory("rlunet_acdc") / "models/model.pt"
        assert (bundle / "models/initial/model.pt").read_bytes() == shipped.read_bytes()


@pytest.mark.slow
def test_new_copy_can_start_from_its_original_weights(trained, phantoms, tmp_path):
    with prepare_training_directory(str(trained), tmp_path / "copy") as bundle:
        options = {"dataset_dir": str(phantoms), "start_from": "@weights", "learning_rate": 0, "epochs": 1}
        parse_configs(bundle, "train", **options).get_parsed_content("train#trainer").run()
    original = trained / "models/model.pt"
    assert torch.equal(*(torch.load(path)["head.classify.0.bias"] for path in (original, bundle / "models/model.pt")))
    assert [path.read_bytes() for path in (bundle / "models/previous").iterdir()] == [original.read_bytes()]


@pytest.mark.parametrize("exists", [True, False])
def test_failed_training_removes_only_what_it_created(tmp_path, exists):
    output = tmp_path / "output"
    if exists:
        output.mkdir()
    with assert_user_error("failed"), prepare_training_directory("rlunet_acdc", output):
        raise MedsegError("failed")
    assert list(tmp_path.rglob("*")) == ([output] if exists else [])
