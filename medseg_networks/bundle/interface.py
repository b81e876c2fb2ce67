"""The input and output conventions of an exported network, as JSON. docs/how-to/export.md gives the format."""

from collections.abc import Callable
from typing import Any

from medseg_networks.datasets.kinds import IMAGE_KIND, SLIDE_KIND, VOLUME_KIND, select_pipeline_kind
from medseg_networks.datasets.layouts import get_layout
from medseg_networks.transforms.regions import get_region_labels

GetEntry = Callable[..., Any]

FORMAT_VERSION = 1
COLOUR_CHANNELS = ["red", "green", "blue"]
# The patient direction in which the slice, row and column indices increase, as nibabel's axis codes.
AXIS_CODES = {"axial": "SRA", "coronal": "ARS", "sagittal": "RAS"}


def _describe_scaled_input(get_entry: GetEntry) -> dict[str, Any]:
    space = get_entry("space")
    layout = get_layout(get_entry("layout"))
    channels = COLOUR_CHANNELS if layout.colour else list(layout.sequences) or ["image"]
    offsets = [0, *(sign * distance for distance in space.context for sign in (-1, 1))]
    return {
        "channels": [f"{name} {offset:+g} mm" if offset else name for offset in offsets for name in channels],
        "slice_offsets": offsets,
        "spacing": space.spacing,
        "scaling": {
            "method": "percentiles" if space.percentiles else "values",
            "range": list(space.intensity_range),
        },
    }


def _describe_volume_input(get_entry: GetEntry) -> dict[str, Any]:
    return {
        "kind": "volume",
        "modality": get_entry("modality"),
        "plane": get_entry("plane"),
        "axis_codes": AXIS_CODES.get(get_entry("plane")),
        "orientation": "Reorder to RAS, then move the slice axis first; the other two keep their order.",
        "slice_spacing": get_entry("space").slice_spacing,
        **_describe_scaled_input(get_entry),
    }


def _describe_image_input(get_entry: GetEntry) -> dict[str, Any]:
    return {
        "kind": "image",
        "orientation": "Transposed and flipped along both axes: window = pixels[::-1, ::-1].T for (height, width).",
        **_describe_scaled_input(get_entry),
    }


def _describe_slide_input(get_entry: GetEntry) -> dict[str, Any]:
    return {
        "kind": "slide",
        "orientation": "As displayed: rows run downwards and columns to the right.",
        "channels": COLOUR_CHANNELS,
        "slice_offsets": [0],
        "spacing": get_entry("spacing"),
        "scaling": {"method": "values", "range": [255, 0]},
    }


def _describe_output(get_entry: GetEntry) -> dict[str, Any]:
    labels = list(get_entry("labels"))
    output = {"labels": labels, "mask_values": list(get_entry("mask_values", default=None) or range(len(labels)))}
    if regions := get_entry("regions"):
        return output | {
            "channels": list(regions),
            "activation": "sigmoid",
            "threshold": get_entry("threshold", default=0.5),
            "region_labels": get_region_labels(regions),
        }
    return output | {"channels": labels, "activation": "softmax"}


def describe_interface(get_entry: GetEntry) -> dict[str, Any]:
    """Describe what a program must do before and after a bundle's network.

    Args:
        get_entry: Returns an entry of the bundle's parsed `inference.json`.

    Returns:
        JSON values under "format", "input" and "output".
    """
    kind = select_pipeline_kind(get_entry("layout"), get_entry("modality"))
    describers = {
        VOLUME_KIND: _describe_volume_input,
        IMAGE_KIND: _describe_image_input,
        SLIDE_KIND: _describe_slide_input,
    }
    window = list(get_entry("roi_size"))
    common = {
        "axes": ["batch", "channels", *("slices", "rows", "columns")[-len(window) :]],
        "window": window,
        "overlap": get_entry("overlap"),
        "spacing_unit": kind.spacing_unit,
    }
    return {
        "format": FORMAT_VERSION,
        "input": describers[kind](get_entry) | common,
        "output": _describe_output(get_entry),
    }
