"""The MobileNet stem and its ImageNet start."""

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from skimage import data
from torch.nn import functional as F

from medseg_networks import ConvWinUNet, RLUNet, load_imagenet
from medseg_networks.models.pretrained import MOBILENET_V2
from tests.helpers import assert_user_error

CATS = range(281, 286)
CUPS = (967, 968)  # ImageNet's classes


def classify_image(x, timm):
    """The layers of MobileNetV2 that follow those of the stem."""
    for conv, norm in (("conv_pw", "bn1"), ("conv_dw", "bn2"), ("conv_pwl", "bn3"), ("conv_head", "bn2")):
        block = "" if conv == "conv_head" else "blocks.6.0."
        kernel = timm[f"{block}{conv}.weight"]
        x = F.conv2d(x, kernel, padding="same", groups=x.shape[1] // kernel.shape[1])
        x = F.batch_norm(
            x, *(timm[f"{block}{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        )
        x = x if conv == "conv_pwl" else F.relu6(x)
    return F.linear(x.mean((2, 3)), timm["classifier.weight"], timm["classifier.bias"]).softmax(1)


@pytest.mark.parametrize(("build", "channels"), [(RLUNet, 1), (ConvWinUNet, 3), (RLUNet, 5)])
@torch.no_grad()
def test_the_stem_knows_a_cat_from_a_cup(mobilenet_file, build, channels):
    network = build(channels, 2, width=8, stem="mobilenet").eval()
    maps = []
    load_imagenet(network)
    network.encoder.mobilenet.levels[-1].register_forward_hook(lambda _, __, out: maps.append(out))
    for photo, classes in ((data.cat(), CATS), (data.coffee(), CUPS)):
        image = F.interpolate(torch.tensor(photo).permute(2, 0, 1)[None] / 255, (224, 288), mode="area")
        network(image if channels == 3 else image.mean(1, True).expand(-1, channels, -1, -1))
        assert classify_image(maps.pop().permute(0, 3, 1, 2), load_file(mobilenet_file))[0, list(classes)].sum() > 0.4


def test_offline_a_local_copy_is_asked_for_and_serves(mobilenet_file, monkeypatch):
    def raise_offline(*_):
        raise LocalEntryNotFoundError("no connection")

    networks = [RLUNet(1, 2, width=8, stem="mobilenet") for _ in range(2)]
    load_imagenet(networks[0])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_offline)
    with assert_user_error(f"cannot be downloaded.*{MOBILENET_V2}.*start_from"):
        load_imagenet(networks[1])
    load_imagenet(networks[1], mobilenet_file)
    torch.testing.assert_close(*(network.encoder.mobilenet.levels.state_dict() for network in networks))


def test_other_files_and_networks_are_refused(tmp_path):
    network = RLUNet(1, 2, width=8, stem="mobilenet")
    save_file({"weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "other.safetensors").read_bytes()[:20])
    for name, cause in {"other": "another network's", "cut": "cannot be read", "missing": "cannot be read"}.items():
        with assert_user_error(f"{name}.safetensors: .*{cause}"):
            load_imagenet(network, tmp_path / f"{name}.safetensors")
    with assert_user_error("start_from to null"):
        load_imagenet(torch.nn.Conv2d(1, 2, 1))
