from copy import deepcopy

import pytest
import torch
from torch import nn

from medseg_networks import Muon
from medseg_networks.training.optimizers import NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS, orthogonalize_matrices


def test_singular_values_end_near_one():
    for shape in ((3, 16, 90), (2, 70, 20)):
        values = torch.linalg.svdvals(orthogonalize_matrices(1e-3 * torch.randn(shape)).float())
        assert 0.6 < values.min() <= values.max() < 1.3


def test_kernels_step_as_in_torchs_muon_and_vectors_as_in_adamw():
    convs = nn.Sequential(nn.Conv2d(4, 16, 3), nn.Conv2d(4, 16, 3)).to(memory_format=torch.channels_last)
    matrix, bias = (nn.Parameter(p.detach().clone()) for p in (convs[1].weight.flatten(1), convs[1].bias))
    start = matrix.detach().clone()
    optimizers = [
        Muon(convs.parameters(), lr=0.01, weight_decay=0.5),
        torch.optim.Muon([matrix], lr=0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([bias], lr=0.01, betas=(0.9, 0.99), weight_decay=0),
    ]
    for _ in range(4):
        for parameter in convs.parameters():
            parameter.grad = torch.randn_like(parameter)
        matrix.grad, bias.grad = convs[1].weight.grad.flatten(1).clone(), convs[1].bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (convs[1].weight.flatten(1) - matrix).norm() < 0.05 * (matrix - start).norm()
    torch.testing.assert_close(convs[1].bias, bias)


def test_its_state_can_be_saved_and_restored():
    def run_step(layer, optimizer):
        optimizer.zero_grad()
        layer(torch.eye(12)).square().sum().backward()
        optimizer.step()

    layer = nn.Linear(12, 12)
    run_step(layer, optimizer := Muon(layer.parameters()))
    copied_layer = deepcopy(layer)
    restored = Muon(copied_layer.parameters())
    restored.load_state_dict(deepcopy(optimizer.state_dict()))
    run_step(layer, optimizer)
    run_step(copied_layer, restored)
    torch.testing.assert_close(copied_layer.state_dict(), layer.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("rank", [1, 4, 32])
def test_a_wide_matrix_gets_the_polynomial_of_its_singular_values_even_at_low_rank(rank, monkeypatch):
    monkeypatch.setattr("medseg_networks.training.optimizers.select_dtype", lambda _: torch.float32)
    matrices = torch.randn(2, 32, rank) @ torch.randn(2, rank, 288)
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        values = a * values + b * values**3 + c * values**5
    expected = (left * values[:, None] @ right).float()
    assert (orthogonalize_matrices(matrices) - expected).norm() < 0.005 * expected.norm()
