"""The coarse pass that locates the structures changes no label, and saves windows."""

import numpy as np
import pytest
import torch

from medseg_networks import ModelSpace, SliceWindowInferer
from medseg_networks.inference.slabs import resample_stream
from medseg_networks.transforms.resampling import SliceResampler
from tests.helpers import assert_user_error, make_volume
from tests.inference.test_inferer import SPACE, classify_by_value

CPU = torch.device("cpu")


def segment_scan(scan, space=SPACE, spacing=(2, 1, 1), **options):
    """Return the prediction, and the number of windows that the network received."""
    window_counts = []

    def count_windows(windows):
        window_counts.append(len(windows))
        return 5 * classify_by_value(windows[:, :1])

    inferer = SliceWindowInferer(space, (24, 24), **options)
    return inferer.infer_case(make_volume(scan, spacing), count_windows, CPU), sum(window_counts)


@pytest.mark.parametrize("seed", range(16))
def test_locating_changes_no_label_or_probability_wherever_the_structure_lies(seed):
    random = np.random.default_rng(seed)
    scan = torch.zeros(1, *random.integers(50, 70, 3))
    corner = [random.choice([0, side - 12, random.integers(side - 12)]) for side in scan.shape[1:]]
    scan[(0, *(slice(start, start + 12) for start in corner))] = torch.randint(1, 4, (12, 12, 12)).float()
    space = ModelSpace(1.0, (0, 3), False, context=[(), (2.0,)][seed % 2], slice_spacing=[None, 1.5, 3.0][seed % 3])
    arguments = (scan, space, (2, *random.uniform(0.8, 1.4, 2)))
    expected, full_count = segment_scan(*arguments, save_probabilities=True)
    actual, located_count = segment_scan(*arguments, save_probabilities=True, locate_spacing=12)
    assert expected.mask.any()
    assert torch.equal(actual.mask, expected.mask)
    np.testing.assert_allclose(actual.probabilities.to_array(), expected.probabilities.to_array(), atol=3)
    assert located_count < full_count / 2


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("direction", [slice(None, 35), slice(35, None)])
def test_a_structure_that_leaves_the_box_between_two_sampled_slices_is_whole(axis, direction):
    scan = torch.zeros(1, 40, 70, 70)
    scan[:, 10:30, 33:37, 33:37] = 1
    scan[:, 21].movedim(axis, 1)[:, direction, 33:37] = 1
    assert torch.equal(segment_scan(scan, locate_spacing=12)[0].mask, scan)


def test_the_whole_scan_is_segmented_if_the_sampled_slices_show_nothing():
    scan = torch.zeros(1, 40, 70, 70)
    scan[:, 21, :5, :5] = 2
    assert torch.equal(segment_scan(scan, locate_spacing=12)[0].mask, scan)


@pytest.mark.parametrize("value", [-1, "far"])
def test_an_invalid_locate_spacing_is_rejected(value):
    with assert_user_error("locate_spacing must be a positive number"):
        SliceWindowInferer(SPACE, (24, 24), locate_spacing=value)


@pytest.mark.parametrize("seed", range(30))
def test_a_part_of_a_stream_gives_exactly_the_slices_that_depend_on_it_alone(seed):
    random = np.random.default_rng(seed)
    source_count, target_count, chunk_size = random.integers(2, 40, 3).tolist()
    start, stop = sorted(random.choice(source_count + 1, 2, replace=False).tolist())
    slices = torch.rand(source_count, 1)
    resampler = SliceResampler(source_count, target_count)
    expected = dict(enumerate(resampler.resample(slices, 0, target_count)))
    chunks = resample_stream(slices[start:stop].split(chunk_size), source_count, target_count, start)
    actual = {index: value for first, chunk in chunks for index, value in enumerate(chunk, first)}
    assert list(actual) == np.flatnonzero((resampler.starts >= start) & (resampler.stops <= stop)).tolist()
    torch.testing.assert_close(actual, {index: expected[index] for index in actual})
