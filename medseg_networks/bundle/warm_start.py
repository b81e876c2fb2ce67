"""The initial weights of a new bundle, adapted from those of another."""

from pathlib import Path
from typing import Any

import torch

from medseg_networks.bundle.custom_spec import NETWORKS
from medseg_networks.bundle.spec import BundleSpec
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.datasets.kinds import PipelineKind, select_pipeline_kind
from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.names import are_placeholders, normalize_name
from medseg_networks.models.checkpoint import get_records, load_weights, save_weights
from medseg_networks.models.transfer import transfer_weights

INITIAL_WEIGHTS_PATH = Path("models", "start", "model.pt")
SPACE_OPTIONS = ("spacing", "slice_spacing", "intensity_range", "context", "roi_size")


class SourceBundle:
    """A trained bundle to fine-tune, with its weights loaded.

    Attributes:
        network, network_options: its network's class, and the arguments other than the channel counts.
        settings: the `SPACE_OPTIONS` that its weights were trained with.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.parser = build_workflow(directory, "inference", logs=False).parser
        get_entry = self.parser.get_parsed_content
        definition = self.parser["network_def"]
        self.network = str(definition.get("_target_")).removeprefix("medseg_networks.")
        if self.network not in (preset.network for preset in NETWORKS.values()):
            raise MedsegError(
                f"{directory}: has the network {self.network}; only RL-Unet and ConvWin-UNet can be adapted"
            )
        keys = sorted(definition.keys() - {"_target_", "in_channels", "out_channels"})
        self.network_options = {key: get_entry(f"network_def#{key}") for key in keys}
        self.settings = {name: get_entry(name, default=None) for name in SPACE_OPTIONS}
        load_weights(get_entry("network_def"), get_entry("weights"))

    def has_domain(self, kind: PipelineKind, modality: str) -> bool:
        """Return whether the bundle is for data of this `kind` and, if that is volumes, of this `modality`."""
        source_modality = self.parser.get_parsed_content("modality")
        source_kind = select_pipeline_kind(self.parser.get_parsed_content("layout"), source_modality)
        return source_kind == kind and (source_modality == modality or kind.spatial_dims == 2)


def _list_input_channels(parser: Any) -> list[str]:
    return list(parser["_meta_#network_data_format#inputs#image#channel_def"].values())


def _build_channel_mixing(source: list[str], target: list[str], context_count: int) -> tuple[torch.Tensor, str]:
    """Return the matrix (source, target) that makes the source's input channels, and its description.

    A channel that the target lacks is the mean of the target's centre slice. Neighbouring slices start at zero.
    """
    centre_count = len(target) // (1 + 2 * context_count)
    mixing = torch.zeros(len(source), len(target))
    centre_names = [name.rsplit(" ", 2)[0] if name.endswith(" mm") else name for name in source]
    for row, names in enumerate(zip(source, centre_names, strict=True)):
        if (column := next((target.index(name) for name in names if name in target), None)) is None:
            mixing[row, :centre_count] = 1 / centre_count
        else:
            mixing[row, column] = 1
    description = "the first layer has the same channels"
    if not all(name in target for name in centre_names):
        description = f"the first layer takes the mean of the {centre_count} new channel(s) for those that it lacks"
    if context_count and centre_names == source:
        description += ", and starts by ignoring the neighbouring slices"
    return mixing, description


def _match_outputs(source: SourceBundle, task: BundleSpec) -> dict[str, int | None]:
    """Return the source's output for each of the task's: by name or, if they have no names, by index."""
    get_entry = source.parser.get_parsed_content
    outputs = list(task.regions or task.labels)
    source_outputs = list(get_entry("regions") or get_entry("labels"))
    if bool(get_entry("regions")) != bool(task.regions):  # Sigmoid and softmax outputs are not interchangeable.
        return dict.fromkeys(outputs)
    has_domain = source.has_domain(select_pipeline_kind(task.layout, task.modality), task.modality)
    if are_placeholders(task.labels[1:]) and len(outputs) == len(source_outputs) and has_domain:
        return {name: index for index, name in enumerate(outputs)}
    indices = {normalize_name(name): index for index, name in enumerate(source_outputs)}
    return {name: indices.get(normalize_name(name)) for name in outputs}


def write_initial_weights(source: SourceBundle, task: BundleSpec, bundle: Path) -> str:
    """Save the initial weights of the new `bundle` for `task`, and return a sentence on what was kept."""
    parser = build_workflow(bundle, "inference", logs=False).parser
    outputs = _match_outputs(source, task)
    mixing, first_layer = _build_channel_mixing(
        _list_input_channels(source.parser), _list_input_channels(parser), len(task.context)
    )
    network = parser.get_parsed_content("network_def")
    trained = source.parser.get_parsed_content("network_def")
    trained.set_others(0)
    source_output_count = source.parser.get_parsed_content("network_def#out_channels")
    transfer_weights(trained, network, mixing, list(outputs.values()), source_output_count)
    save_weights(network, bundle / INITIAL_WEIGHTS_PATH, {}, get_records(trained))
    last_layer = f"keeps {', '.join(name for name, index in outputs.items() if index is not None) or 'no output'}"
    if new := [name for name, index in outputs.items() if index is None]:
        last_layer += f" and starts {', '.join(new)} afresh"
    return f"All inner layers of {source.directory.name} are kept; {first_layer}; the last layer {last_layer}."
