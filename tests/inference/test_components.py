import numpy as np
import pytest
import torch
from skimage.measure import label as label_components

from medseg_networks import SliceWindowInferer
from medseg_networks.inference.components import remove_small_components
from tests.helpers import assert_user_error, make_volume
from tests.inference.test_inferer import SPACE, classify_by_value


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_components_under_the_fraction_are_removed(seed, together):
    random = np.random.default_rng(seed)
    mask = random.choice(np.uint8([0, 1, 4]), random.integers(1, 20, 3), p=[0.86, 0.07, 0.07])
    fraction = random.choice([0.1, 0.5, 1])
    expected = np.zeros_like(mask)
    for inside in [mask > 0] if together else [mask == 1, mask == 4]:
        component_ids = label_components(inside)
        components = [component_ids == number for number in range(1, component_ids.max() + 1)]
        for component in components:
            expected[component] = mask[component] * (component.sum() >= fraction * max(map(np.sum, components)))
    remove_small_components(mask, fraction, together)
    np.testing.assert_array_equal(mask, expected)


def test_components_do_not_wrap_around_the_borders():
    mask = np.zeros((3, 9, 9), np.uint8)
    mask[0, 3:, 6:] = 1
    expected = mask.copy()
    mask[0, 4, 0] = mask[1, 0, 8] = 1
    remove_small_components(mask, 0.25)
    np.testing.assert_array_equal(mask, expected)


def test_the_inferer_removes_small_components_across_slices_and_keeps_a_small_structure():
    scan = torch.zeros(1, 1, 4, 16, 16, dtype=torch.uint8)
    scan[..., :3, :4, :4] = 1
    scan[..., 3, 4, 4] = 1
    scan[..., 0, 9, 9] = 2
    noisy = scan.clone()
    noisy[..., 3, 12:14, 12:14] = 1
    assert torch.equal(SliceWindowInferer(SPACE, (16, 16), min_piece=0.25)(make_volume(noisy), classify_by_value), scan)
    assert torch.equal(SliceWindowInferer(SPACE, (16, 16))(make_volume(noisy), classify_by_value), noisy)
    with assert_user_error("between 0 and 1, got 25"):
        SliceWindowInferer(SPACE, (16, 16), min_piece=25)
