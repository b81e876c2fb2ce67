"""What holds for every variant of both networks."""

import io
from functools import partial
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch

from medseg_networks import ConvWinUNet, RLUNet, WeightedLoss
from tests.helpers import assert_user_error, randomize_parameters

rlunet = partial(RLUNet, width=8, depths=(2, 2, 1, 1), window=4)
convwin = partial(ConvWinUNet, width=8, depths=(2, 1, 1, 1), decoder_depths=(1, 1, 1, 1), window=4)

DISTINCT = {
    "swin-unet": partial(rlunet, block="swin", decoder="mirror"),
    "+res-mlp+lib": partial(rlunet, decoder="mirror"),
    "+dusm": partial(rlunet, joint_attention=False),
    "rlunet": rlunet,
    "rlunet-swin-start": partial(rlunet, swin_start=True),
    "rlunet-compact": partial(rlunet, stem="conv"),
    "rlunet-hybrid": partial(rlunet, stem="hybrid"),
    "rlunet-refined": partial(rlunet, stem="hybrid", refine=True),
    "rlunet-mobilenet": partial(rlunet, stem="mobilenet", refine=True),
    "convwin-mobilenet": partial(convwin, stem="mobilenet"),
    "convwin-hybrid": partial(convwin, stem="hybrid"),
    "convwin-compact": partial(convwin, stem="conv"),
    "convwin-base": partial(convwin, depths="base", decoder_width=6, outputs=4),
    "convwin-plus": partial(convwin, depths="plus", decoder_width=6, outputs=2),
    "convwin-A": partial(convwin, expansion="A"),
    "convwin-C": partial(convwin, expansion="C"),
}
GRID = product(("unet", "swin", "convwin", "group_convwin"), ("unet", "convwin", "group_convwin"), "BDE")
VARIANTS = DISTINCT | {f"{e}-{d}-{x}": partial(convwin, encoder=e, decoder=d, expansion=x) for e, d, x in GRID}
# Exports take seconds each. These variants contain every kind of block and expansion between them.
EXPORTED = [
    *("swin-unet", "rlunet", "rlunet-swin-start", "rlunet-compact", "rlunet-mobilenet"),
    *("convwin-A", "convwin-C", "convwin-base", "unet-convwin-D", "convwin-unet-E"),
]


@pytest.mark.parametrize("name", VARIANTS)
def test_contract(name):
    random = np.random.default_rng(list(name.encode()))
    channels, classes = map(int, random.integers(1, 6, 2))
    network = randomize_parameters(VARIANTS[name](channels, classes))

    with torch.no_grad():
        for size in [(1, 1), (64, 32), *random.integers(2, 90, (2, 2))]:
            image = torch.randn(3, channels, *size)
            logits = network(image)
            assert logits.shape == (3, classes, *size)
            torch.testing.assert_close(network(image[1:2]), logits[1:2], atol=1e-3, rtol=1e-3)

    image = torch.randn(2, channels, 70, 45)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = WeightedLoss(ssim=0, sigmoid=True)(network.train()(image), torch.rand(2, classes, 70, 45) > 0.5)
    loss.backward()
    for parameter_name, parameter in network.named_parameters():
        assert parameter.grad is not None, parameter_name
        assert parameter.grad.isfinite().all(), parameter_name


@torch.no_grad()
def assert_exports_agree(network, images):
    """TorchScript takes any size, and ONNX any batch of the last image's size."""
    scripted = torch.jit.load(io.BytesIO(torch.jit.script(network).save_to_buffer()))
    for image in images:
        torch.testing.assert_close(scripted(image), network(image), atol=1e-3, rtol=1e-3)
    exported = io.BytesIO()
    torch.onnx.export(network, (image[:1],), exported, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    (result,) = onnxruntime.InferenceSession(exported.getvalue()).run(None, {"x": image.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), network(image), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
def test_torchscript_and_onnx_agree_with_the_network(name):
    images = [torch.randn(2, 3, *size) for size in [(1, 1), (64, 32), (70, 45)]]
    assert_exports_agree(randomize_parameters(VARIANTS[name](3, 4)), images)


@pytest.mark.slow
@pytest.mark.parametrize("build", [rlunet, convwin], ids=["rlunet", "convwin"])
def test_networks_with_slice_mixing_are_exported_for_slabs(build):
    network = randomize_parameters(build(2, 3, stem="hybrid", slice_mixing=True))
    assert_exports_agree(network, [torch.randn(2, 2, 30, 20), torch.randn(2, 2, 5, 40, 36)])


@pytest.mark.slow
@pytest.mark.parametrize("build", [rlunet, convwin], ids=["rlunet", "convwin"])
def test_the_default_onnx_exporter(build):
    network = randomize_parameters(build(1, 3))
    image = torch.randn(3, 1, 40, 52)
    program = torch.onnx.export(network, (image[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), verbose=False)
    torch.testing.assert_close(program(image)[0], network(image), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("build", "millions"),
    [(RLUNet, 56), (partial(RLUNet, block="swin", decoder="mirror"), 27), (ConvWinUNet, 41)],
    ids=["rlunet", "swin-unet", "convwin"],
)
def test_the_defaults_are_the_papers_sizes(build, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in build(1, 9).parameters()) / 1e6) == millions


def test_side_outputs_exist_only_in_training_and_follow_the_main_one():
    network = convwin(3, 2, outputs=4)
    image = torch.randn(2, 3, 50, 70)
    outputs = network(image)
    assert outputs.shape == (2, 4, 2, 50, 70)
    torch.testing.assert_close(network.eval()(image), outputs[:, 0])


def test_convolutions_stay_channels_last_for_a_grey_image():
    network = rlunet(1, 2, stem="conv")
    layouts = []
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(lambda _, __, out: layouts.append(out.stride(1)))
    network(torch.randn(2, 1, 64, 64))
    assert set(layouts) == {1}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(rlunet, block="swim"), "'rlswin', 'swin'"),
        (partial(rlunet, depths=(2, 2)), "four block counts"),
        (partial(rlunet, joint_attention="false"), "True, False"),
        (partial(rlunet, width=7), "even"),
        (partial(convwin, expansion="F"), "'A', 'B', 'C', 'D', 'E'"),
        (partial(convwin, depths="large"), "'base', 'plus'"),
        (partial(convwin, decoder="swin"), "decoder must be"),
    ],
)
def test_bad_options_name_the_allowed_values(build, message):
    with assert_user_error(message):
        build(1, 2)
