"""Starting a network from weights that were trained with other channels, classes or 3D context."""

from collections.abc import Sequence
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medseg_networks.models.checkpoint import drop_other_members, load_weights, read_state, read_training_settings
from medseg_networks.models.model import as_model
from medseg_networks.nets.segmenter import Segmenter
from medseg_networks.nets.slice_mixing import SliceMixer


def _get_first_layer(network: Segmenter) -> nn.Conv2d:
    return next(layer for layer in network.encoder.modules() if isinstance(layer, nn.Conv2d))


def _get_last_layers(network: Segmenter) -> list[Any]:
    classifiers = (head.get_submodule("classify") for head in (network.head, *network.side_heads))
    return [next(layer for layer in each.modules() if isinstance(layer, nn.Linear | nn.Conv2d)) for each in classifiers]


def load_with_added_context(network: Segmenter, path: str | PathLike[str], slice_count: int) -> None:
    """Load weights into a network that may have more 3D context than they had, and that starts by ignoring it.

    Args:
        network: a newly built network. Its slice mixing stays the identity if the file has none.
        path: the weights file.
        slice_count: the number of slices that the network's input channels are of.
    """
    source = deepcopy(network)
    if not any(name.startswith("mixer.") for name in read_state(Path(path))):
        for name, module in list(source.named_modules()):
            if isinstance(module, SliceMixer):
                source.set_submodule(name, SliceMixer(0))
    # Weights without any settings, such as those that `medseg new` adapts, already have the network's channels.
    settings = read_training_settings(path)
    first = _get_first_layer(source)
    stored_channels = first.in_channels // (slice_count if settings and not settings.get("context") else 1)
    first.weight = nn.Parameter(first.weight[:, :stored_channels].clone())
    load_weights(source, path)
    drop_other_members(source)
    first.weight = nn.Parameter(nn.functional.pad(first.weight, (0, 0, 0, 0, 0, first.in_channels - stored_channels)))
    as_model(network).load_state_dict(network.state_dict() | source.state_dict())


@torch.no_grad()
def transfer_weights(
    source: Segmenter, target: Segmenter, mixing: Tensor, classes: Sequence[int | None], source_class_count: int
) -> None:
    """Copy all layers, and adapt the first and the last.

    Args:
        source: the trained network.
        target: a newly built network.
        mixing: (source channels, target channels): each of the source's inputs as a combination of the target's.
        classes: for each of the target's outputs, the source's output that it starts as, or None for random weights.
        source_class_count: the number of the source's outputs.
    """
    initial = [(layer.weight.clone(), layer.bias.clone()) for layer in _get_last_layers(target)]
    expected = target.state_dict()
    matching = {
        name: value
        for name, value in source.state_dict().items()
        if name in expected and value.shape == expected[name].shape
    }
    target.load_state_dict(matching, strict=False)
    _get_first_layer(target).weight.copy_(torch.einsum("oshw,st->othw", _get_first_layer(source).weight, mixing))
    for old, new, tensors in zip(_get_last_layers(source), _get_last_layers(target), initial, strict=True):
        for trained, adapted, random in zip((old.weight, old.bias), (new.weight, new.bias), tensors, strict=True):
            adapted.copy_(random)
            for index, source_index in enumerate(classes):
                if source_index is not None and trained.shape[1:] == adapted.shape[1:]:
                    # A head may have a row for each sub-pixel.
                    adapted[index :: len(classes)] = trained[source_index::source_class_count]
