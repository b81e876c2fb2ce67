import numpy as np
import pytest
import torch

from medseg_networks import ModelSpace, ToModelSpaced
from medseg_networks.transforms.resampling import resize_slices, to_labels
from tests.helpers import assert_user_error, make_volume

SPACE = ModelSpace(1.5, (0.5, 99), percentiles=True)


@pytest.mark.parametrize("seed", range(12))
def test_resampling_there_and_back_shifts_nothing(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(90, 140, 2)
    spacing = random.uniform(0.5, 2.5, 2)
    rows, columns = np.indices(shape)
    disc = torch.tensor(np.hypot(rows - random.uniform(35, 55), columns - random.uniform(35, 55)) < 25)[None, None]
    sample = {"image": make_volume(disc.float(), (8, *spacing)), "label": make_volume(disc.byte(), (8, *spacing))}
    prepared = ToModelSpaced(SPACE)(sample)
    np.testing.assert_allclose(prepared["image"].shape[2:], shape * spacing / 1.5, atol=0.51)
    for key in sample:
        inside = prepared[key].float()
        back = to_labels(torch.cat([1 - inside, inside], 1), shape.tolist())
        assert (back[0].nonzero().float().mean(0) - disc[0, 0].nonzero().float().mean(0)).abs().max() < 0.25


def scale_scan(scan, space=SPACE):
    return space.convert_slices(scan.transpose(0, 1), space.compute_limits(scan), scan.shape[2:])


def test_the_scanners_units_and_empty_margins_do_not_change_the_contrast():
    scan = torch.rand(1, 4, 50, 50).square()
    scan[..., :5] = 0
    torch.testing.assert_close(scale_scan(scan * 3000 + 70), scale_scan(scan), atol=1e-5, rtol=0)
    padded = torch.nn.functional.pad(scan, (0, 200))
    torch.testing.assert_close(scale_scan(padded)[..., :50], scale_scan(scan), atol=1e-5, rtol=0)


def test_a_fixed_window_leaves_the_input_untouched():
    scan = torch.tensor([-3024.0, -125, 75, 900]).reshape(1, 1, 1, 4)
    assert scale_scan(scan, ModelSpace(1, (-125, 275), percentiles=False)).flatten().tolist() == [0, 0, 0.5, 1]
    assert scan.min() == -3024


def test_a_nearly_constant_volume_scales_to_finite_values():
    scan = torch.zeros(1, 9, 300, 300)
    scan[0, 1, 1, 1] = 7
    assert scale_scan(scan).sum() == 1


def test_an_absurd_field_of_view_is_refused():
    with assert_user_error("scan: slices 20480 mm wide"):
        SPACE.compute_slice_size((1, 9, 512, 512), np.diag([10.0, 40, 40, 1]), "scan")


@pytest.mark.parametrize("shells", [None, [2, 1, 3]])
@pytest.mark.parametrize("seed", range(8))
def test_resampling_only_at_the_borders_gives_the_same_labels(monkeypatch, seed, shells):
    random = np.random.default_rng(seed)
    small = random.integers(1, 40, 2)
    size = (small * random.uniform(1.6, 5, 2)).astype(int) + 1
    scores = resize_slices(torch.randn(3, 3, 5, 5, generator=torch.Generator().manual_seed(seed)), small.tolist())
    whole = to_labels(scores, size.tolist(), shells)
    monkeypatch.setattr("medseg_networks.transforms.resampling.MIN_VALUES_FOR_BOUNDARIES", 0)
    monkeypatch.setattr("medseg_networks.transforms.resampling.resize_slices", None)
    assert (to_labels(scores, size.tolist(), shells) != whole).sum() <= 1  # a tie, to rounding
