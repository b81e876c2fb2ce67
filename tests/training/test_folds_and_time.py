import csv
from itertools import count

import pytest
import torch
from ignite.engine import Events

from medseg_networks import Split, load_weights, segment
from medseg_networks.bundle.workflow import build_workflow, run_workflow
from medseg_networks.models.checkpoint import verify_weights
from medseg_networks.training.handlers import time_budget
from tests.helpers import assert_user_error, parse_configs


def test_each_patient_is_validated_in_one_fold_and_test_patients_in_none(download):
    splits = [Split(download("busi"), "busi", "_mask", test_patients=["benign (1)"], fold=k, folds=3) for k in range(3)]
    subsets = [
        [{case["case"] for case in split.cases(subset)} for subset in ("training", "validation")] for split in splits
    ]
    everyone = {case["case"] for case in splits[0].cases("all")} - {"benign (1)"}
    assert sorted(case for _, held_out in subsets for case in held_out) == sorted(everyone)
    assert all(training == everyone - held_out and len(held_out) == 3 for training, held_out in subsets)
    with assert_user_error("fold must be one of"):
        Split(download("busi"), "busi", "_mask", fold=5)


@pytest.mark.slow
def test_the_bundle_averages_the_folds_that_have_finished(untrained, phantoms):
    def load_network(path):
        network = parse_configs(untrained, "inference").get_parsed_content("network_def").eval()
        load_weights(network, untrained / path)
        return network

    for fold, options in {0: {}, 3: {"spacing": 3.0}, 1: {}, 2: {}}.items():
        run_workflow(untrained, "train", dataset_dir=phantoms, epochs=1, folds=4, fold=fold, **options)
    image = torch.rand(2, 1, 64, 64)
    ensemble = load_network("models/model.pt")
    mean = torch.stack([load_network(f"models/folds/{fold}/model.pt")(image) for fold in range(3)]).mean(0)
    torch.testing.assert_close(ensemble(image), mean)
    torch.testing.assert_close(torch.jit.script(ensemble)(image), mean)
    assert segment(untrained, phantoms / "phantom0.nii.gz").mask.ndim == 3

    host_network = parse_configs(untrained, "inference").get_parsed_content("network_def").eval()
    state = torch.load(untrained / "models/model.pt")
    host_network.load_state_dict(state, strict=True)
    torch.testing.assert_close(host_network(image), mean)
    host_network.load_state_dict({name: value for name, value in state.items() if "others.1" not in name})
    with assert_user_error("lacks members"):
        parse_configs(untrained, "inference").get_parsed_content("inferer").wrap_network(host_network, "a")
    ensemble.others[1].head.classify[0].bias.data += 1
    with assert_user_error("only in part"):
        verify_weights(ensemble)

    run_workflow(untrained, "train", dataset_dir=phantoms, epochs=1, start_from=untrained / "models/model.pt")
    assert not len(load_network("models/model.pt").others)


@pytest.mark.slow
def test_the_schedule_is_fitted_into_the_minutes_across_a_stop(untrained, phantoms, tmp_path, monkeypatch):
    ticks = count(0, 4)  # Each step and each validation takes four seconds.
    rates = []
    monkeypatch.setattr(time_budget, "monotonic", lambda: next(ticks))

    def run_training(stop_at=None):
        options = {"dataset_dir": phantoms, "output_dir": tmp_path, "minutes": 2, "steps_per_epoch": 5, "resume": True}
        trainer = build_workflow(untrained, "train", **options).parser.get_parsed_content("train#trainer")
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: rates.append(trainer.optimizer.param_groups[0]["lr"])
        )
        trainer.add_event_handler(
            Events.EPOCH_COMPLETED, lambda: trainer.state.epoch == stop_at and trainer.terminate()
        )
        trainer.run()
        return trainer.training_state

    assert run_training(stop_at=2).elapsed_seconds == 44
    state = run_training()
    assert (state.elapsed_seconds, state.progress, len(rates)) == (96, 1, 22)  # 26 seconds are left for the end.
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert (rates[2], rates[-1] < 0.001) == (pytest.approx(0.01, rel=0.1), True)
    rows = list(csv.DictReader((tmp_path / "curves.csv").read_text().splitlines()))
    assert [(row["epoch"], bool(row["val_mean_dice"])) for row in rows[::4]] == [("1", True), ("5", True)]
    run_training()
    assert len(rates) == 22
