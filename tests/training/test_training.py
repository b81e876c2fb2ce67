"""Training through a bundle's train.json."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from ignite.engine import Events
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from medseg_networks import load_weights
from medseg_networks.bundle.configs.generate import write_configs
from medseg_networks.bundle.workflow import run_workflow
from tests.helpers import TINY, assert_user_error, parse_configs, read_voxels, save_nifti

pytestmark = pytest.mark.slow


@pytest.fixture
def trainer(untrained, phantoms):
    def build_trainer(**options):
        torch.manual_seed(0)
        return parse_configs(untrained, "train", dataset_dir=str(phantoms), **options).get_parsed_content(
            "train#trainer"
        )

    return build_trainer


def read_saved_bias(bundle):
    return torch.load(bundle / "models/model.pt")["head.classify.0.bias"]


def test_a_run_reports_progress_and_writes_curves_and_weights(untrained, phantoms, capsys):
    run_workflow(untrained, "train", dataset_dir=phantoms, epochs=3, val_interval=2)
    log = capsys.readouterr().err
    assert "epoch 2/3" in log
    assert " left" in log
    assert str(untrained / "models/model.pt") in log
    (run,) = (untrained / "runs").iterdir()
    curves = EventAccumulator(str(run)).Reload()
    assert [point.step for point in curves.Scalars("train_loss")] == [1, 2, 3]
    assert [point.step for point in curves.Scalars("val_mean_dice")] == [2, 3]
    assert sorted(path.name for path in untrained.iterdir()) == ["configs", "models", "runs"]


def test_the_same_seed_gives_the_same_weights_and_earlier_ones_are_kept(untrained, phantoms):
    files = []
    for seed in (1, 2, 1):
        run_workflow(untrained, "train", dataset_dir=phantoms, seed=seed)
        files.append((untrained / "models/model.pt").read_bytes())
    assert files[0] == files[2] != files[1]
    assert [file.read_bytes() for file in sorted((untrained / "models/previous").iterdir())] == files[:2]


def test_the_best_epoch_is_kept_rather_than_the_last(untrained, trainer):
    scores = iter([0.2, 0.9, 0.5])

    class Scripted:
        def attach(self, engine, name):
            engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update({name: next(scores)}))

    engine = trainer(epochs=3, **{"validate#key_metric#val_mean_dice": Scripted()})
    biases = []
    engine.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: biases.append(engine.network.head.classify[0].bias.clone())
    )
    engine.run()
    assert [torch.equal(read_saved_bias(untrained), bias) for bias in biases] == [False, True, False]


def test_the_schedule_follows_the_trainers_epochs(trainer):
    engine = trainer(steps_per_epoch=4, **{"train#trainer#max_epochs": 3, "train#handlers#1#warmup": 0.25})
    rates = []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: rates.append(engine.optimizer.param_groups[0]["lr"]))
    engine.run()
    np.testing.assert_allclose(rates, [0.01 * min(1, (n + 1) / 3) * (1 - n / 12) ** 0.9 for n in range(12)])


def test_a_batch_that_does_not_fit_is_split_into_micro_batches_with_the_same_gradient(trainer, monkeypatch):
    without_batch_statistics = {
        "network_def": {"_target_": "medseg_networks.ConvWinUNet", "in_channels": 1, "out_channels": 4, "width": 8},
        "loss": {"_target_": "medseg_networks.WeightedLoss", "dice": 0, "ssim": 0},
    }
    runs = []
    for free in (2**40, 2**10):
        monkeypatch.setattr("medseg_networks.training.micro_batches.get_free_memory", lambda _, free=free: free)
        runs.append(trainer(epochs=1, steps_per_epoch=1, batch_size=7, precision="fp32", **without_batch_statistics))
        runs[-1].run()
    assert [run.training_state.micro_batch_count for run in runs] == [1, 3]
    torch.testing.assert_close(*([p.grad for p in run.network.parameters()] for run in runs), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_trains_with_clipped_gradients(trainer, precision):
    engine = trainer(precision=precision, epochs=1, steps_per_epoch=10, batch_size=2, validation_patients=[])
    before = engine.network.head.classify[0].bias.clone()
    engine.run()
    assert engine.state.output["pred"].dtype == engine.dtype
    assert not torch.equal(engine.network.head.classify[0].bias, before)
    assert torch.nn.utils.get_total_norm([p.grad for p in engine.network.parameters()]) == pytest.approx(1, abs=1e-3)


def test_a_nan_loss_stops_the_run_before_anything_is_saved(untrained, trainer):
    with assert_user_error("not finite in epoch 1"):
        trainer(loss="$lambda pred, label: pred.mean() * float('nan')").run()
    assert not (untrained / "models/model.pt").exists()


def test_a_bad_validation_case_is_rejected_before_the_first_step(untrained, phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    save_nifti(data / "phantom1_gt.nii.gz", read_voxels(data / "phantom1_gt.nii.gz")[1:])
    engine = parse_configs(untrained, "train", dataset_dir=str(data)).get_parsed_content("train#trainer")
    with assert_user_error("phantom1_gt.nii.gz: its grid"):
        engine.run()
    assert engine.state.iteration == 0


def test_no_data_and_no_epochs_are_rejected(untrained, trainer):
    with assert_user_error("give --dataset_dir"):
        run_workflow(untrained, "train")
    with assert_user_error("epochs must be"):
        trainer(epochs=0)


@pytest.mark.parametrize("fine_tune", [False, True])
def test_training_starts_from_random_weights_unless_start_from_is_set(untrained, trained, trainer, fine_tune):
    shutil.copytree(trained / "models", untrained / "models")
    engine = trainer(learning_rate=0, start_from="@weights" if fine_tune else None)
    engine.run()
    assert torch.equal(read_saved_bias(untrained), read_saved_bias(trained)) == fine_tune
    load_weights(engine.network, untrained / "models/model.pt")


def test_weights_of_single_slices_start_a_network_that_sees_neighbours(untrained, trained, trainer):
    write_configs(replace(TINY, context=(10.0,)), untrained)
    engine = trainer(start_from=str(trained / "models/model.pt"))
    started = []
    windows = torch.rand(2, 3, 64, 64)
    before = parse_configs(trained, "inference").get_parsed_content("network").eval()
    load_weights(before, trained / "models/model.pt")
    engine.add_event_handler(Events.STARTED, lambda: started.append(engine.network.eval()(windows)))
    engine.run()
    torch.testing.assert_close(started[0], before(windows[:, :1]), atol=1e-4, rtol=1e-4)
    assert engine.network.encoder.detail[0].weight[:, 1:].all()
    trainer(start_from="@weights").run()  # which have seen neighbours
