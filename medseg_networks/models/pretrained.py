"""Loading ImageNet-pretrained Swin-T or MobileNetV2 weights into an encoder."""

from collections.abc import Mapping
from os import PathLike

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medseg_networks.errors import MedsegError
from medseg_networks.nets.blocks import GatedRLSwinBlock, SwinBlock
from medseg_networks.nets.encoder import Encoder
from medseg_networks.nets.mobilenet import MobileNet

SWIN_T = "timm/swin_tiny_patch4_window7_224.ms_in1k"
MOBILENET_V2 = "timm/mobilenetv2_100.ra_in1k"
# The commit of each Hugging Face repository, so that a recipe starts from the same weights after an upstream change.
REVISIONS = {
    SWIN_T: "4cc3a7275b50b53a7bec45f32c236ebe64227cff",
    MOBILENET_V2: "5afa12513b048c79b9147a5d210e9bdc50035481",
}


def load_imagenet(network: nn.Module, path: str | PathLike[str] | None = None) -> None:
    """Load ImageNet-pretrained weights into an encoder: MobileNetV2's for `stem="mobilenet"`, otherwise Swin-T's.

    Args:
        network: A newly built `RLUNet` or `ConvWinUNet`. It is modified in place.
        path: A local copy of timm's `model.safetensors`. By default it is downloaded from Hugging Face, once.
    """
    encoder = getattr(network, "encoder", None)
    if not isinstance(encoder, Encoder):
        raise MedsegError(
            f"ImageNet-pretrained weights require RLUNet or ConvWinUNet, got {type(network).__name__}; "
            "set start_from to null"
        )
    if encoder.mobilenet:
        _import_mobilenet(encoder.mobilenet, _read_tensors(MOBILENET_V2, path, "blocks.5.2.conv_pwl.weight"))
    else:
        _check_blocks(encoder)
        _import_swin(encoder, _read_tensors(SWIN_T, path, "patch_embed.proj.weight"))


def _format_advice(repository: str) -> str:
    url = f"https://huggingface.co/{repository}/resolve/{REVISIONS[repository]}/model.safetensors"
    return f"download {url} and give its path as start_from, or set start_from to null to train from scratch"


def download_weights(repository: str) -> str:
    """Download pretrained weights at their pinned revision, unless they are in Hugging Face's cache.

    Args:
        repository: A key of `REVISIONS`.

    Returns:
        The path of the cached file.
    """
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, "model.safetensors", revision=REVISIONS[repository])
    except Exception as error:  # The HTTP client's and the Xet client's errors have no other common base class.
        raise MedsegError(
            f"the ImageNet weights cannot be downloaded ({type(error).__name__}); {_format_advice(repository)}"
        ) from error


def _read_tensors(repository: str, path: str | PathLike[str] | None, required_key: str) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = path or download_weights(repository)
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise MedsegError(f"{path}: cannot be read ({type(error).__name__}); {_format_advice(repository)}") from error
    if required_key not in tensors:
        raise MedsegError(f"{path}: contains another network's weights; {_format_advice(repository)}")
    return tensors


def _adapt_input_channels(kernel: Tensor, channels: int) -> Tensor:
    """Adapt an RGB kernel to `channels` inputs, so that it treats their mean as a greyscale image."""
    return kernel if channels == 3 else kernel.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels


def _import_mobilenet(mobilenet: MobileNet, source: Mapping[str, Tensor]) -> None:
    """Copy timm's MobileNetV2 layer by layer. Both list layers in execution order, with one norm per convolution."""
    names = [("conv_stem", "bn1")]
    for block in sorted({name.rsplit(".", 2)[0] for name in source if name.startswith("blocks.")}):
        kinds = ("dw", "pw") if block == "blocks.0.0" else ("pw", "dw", "pwl")
        names += [(f"{block}.conv_{kind}", f"{block}.bn{number}") for number, kind in enumerate(kinds, 1)]
    convs = [layer for layer in mobilenet.levels.modules() if isinstance(layer, nn.Conv2d)]
    norms = [layer for layer in mobilenet.levels.modules() if isinstance(layer, nn.BatchNorm2d)]
    for conv, norm, (conv_name, norm_name) in zip(convs, norms, names[: len(convs)], strict=True):
        kernel = source[f"{conv_name}.weight"]
        conv.load_state_dict(
            {"weight": _adapt_input_channels(kernel, conv.in_channels) if conv is convs[0] else kernel}
        )
        norm.load_state_dict(_select_prefix(source, f"{norm_name}."))


def _check_blocks(encoder: Encoder) -> None:
    blocks = [block for stage in encoder.stages for block in stage.get_submodule("blocks").children()]
    if len(encoder.detail) or any(type(block) not in (SwinBlock, GatedRLSwinBlock) for block in blocks):
        raise MedsegError(
            'ImageNet-pretrained weights require stem="mobilenet", or stem="patch" with swin_start=True or plain '
            "Swin blocks; to train another network, set start_from to null"
        )


def _import_swin(encoder: Encoder, swin: Mapping[str, Tensor]) -> None:
    """Copy a Swin in timm's naming into the encoder. A stage with fewer blocks than Swin's takes the first ones.

    Each RLSwin block shuffles its channels. `order[i]` is the Swin channel that channel i holds at the current
    depth; every later weight is permuted to follow it, and each stage's 1×1 convolution restores the order.
    """
    width = swin["patch_embed.proj.bias"].numel()
    if encoder.widths[0] != width:
        raise MedsegError(f"ImageNet-pretrained weights require width={width}, got {encoder.widths[0]}")
    state = encoder.state_dict()
    order = torch.arange(width)
    for stage_index, stage in enumerate(encoder.stages):
        if stage_index == 0:
            converted = _convert_embedding(swin, state["stages.0.entry.0.0.weight"].shape[1])
        else:
            converted = _convert_patch_merging(_select_prefix(swin, f"layers.{stage_index}.downsample."), order)
        order = torch.arange(encoder.widths[stage_index])
        for index, block in enumerate(stage.get_submodule("blocks").children()):
            source = _select_prefix(swin, f"layers.{stage_index}.blocks.{index}.")
            if not source:
                raise MedsegError(f"Swin-T has only {index} blocks in stage {stage_index + 1}; reduce depths")
            assert isinstance(block, SwinBlock)
            output_order = order.reshape(2, -1).t().flatten() if isinstance(block, GatedRLSwinBlock) else order
            weights = _convert_block(source, order, output_order, block.attention.window)
            converted |= {f"blocks.{index}.{name}": value for name, value in weights.items()}
            order = output_order
        if isinstance(stage.project, nn.Linear):
            converted |= {"project.weight": torch.eye(len(order))[:, order], "project.bias": torch.zeros(len(order))}
        state.update({f"stages.{stage_index}.{name}": value for name, value in converted.items()})
    encoder.load_state_dict(state)


def _select_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _convert_embedding(swin: Mapping[str, Tensor], channels: int) -> dict[str, Tensor]:
    return {
        "entry.0.0.weight": _adapt_input_channels(swin["patch_embed.proj.weight"], channels),
        "entry.0.0.bias": swin["patch_embed.proj.bias"],
        "entry.1.weight": swin["patch_embed.norm.weight"],
        "entry.1.bias": swin["patch_embed.norm.bias"],
    }


def _convert_patch_merging(source: Mapping[str, Tensor], order: Tensor) -> dict[str, Tensor]:
    merged_order = torch.cat([order + corner * len(order) for corner in range(4)])
    return {
        "entry.norm.weight": source["norm.weight"][merged_order],
        "entry.norm.bias": source["norm.bias"][merged_order],
        "entry.reduce.weight": source["reduction.weight"][:, merged_order],
    }


def _convert_block(
    source: Mapping[str, Tensor], input_order: Tensor, output_order: Tensor, window: int
) -> dict[str, Tensor]:
    table = source["attn.relative_position_bias_table"]
    span = round(len(table) ** 0.5)
    table = F.interpolate(table.t().reshape(1, -1, span, span), 2 * window - 1, mode="bicubic", align_corners=True)
    norms = ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias")
    return {
        **{name: source[name][input_order] for name in norms},
        "attention.position_bias": table[0].flatten(1).t(),
        "attention.qkv.weight": source["attn.qkv.weight"][:, input_order],
        "attention.qkv.bias": source["attn.qkv.bias"],
        "attention.proj.weight": source["attn.proj.weight"][input_order],
        "attention.proj.bias": source["attn.proj.bias"][input_order],
        "mlp.0.weight": source["mlp.fc1.weight"][:, input_order],
        "mlp.0.bias": source["mlp.fc1.bias"],
        "mlp.2.weight": source["mlp.fc2.weight"][output_order],
        "mlp.2.bias": source["mlp.fc2.bias"][output_order],
    }
