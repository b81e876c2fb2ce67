"""What can be checked of the CUDA graphs without a GPU. `tests/gpu` runs them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from medseg_networks import ConvWinUNet, RLUNet, RLUNetLoss2, WeightedLoss
from medseg_networks.training.optimizers import compute_directions
from medseg_networks.utils.cuda_graph import CudaGraphFunction
from tests.helpers import parse_configs


def build_trainer(bundle, phantoms, **options):
    return parse_configs(bundle, "train", dataset_dir=str(phantoms), **options).get_parsed_content("train#trainer")


@pytest.mark.parametrize(
    ("options", "expected"), [({}, True), ({"cuda_graphs": False}, False), ({"precision": "fp16"}, False)]
)
def test_cuda_graphs_option_selects_replay(untrained, phantoms, options, expected):
    trainer = build_trainer(untrained, phantoms, **options)
    assert isinstance(trainer._get_gradient_function(), CudaGraphFunction) == expected


def test_freezing_a_layer_discards_the_graph(untrained, phantoms):
    trainer = build_trainer(untrained, phantoms)
    graph = trainer._get_gradient_function()
    assert trainer._get_gradient_function() is graph
    trainer.network.head.requires_grad_(False)
    frozen_graph = trainer._get_gradient_function()
    assert frozen_graph is not graph
    trainer.network.head.eval()
    assert trainer._get_gradient_function() is not frozen_graph


@pytest.mark.parametrize(("kind", "loss"), [(RLUNet, RLUNetLoss2()), (ConvWinUNet, WeightedLoss())])
def test_a_step_reads_no_value_back(kind, loss):
    """Fake tensors have no values, and raise where a recording would."""
    network = kind(1, 3, width=8, depths=(2, 1, 1, 1), window=4, stem="hybrid")
    with FakeTensorMode(allow_non_fake_inputs=True):
        value = loss(network(torch.rand(2, 1, 40, 40)), torch.zeros(2, 1, 40, 40, dtype=torch.uint8))
        gradients = torch.autograd.grad(value, [weight for weight in network.parameters() if weight.ndim > 1])
        steps = compute_directions([torch.zeros_like(gradient) for gradient in gradients], 0.9, *gradients)
    assert [step.shape for step in steps] == [gradient.shape for gradient in gradients]
