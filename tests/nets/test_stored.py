"""Weights that a release has written keep opening whole and giving the same logits.

The files in `stored/` are never rewritten. If a change makes this test fail, it needs a migration in `load_weights`.
"""

from pathlib import Path

import pytest
import torch

from medseg_networks import ConvWinUNet, RLUNet, load_weights

STORED = Path(__file__).with_name("stored")
NETWORKS = {
    "rlunet": lambda: RLUNet(1, 2, width=2, depths=(2, 1, 1, 1), window=2, stem="conv"),
    "convwin": lambda: ConvWinUNet(1, 2, width=2, depths=(1, 1, 1, 1), decoder_depths=(1, 1, 1, 1), window=2),
}
IMAGE = torch.arange(24 * 20.0).sin().reshape(1, 1, 24, 20)


@pytest.mark.parametrize("name", NETWORKS)
def test_weights_of_format_1(name):
    network = NETWORKS[name]().eval()
    load_weights(network, STORED / f"{name}_format1.pt")
    torch.testing.assert_close(network(IMAGE), torch.load(STORED / f"{name}_logits.pt"), atol=1e-3, rtol=1e-3)
