import json
import os
import socket

import pytest
import torch
from ignite.engine import Events

from medseg_networks import Predictor
from medseg_networks.bundle.spec import make_dice_ce_loss
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.demo.phantoms import write_phantoms
from medseg_networks.utils.cuda_graph import WARMUP_CALLS, CudaGraphFunction
from medseg_networks.utils.device import best_device, get_free_memory
from tests.helpers import compute_mean_dice, get_config_paths, read_voxels, run_python

pytestmark = pytest.mark.slow

SYNCHRONIZING_LOSS = "$lambda logits, label: (logits - label).square().mean() * min(1, 1 + label.max().item())"


@pytest.fixture
def build_trainer(untrained, phantoms, device):
    def build_bundle_trainer(**options):
        defaults = {"dataset_dir": phantoms, "device": device, "epochs": 1, "steps_per_epoch": 20, "precision": "fp32"}
        workflow = build_workflow(untrained, "train", **defaults | options)
        workflow.initialize()
        return workflow.parser.get_parsed_content("train#trainer")

    return build_bundle_trainer


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_weights_trained_on_a_gpu_segment_alike_on_both_devices(build_trainer, untrained, phantoms, device, precision):
    build_trainer(steps_per_epoch=200, batch_size=16, precision=precision).run()
    scan = phantoms / "phantom0.nii.gz"
    gpu_mask = Predictor(untrained, device, precision=precision)(scan).mask
    cpu_mask = Predictor(untrained, "cpu", precision="fp32")(scan).mask
    assert compute_mean_dice(gpu_mask, read_voxels(phantoms / "phantom0_gt.nii.gz")) > 0.8
    assert compute_mean_dice(gpu_mask, cpu_mask) > 0.99


@pytest.mark.parametrize("variant", ["default", "dice and ce", "slabs", "averaging", "self-training"])
def test_replayed_steps_learn_as_eager_ones_do(build_trainer, tmp_path, variant):
    write_phantoms(tmp_path / "unlabelled", count=2, first_seed=100)
    options = {
        "default": {},
        "dice and ce": {"loss": make_dice_ce_loss(batch=False)},
        "slabs": {"roi_size": [4, 64, 64]},
        "averaging": {"weight_averaging": 0.9},
        "self-training": {"unlabelled_dir": tmp_path / "unlabelled", "pseudo_label_threshold": 0.0},
    }[variant]
    trainers = []
    for cuda_graphs in (True, False):
        trainers.append(build_trainer(cuda_graphs=cuda_graphs, **options))
        trainers[-1].run()
    assert [trainer._graph.graph_count > 0 for trainer in trainers] == [True, False]
    replayed, eager = (trainer.training_state.curves[0] for trainer in trainers)
    assert replayed["train_loss"] == pytest.approx(eager["train_loss"], rel=0.05, abs=0.02)
    assert replayed["val_mean_dice"] == pytest.approx(eager["val_mean_dice"], abs=0.1)


def test_synchronizing_loss_runs_eagerly(build_trainer, tmp_path):
    (tmp_path / "overlay.json").write_text(json.dumps({"loss": SYNCHRONIZING_LOSS}))
    trainer = build_trainer(overlay=tmp_path / "overlay.json")
    trainer.run()
    assert (trainer.state.iteration, trainer._graph.graph_count, torch.cuda.get_sync_debug_mode()) == (20, 0, 0)


def test_layer_that_is_frozen_after_the_capture_stays_frozen(build_trainer):
    trainer = build_trainer()
    bias = trainer.network.head.classify[0].bias
    frozen = []
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=10), lambda: frozen.append(bias.requires_grad_(False) + 0)
    )
    trainer.run()
    assert trainer._graph.graph_count == 1
    assert torch.equal(bias, frozen[0])


def test_graph_pool_is_not_counted_as_free_memory(device):
    assert best_device().type == "cuda"
    pool_bytes = 2**30
    function = CudaGraphFunction(lambda x: [x.expand(pool_bytes // 4).clone().sum()])
    ones = torch.ones(1, device=device)
    for _ in range(WARMUP_CALLS):
        function(ones)
    torch.cuda.empty_cache()
    before = get_free_memory(ones.device)
    assert function(ones)[0].item() == pytest.approx(pool_bytes // 4)
    assert before - get_free_memory(ones.device) > 0.9 * pool_bytes


def test_two_gpus_train_over_nccl(untrained, phantoms):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    result = run_python(
        *("-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"),
        *("-m", "monai.bundle", "run", "--config_file", get_config_paths(untrained, "train multi_gpu_train")),
        *("--bundle_root", untrained, "--dataset_dir", phantoms, "--steps_per_epoch=100", "--batch_size=16"),
        env=os.environ | {"NCCL_SOCKET_IFNAME": "lo"},
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert "training on cuda:0" in result.stderr
    mask = Predictor(untrained)(phantoms / "phantom0.nii.gz").mask
    assert compute_mean_dice(mask, read_voxels(phantoms / "phantom0_gt.nii.gz")) > 0.8
