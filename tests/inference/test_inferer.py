import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from medseg_networks import ModelSpace, RLUNet, SliceWindowInferer, load_weights, save_weights
from tests.helpers import assert_user_error, make_volume

SPACE = ModelSpace(1.0, (0, 3), percentiles=False)


def classify_by_value(windows):
    """A network whose right answer is known: the class is the voxel's value."""
    return -(3 * windows - torch.arange(4)[:, None, None]).square()


@pytest.mark.parametrize("seed", range(12))
def test_every_voxel_gets_its_own_label_at_any_size(seed):
    random = np.random.default_rng(seed)
    truth = torch.randint(4, (2, 1, *random.integers(1, [7, 70, 70])), dtype=torch.uint8)
    inferer = SliceWindowInferer(SPACE, random.integers(8, 40, 2).tolist(), batch_size=int(random.integers(1, 9)))
    mask = inferer(inputs=make_volume(truth), network=classify_by_value, unused=None)
    assert isinstance(mask, MetaTensor)
    assert mask.dtype == torch.uint8
    assert torch.equal(mask, truth)


def test_the_network_sees_model_pixels_and_the_mask_is_on_the_input_grid():
    scan = torch.zeros(1, 1, 2, 80, 20)
    recorded = []
    scan[..., 20:60, 5:15] = 1
    inferer = SliceWindowInferer(SPACE, (40, 40))
    mask = inferer(make_volume(scan, (8, 0.5, 2)), lambda x: recorded.append(x) or classify_by_value(x))
    assert (recorded[0][0] > 1 / 6).sum() == pytest.approx(20 * 20, abs=4)
    assert (mask != scan).sum() <= 8


def test_scores_exist_only_for_a_few_slices_at_a_time(monkeypatch):
    from medseg_networks.inference import volumes as module

    chunk_sizes = []
    to_labels = module.to_labels
    monkeypatch.setattr(
        module, "to_labels", lambda scores, *rest: chunk_sizes.append(len(scores)) or to_labels(scores, *rest)
    )
    SliceWindowInferer(SPACE, (16, 16), batch_size=8)(make_volume(torch.ones(1, 1, 51, 24, 24)), classify_by_value)
    assert sorted(chunk_sizes) == [1] + [2] * 25


def test_batches_shrink_with_the_free_memory(monkeypatch):
    inferer = SliceWindowInferer(SPACE, (160, 160))
    sizes = []
    for free in (2**36, 2**28, 2**20):
        monkeypatch.setattr("medseg_networks.inference.windows.get_free_memory", lambda _, free=free: free)
        sizes.append(inferer.get_batch_size(torch.device("cpu")))
    assert sizes[0] > sizes[1] > sizes[2] == 1


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_the_inferer_itself_sets_the_precision(precision, dtype):
    conv = torch.nn.Conv2d(1, 2, 1).eval()
    recorded = []
    conv.register_forward_hook(lambda _, __, out: recorded.append(out.dtype))
    SliceWindowInferer(SPACE, (8, 8), precision=precision)(make_volume(torch.rand(1, 1, 1, 8, 8)), conv)
    assert recorded == [dtype]


@pytest.mark.parametrize("form", [lambda network: network, torch.jit.script], ids=["eager", "torchscript"])
def test_no_mask_from_untrained_or_altered_weights(tmp_path, form):
    network = RLUNet(1, 2, width=8, depths=(1, 1, 1, 1)).eval()
    scan = make_volume(torch.rand(1, 1, 1, 32, 32))
    inferer = SliceWindowInferer(SPACE, (32, 32))
    with assert_user_error("no trained weights"):
        inferer(scan, form(network))
    save_weights(network, tmp_path / "model.pt")
    load_weights(network, tmp_path / "model.pt")
    assert inferer(scan, form(network)).shape == scan.shape
    with assert_user_error("training mode"):
        inferer(scan, form(network.train()))
    network.eval().head.classify.bias.data += 1
    with assert_user_error("changed since"):
        inferer(scan, form(network))


def test_a_batch_verifies_the_weights_once_and_the_next_call_again(monkeypatch):
    network = RLUNet(1, 2, width=8, depths=(1, 1, 1, 1)).eval()
    scan = make_volume(torch.rand(1, 1, 1, 32, 32))
    inferer = SliceWindowInferer(SPACE, (32, 32))
    checked = []
    with inferer.cache_verification():
        for _ in range(2):
            with assert_user_error("no trained weights"):
                inferer(scan, network)
    monkeypatch.setattr("medseg_networks.inference.windows.verify_weights", checked.append)
    with inferer.cache_verification():
        for _ in range(2):
            inferer(scan, network)
    assert len(checked) == 1
    inferer(scan, network)
    assert len(checked) == 2


def test_no_mask_from_nan_scores_or_without_geometry():
    inferer = SliceWindowInferer(SPACE, (8, 8))
    scan = torch.ones(1, 1, 1, 8, 8)
    with assert_user_error("not finite"):
        inferer(make_volume(scan), lambda x: classify_by_value(x) * torch.nan)
    with assert_user_error("affine"):
        inferer(scan, classify_by_value)


@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.7])
def test_a_region_claims_the_pixels_whose_probability_passes_the_threshold(threshold):
    probability = torch.linspace(0.005, 0.995, 100).reshape(1, 1, 1, 10, 10)
    inferer = SliceWindowInferer(SPACE, (10, 10), regions={"all": [1]}, threshold=threshold)
    assert torch.equal(inferer(make_volume(3 * probability), torch.logit).bool(), probability > threshold)
    with assert_user_error("for regions only"):
        SliceWindowInferer(SPACE, (10, 10), threshold=threshold + 0.1)


@pytest.mark.parametrize("seed", range(12))
def test_skipping_air_changes_no_label_wherever_the_body_lies(seed):
    random = np.random.default_rng(seed)
    scan = torch.zeros(1, 1, 3, *random.integers(60, 90, 2))
    recorded = {False: [], True: []}
    top, left = (random.choice([0, side - 9, random.integers(side - 9)]) for side in scan.shape[3:])
    scan[..., 1, top : top + 9, left : left + 9] = torch.randint(1, 4, (9, 9))
    scan = make_volume(scan, (5, *random.uniform(0.6, 1.6, 2)))
    masks = [
        SliceWindowInferer(SPACE, (24, 24), skip_air=skip)(
            scan, lambda x, calls=calls: calls.extend(x) or classify_by_value(x)
        )
        for skip, calls in recorded.items()
    ]
    assert masks[0].any()
    assert torch.equal(*masks)
    assert len(recorded[True]) == 3 < len(recorded[False])
