from functools import partial

import numpy as np
import pytest
import torch
from monai.metrics import regression

from medseg_networks import RLUNetLoss1, RLUNetLoss2, WeightedLoss
from medseg_networks.losses.ms_ssim import compute_ms_ssim
from tests.helpers import assert_user_error

LOSSES = [RLUNetLoss1, RLUNetLoss2, WeightedLoss]
either_form = pytest.mark.parametrize("sigmoid", [False, True], ids=["softmax", "sigmoid"])


def make_example(sigmoid, size=(6, 5)):
    """Logits, the label, and the probabilities and 0/1 truth that the equations speak of."""
    logits = 2 * torch.randn(2, 3, *size)
    if sigmoid:
        label = (torch.rand_like(logits) > 0.6).byte()
        return logits, label, logits.sigmoid(), label.float()
    label = torch.randint(3, (2, 1, *size), dtype=torch.uint8)
    return logits, label, logits.softmax(1), torch.cat([label == c for c in range(3)], 1).float()


@either_form
def test_each_loss_equals_its_equation(sigmoid):
    logits, label, p, y = make_example(sigmoid)
    pairs = [list(zip(p[:, c].flatten().tolist(), y[:, c].flatten().tolist(), strict=True)) for c in range(3)]
    dice = np.mean([1 - 2 * sum(a * b for a, b in c) / sum(a * a + b * b for a, b in c) for c in pairs])
    right = np.array([a if b else 1 - a for c in pairs for a, b in c if b or sigmoid])
    ce = -np.log(right).mean()
    focal = -((1 - right) ** 2 * np.log(right)).mean()

    assert RLUNetLoss1(sigmoid)(logits, label) == pytest.approx(0.3 * ce + 0.7 * dice, abs=1e-4)
    assert RLUNetLoss2(sigmoid)(logits, label) == pytest.approx(4 * np.log(dice**2) + np.log(focal**2), abs=1e-4)
    expected = 2 * ce + 3 * dice + 5 * (1 - compute_ms_ssim(p, y).item())
    assert WeightedLoss(2, 3, 5, sigmoid)(logits, label) == pytest.approx(expected, abs=1e-4)


def test_ms_ssim_agrees_with_monai():
    x = torch.nn.functional.interpolate(torch.rand(1, 1, 12, 12), (176, 192), mode="bilinear")
    y = (0.7 * x + 0.3 * torch.rand_like(x)).clamp(0, 1)
    assert compute_ms_ssim(x, y) == pytest.approx(regression.compute_ms_ssim(x, y, spatial_dims=2).item(), abs=1e-4)
    assert compute_ms_ssim(x, x) == pytest.approx(1, abs=1e-4)


@either_form
@pytest.mark.parametrize("build", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["empty", "empty and right", "right", "opposite"])
@pytest.mark.parametrize("size", [(1, 3), (161, 170)])
def test_finite_on_extreme_input(build, sigmoid, dtype, case, size):
    logits, label, _, truth = make_example(sigmoid, size)
    if case.startswith("empty"):
        label = torch.zeros_like(label)
        truth = torch.zeros_like(truth)
        truth[:, 0] = not sigmoid
    if case != "empty":
        logits = (2 * truth - 1) * (-1000 if case == "opposite" else 1000)
    logits = logits.to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype=dtype, enabled=dtype != torch.float32):
        loss = build(sigmoid=sigmoid)(logits, label)
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


@either_form
@pytest.mark.parametrize("build", [*LOSSES, partial(WeightedLoss, ce=0, dice=0)])
def test_a_better_prediction_costs_less(build, sigmoid):
    logits, label, _, truth = make_example(sigmoid, (32, 32))
    loss = build(sigmoid=sigmoid)
    assert loss(logits + 6 * (2 * truth - 1), label) < loss(logits + 2 * truth - 1, label)


def test_one_hot_labels_equal_indices():
    logits, label, _, truth = make_example(False)
    assert RLUNetLoss2()(logits, label) == RLUNetLoss2()(logits, truth)


def test_outputs_are_summed_with_their_weights():
    first, label, *_ = make_example(False)
    second = torch.randn_like(first)
    single = WeightedLoss()
    both = WeightedLoss(output_weights=[1, 0.25])(torch.stack([first, second], 1), label)
    torch.testing.assert_close(both, single(first, label) + 0.25 * single(second, label))


def test_mistakes_that_would_train_on_nothing_are_refused():
    logits, label, *_ = make_example(False)
    with assert_user_error("softmax over one channel"):
        RLUNetLoss1()(logits[:, :1], label)
    with assert_user_error("does not fit"):
        RLUNetLoss1(sigmoid=True)(logits, label)
    with assert_user_error("4 output_weights"):
        WeightedLoss(output_weights=[1] * 4)(logits, label)
    with assert_user_error("not all 0"):
        WeightedLoss(0, 0, 0)
