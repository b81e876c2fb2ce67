import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference

from medseg_networks import RLUNet, SliceWindowInferer, load_weights, save_weights
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.inference.tiling import Tiling
from tests.helpers import assert_user_error, make_volume, parse_configs
from tests.inference.test_inferer import SPACE

CPU = torch.device("cpu")


def draw_arguments(seed):
    random = np.random.default_rng(seed)
    size = random.integers(3, 60, 2).tolist()
    roi_size = random.integers(8, 30, 2).tolist()
    return torch.rand(random.integers(1, 4), 2, *size), roi_size, (0.25, 0.5, 0)[seed % 3], int(random.integers(1, 9))


@pytest.mark.parametrize("seed", range(12))
def test_unmirrored_windows_equal_monais(seed):
    (images, roi_size, overlap, batch_size) = draw_arguments(seed)
    network = torch.nn.Conv2d(2, 3, 5, padding=2)
    with torch.no_grad():
        actual = Tiling(images.shape[2:], roi_size, overlap, (), CPU).compute_logits(images, network, batch_size)
        torch.testing.assert_close(actual, sliding_window_inference(images, roi_size, 4, network, overlap, "gaussian"))


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
@pytest.mark.parametrize("seed", range(6))
def test_mirrored_logits_are_flipped_back(seed, axes):
    images, roi_size, overlap, batch_size = draw_arguments(seed)
    scores = Tiling(images.shape[2:], roi_size, overlap, axes, CPU).compute_logits(images, torch.square, batch_size)
    torch.testing.assert_close(scores, images.square())


def test_a_single_window_is_run_both_ways_and_several_are_mirrored_alternately():
    images = torch.rand(2, 1, 9, 12)
    network = torch.nn.Conv2d(1, 2, 3, padding=1).requires_grad_(False)
    scores = Tiling((9, 12), (9, 12), 0.25, [0], CPU).compute_logits(images, network, 8)
    torch.testing.assert_close(scores, (network(images) + network(images.flip(2)).flip(2)) / 2)
    plain, mirrored = (Tiling((30, 20), (9, 12), 0.25, axes, CPU) for axes in ([], [0, 1]))
    assert len(plain) == len(mirrored)
    assert [top.mirrored for top in mirrored.tops] == [False, True, False, True, False]


@pytest.mark.parametrize(("options", "axes"), [({}, [0, 1]), ({"rotation_degrees": 30}, [0]), ({"mirror": False}, [])])
@pytest.mark.slow
def test_windows_are_mirrored_only_as_training_mirrored_them(untrained, phantoms, options, axes):
    run_workflow(untrained, "train", dataset_dir=phantoms, epochs=1, **options)
    get_entry = parse_configs(untrained, "inference").get_parsed_content
    load_weights(get_entry("network"), get_entry("weights"))
    assert get_entry("inferer").get_mirror_axes(get_entry("network")) == axes


def test_weights_without_a_record_follow_the_option(tmp_path):
    save_weights(network := RLUNet(1, 2, width=8, depths=(1, 1, 1, 1)), tmp_path / "model.pt")
    load_weights(network, tmp_path / "model.pt")
    windows = []
    scan = make_volume(torch.rand(1, 1, 1, 32, 32))
    network.eval().register_forward_pre_hook(lambda _, inputs: windows.extend(inputs[0]))
    SliceWindowInferer(SPACE, (32, 32), mirror_axes=[1])(scan, network)
    plain, mirrored = windows
    assert torch.equal(plain.flip(2), mirrored)
    with assert_user_error("mirror_axes must be"):
        SliceWindowInferer(SPACE, (8, 8), mirror_axes=True)
