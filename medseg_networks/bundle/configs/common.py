"""The entries that several configs share."""

from collections.abc import Mapping
from typing import Any

from medseg_networks.bundle.configs.pipelines import create_pipeline
from medseg_networks.bundle.configs.syntax import (
    Config,
    escape_text,
    make_component,
)
from medseg_networks.bundle.spec import BundleSpec


def get_channels(task: BundleSpec) -> list[str]:
    """Return the names of the image's channels."""
    return create_pipeline(task).channels


def build_network(task: BundleSpec, options: Mapping[str, Any]) -> Config:
    """Return `network_def`, with these arguments besides the channel counts."""
    outputs = "$len(@regions)" if task.regions else "$len(@labels)"
    count = len(get_channels(task))
    return make_component(
        task.network,
        in_channels=f"${count} * (1 + 2 * len(@context))" if task.context else count,
        out_channels=outputs,
        **options,
    )


def build_shared_options(task: BundleSpec) -> Config:
    """Return the top-level options of both `train.json` and `inference.json`."""
    return {
        "imports": ["$import operator", "$import os", "$import time", "$import medseg_networks"],
        "bundle_root": ".",
        "dataset_dir": None,
        "weights": "$os.path.join(@bundle_root, 'models', 'model.pt')",
        "device": "$medseg_networks.best_device()",
        "precision": "auto",
        "labels": [escape_text(label) for label in task.labels],
        **create_pipeline(task).build_shared_options(),
        "roi_size": task.roi_size,
        "overlap": 0.25,
    }


def build_model(task: BundleSpec) -> Config:
    """Return the entries of the network and of its input space."""
    return {
        "network_def": build_network(task, task.network_options),
        "network": "$@network_def.to(@device)",
        **create_pipeline(task).build_space(),
    }


def build_entry_points(alias: str, *steps: str) -> Config:
    """Return the id "run", which hosts and the zoo use, and an alias of it for the command line."""
    return {"run": ["$medseg_networks.check_options()", *steps], alias: "%run"}
