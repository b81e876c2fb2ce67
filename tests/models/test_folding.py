import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from medseg_networks import ConvWinUNet, ModelSpace, RLUNet, SliceWindowInferer, load_weights, save_weights
from medseg_networks.models.folding import fold_linear_layers
from tests.helpers import randomize_parameters


def count_flops(network, image):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(image)
    return counter.get_total_flops()


def build_network():
    return RLUNet(1, 2, width=4, depths=(1, 1, 1, 1), window=2, stem="conv", slice_mixing=True).eval()


def test_the_inferer_folds_batch_norm_and_follows_reloaded_weights(tmp_path):
    network = build_network()
    inferer = SliceWindowInferer(ModelSpace(1.0, (0, 1), False), (3, 32, 32), precision="fp32")
    slabs = torch.rand(1, 1, 3, 32, 32)
    calls = []
    next(layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)).register_forward_hook(
        lambda *_: calls.append(None)
    )
    for load_count in (1, 2):
        save_weights(randomize_parameters(build_network()), tmp_path / "model.pt")
        load_weights(network, tmp_path / "model.pt")
        torch.testing.assert_close(inferer.wrap_network(network, "")(slabs), network(slabs), atol=1e-4, rtol=1e-4)
        assert len(calls) == load_count


@pytest.mark.parametrize(
    ("network_class", "options"),
    [
        (RLUNet, {}),
        (RLUNet, {"stem": "hybrid", "refine": True}),
        *((ConvWinUNet, {"expansion": expansion}) for expansion in "ABCDE"),
    ],
)
def test_folding_keeps_the_logits_and_the_original_even_within_autocast(network_class, options):
    network = randomize_parameters(network_class(2, 3, width=8, depths=(1, 1, 1, 1), window=2, **options))
    image = torch.rand(2, 2, 44, 36)
    expected = network(image)
    with torch.autocast("cpu"):
        folded = fold_linear_layers(network)
    torch.testing.assert_close(folded(image), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(network(image), expected)
    if network_class is RLUNet or options["expansion"] == "B":
        assert count_flops(folded, image) < count_flops(network, image)
