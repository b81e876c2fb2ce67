"""The order of the handlers, weight averaging, and the state of the caller's process."""

import json
from copy import deepcopy

import pytest
import torch
from ignite.engine import Events

from medseg_networks.bundle.configs.generate import write_configs
from tests.helpers import TINY, assert_user_error, parse_configs

SMALL = {"network_def#width": 4, "batch_size": 2}


@pytest.fixture
def build_trainer(phantoms, tmp_path):
    def build_bundle_trainer(name, **options):
        write_configs(TINY, tmp_path / name)
        torch.manual_seed(0)
        parser = parse_configs(tmp_path / name, "train", dataset_dir=str(phantoms), **SMALL, **options)
        return parser.get_parsed_content("train#trainer")

    return build_bundle_trainer


@pytest.mark.slow
def test_handler_order_and_interruption_do_not_change_the_result(build_trainer, tmp_path):
    options = {"weight_averaging": 0.9, "resume": True}
    expected = build_trainer("expected", **options)
    expected.run()
    handlers = json.loads((tmp_path / "expected/configs/train.json").read_text())["train"]["handlers"]
    options["train#handlers"] = handlers[::-1]
    interrupted = build_trainer("reversed", **deepcopy(options))
    interrupted.add_event_handler(Events.EPOCH_COMPLETED, lambda: interrupted.terminate())
    interrupted.run()
    resumed = build_trainer("reversed", **options)
    resumed.run()
    assert (interrupted.state.epoch, resumed.state.epoch) == (1, 2)
    assert resumed.training_state.curves == expected.training_state.curves
    assert (tmp_path / "reversed/models/model.pt").read_bytes() == (tmp_path / "expected/models/model.pt").read_bytes()


@pytest.mark.slow
def test_moving_average_is_validated_and_saved(build_trainer, tmp_path):
    trainer = build_trainer("bundle", weight_averaging=0.2, epochs=1, steps_per_epoch=4)
    statistics_name = next(name for name in trainer.network.state_dict() if name.endswith("running_mean"))
    states = []
    for event in (Events.STARTED, Events.ITERATION_COMPLETED):
        trainer.add_event_handler(event, lambda: states.append(deepcopy(trainer.network.state_dict())))
    validated = []
    calls = []
    trainer.network.register_forward_hook(lambda module, *_: None if module.training else calls.append(module))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: validated.extend(calls))  # before the calibration
    trainer.run()
    saved = torch.load(tmp_path / "bundle/models/model.pt")
    for name in ("head.classify.0.bias", statistics_name):
        expected = states[0][name]
        for decay, state in zip((1 / 11, 2 / 12, 0.2, 0.2), states[1:], strict=True):
            expected = decay * expected + (1 - decay) * state[name]
        torch.testing.assert_close(saved[name], expected)
        assert not torch.allclose(saved[name], states[-1][name])
    assert set(validated) == {trainer.training_state.averaged_network}


@pytest.mark.parametrize("decay", [True, 1.0, "0,999"])
def test_invalid_decay_is_rejected(build_trainer, decay):
    with assert_user_error("weight_averaging must be"):
        build_trainer("bundle", weight_averaging=decay)


@pytest.mark.slow
def test_training_restores_the_cudnn_flag(build_trainer, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    trainer = build_trainer("bundle", epochs=1, validation_patients=[])
    flags = []
    trainer.add_event_handler(Events.STARTED, lambda: flags.append(torch.backends.cudnn.benchmark))
    trainer.run()
    assert (flags, torch.backends.cudnn.benchmark) == ([True], False)
