"""ImageNet-pretrained weights, compared with the Swin of `transformers` with Microsoft's own copy of the weights."""

import sys
from pathlib import Path

import httpx2
import pytest
import torch

from medseg_networks import ConvWinUNet, MedsegError, RLUNet, load_imagenet
from medseg_networks.models.pretrained import MOBILENET_V2, REVISIONS, SWIN_T, download_weights
from tests.helpers import assert_user_error


@pytest.fixture(scope="module")
def swin():
    sys.path.append(str(Path(sys.prefix, "reference")))  # where `make test` installs it
    transformers = pytest.importorskip("transformers")
    try:
        download_weights(SWIN_T)
        return transformers.SwinModel.from_pretrained("microsoft/swin-tiny-patch4-window7-224").eval()
    except (OSError, MedsegError) as error:
        pytest.skip(f"Swin-T cannot be downloaded: {error}")


def compute_swin_features(swin, image):
    """Each stage's output before its patch merging, as (B, H, W, C)."""
    outputs = []
    hooks = [
        stage.blocks[-1].register_forward_hook(lambda _, __, out: outputs.append(out[0] if type(out) is tuple else out))
        for stage in swin.encoder.layers
    ]
    swin(image)
    for hook in hooks:
        hook.remove()
    return [out.unflatten(1, (56 >> level, -1)) for level, out in enumerate(outputs)]


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({"swin_start": True, "depths": (2, 2, 6, 2)}, 4),
        ({"block": "swin", "decoder": "mirror", "depths": (2, 2, 6, 2)}, 4),
        ({"swin_start": True}, 2),
    ],
)
@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 1])
@torch.no_grad()
def test_the_encoder_gives_swin_ts_features(swin, options, stages, channels):
    network = RLUNet(channels, 2, **options)
    image = torch.randn(2, channels, 224, 224)
    load_imagenet(network)
    expected = compute_swin_features(swin, image.expand(-1, 3, -1, -1))
    for training in (False, True):
        _, features = network.encoder.train(training)(image.permute(0, 2, 3, 1))
        for actual, reference in zip(features[:stages], expected[:stages], strict=True):
            assert (actual - reference).norm() / reference.norm() < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("swin")
def test_the_added_parts_can_learn_at_another_window_size():
    network = RLUNet(4, 2, swin_start=True, window=8)
    load_imagenet(network)
    network(torch.randn(2, 4, 64, 64)).square().mean().backward()
    block = network.encoder.stages[0].blocks[1]
    assert all(p.grad.abs().sum() > 0 for p in (block.skip_gate, block.gelu_gate, block.lib.convs[-1].weight))


@pytest.mark.slow
@pytest.mark.usefixtures("swin")
@pytest.mark.parametrize(("options", "message"), [({"width": 32}, "width=96"), ({"depths": (3, 2, 2, 2)}, "only 2")])
def test_a_size_that_swin_t_does_not_have(options, message):
    with assert_user_error(message):
        load_imagenet(RLUNet(3, 2, swin_start=True, **options))


@pytest.mark.parametrize("build", [RLUNet, ConvWinUNet])
def test_blocks_that_would_scramble_the_features_are_rejected(build):
    with assert_user_error("swin_start=True"):
        load_imagenet(build(3, 2, width=8))


@pytest.mark.parametrize(
    "error",
    [
        httpx2.ProxyError("403"),
        httpx2.RemoteProtocolError("incomplete body"),
        OSError("wrong size"),
        RuntimeError("xet"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_failed_download_of_the_pinned_revision_gives_the_start_from_advice(monkeypatch, error):
    revisions = []

    def fail_download(repository, filename, revision):
        revisions.append(revision)
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with assert_user_error(f"cannot be downloaded .{type(error).__name__}.*{REVISIONS[MOBILENET_V2]}.*start_from"):
        load_imagenet(RLUNet(1, 2, width=8, stem="mobilenet"))
    assert revisions == [REVISIONS[MOBILENET_V2]]
