"""The specification of a user's task, from the summary of its data and the plan that follows."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from medseg_networks.bundle.presets.acdc import RLUNET_ACDC
from medseg_networks.bundle.presets.busi import RLUNET_BUSI
from medseg_networks.bundle.presets.hubmap import CONVWIN_HUBMAP
from medseg_networks.bundle.presets.synapse import CONVWIN_SYNAPSE
from medseg_networks.bundle.spec import CONVWIN_PAPER, RLUNET_PAPER, BundleSpec, PaperSpec, Recipe
from medseg_networks.datasets.kinds import IMAGE_KIND, SLIDE_KIND
from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.definition import LabelDefinition
from medseg_networks.planning.dataset_summary import DatasetSummary
from medseg_networks.planning.planner import Plan
from medseg_networks.transforms.regions import get_region_labels

COMPACT_RLUNET = {"width": 16, "depths": [1, 1, 1, 1], "window": 5, "stem": "hybrid", "refine": True}
# By --network, the preset whose compact network and paper's recipe are used.
NETWORKS = {"rlunet": replace(RLUNET_ACDC, network_options=COMPACT_RLUNET), "convwin": CONVWIN_SYNAPSE}
# By --size, the changes to the compact network, and the largest window.
SIZES: dict[str, tuple[dict[str, Any], int]] = {
    "small": ({}, 160),
    "medium": ({"width": 48, "depths": [2, 2, 2, 2], "window": 7}, 224),
    "large": ({"width": 96, "depths": [2, 2, 2, 2], "window": 8}, 256),
}
# By pipeline kind, the preset whose loss is used. These kinds start from ImageNet-pretrained weights.
IMAGE_PRESETS = {IMAGE_KIND: RLUNET_BUSI, SLIDE_KIND: CONVWIN_HUBMAP}
EPOCHS = 100
NOT_STATED = "Not stated"


def _select_paper_spec(summary: DatasetSummary, plan: Plan, network: str) -> PaperSpec:
    presets = [*NETWORKS.values(), *([CONVWIN_HUBMAP] if summary.kind.is_streamed else [])]
    paper = {preset.network: preset.paper for preset in presets}[network]
    # An epoch of the papers has every slice once, and slides have no slices.
    options = {"spacing": plan.values["spacing"], "steps_per_epoch": 100} if summary.kind.is_streamed else {}
    return replace(
        paper, options=options | {key: value for key, value in paper.options.items() if "patients" not in key}
    )


def select_nested_regions(definition: LabelDefinition) -> dict[str, tuple[int, ...]]:
    """Return the data's regions from the outermost on, or nothing unless each contains the next and one more label."""
    regions = dict(sorted(definition.regions.items(), key=lambda item: -len(item[1])))
    with suppress(MedsegError):
        if regions and len(get_region_labels(regions)) == len(definition.labels) - 1:
            return regions
    return {}


def _select_fields(dataclass_type: type, plan: Plan) -> dict[str, Any]:
    return {field.name: plan.values[field.name] for field in fields(dataclass_type) if field.name in plan.values}


def build_custom_spec(
    name: str, summary: DatasetSummary, plan: Plan, network: str, network_options: Mapping[str, Any]
) -> BundleSpec:
    """Return the specification of a new bundle.

    Args:
        name: the bundle's name.
        summary: its data.
        plan: its settings.
        network, network_options: its network's class, and the arguments other than the channel counts.
    """
    definition = summary.definition
    is_slide = summary.kind.is_streamed
    regions = {} if is_slide else select_nested_regions(definition)
    mask_values = () if is_slide else definition.mask_values
    options = {
        "dataset_dir": summary.data,
        "sequence_order": summary.sequence_order,
        "label_scheme": definition.scheme,
        "mask_values": list(mask_values) or None,
        "subset": "test" if plan.values["test_patients"] else "validation",
    }
    return BundleSpec(
        name=name,
        summary=", ".join(definition.labels[1:]),
        labels=tuple(definition.labels),
        regions=regions,
        modality=summary.modality,
        layout=summary.layout,
        percentiles=summary.modality != "CT",
        network=network,
        network_options=network_options,
        recipe=Recipe(**{"epochs": EPOCHS, **_select_fields(Recipe, plan)}),
        paper=_select_paper_spec(summary, plan, network),
        loss=(RLUNET_ACDC if regions else IMAGE_PRESETS.get(summary.kind, RLUNET_ACDC)).loss,
        label_schemes=definition.schemes,
        mask_values=mask_values,
        changelog={"0.1.0": "Made by medseg new."},
        options=options | plan.values,
        metadata={
            **dict.fromkeys(("authors", "copyright", "data_source"), NOT_STATED),
            "references": [RLUNET_PAPER if network == RLUNET_ACDC.network else CONVWIN_PAPER],
        },
        **_select_fields(BundleSpec, plan),
    )
