"""`medseg info`: a bundle's labels, input, scores and terms, read from its files without evaluating them."""

import ast
import json
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

from medseg_networks.bundle.configs.syntax import Config
from medseg_networks.bundle.migration import migrate_config
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.datasets.kinds import select_pipeline_kind
from medseg_networks.datasets.layouts import get_layout
from medseg_networks.errors import MedsegError, format_error


def read_config(path: Path) -> Config:
    """Read one JSON config, without resolving its references or expressions."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise MedsegError(f"{path}: not valid JSON ({format_error(error)})") from error


def has_replaced_weights(bundle: Path, metadata: Config) -> bool:
    """Return whether `bundle` is a copy of a shipped bundle that does not have the shipped weights."""
    if metadata.get("name") not in SHIPPED:
        return False
    weights = bundle / "models/model.pt"
    shipped_weights = get_shipped_directory(metadata["name"]) / "models/model.pt"
    return not weights.is_file() or weights.read_bytes() != shipped_weights.read_bytes()


def format_labels(labels: Sequence[str], mask_values: Sequence[int] | None = None) -> str:
    """List the structures with the values that masks have for them, as in "1 liver, 2 spleen"."""
    values = mask_values or range(len(labels))
    return ", ".join(f"{value} {label}" for value, label in list(zip(values, labels, strict=False))[1:])


def _unescape_text(text: str) -> str:
    """Reverse `escape_text`. Any other expression is returned as it is written."""
    try:
        return str(ast.literal_eval(text[1:])) if text.startswith("$") else text
    except (ValueError, SyntaxError):
        return text


def _describe_input(config: Config) -> dict[str, str]:
    kind = select_pipeline_kind(config["layout"], config["modality"])
    entries = {"input": f"{config['modality']} {kind.name}" if kind.spatial_dims == 3 else kind.name}
    if sequences := get_layout(config["layout"]).sequences:
        entries["channels"] = ", ".join(map(_unescape_text, sequences))
    sampling = [
        f"{config['spacing']} {kind.spacing_unit} per pixel" if config.get("spacing") else "resized to a window"
    ]
    if config.get("slice_spacing"):
        sampling.append(f"{config['slice_spacing']} mm per slice")
    if kind.spatial_dims == 3:
        sampling.append(f"{config.get('plane')} slices")
    entries["sampling"] = ", ".join(sampling)
    entries["window"] = " × ".join(map(str, config["roi_size"]))
    return entries


def _describe_scores(bundle: Path, metadata: Config) -> str:
    scores: dict[str, Any] = {} if has_replaced_weights(bundle, metadata) else metadata.get("eval_metrics", {})
    described = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in scores.items())
    return described or "none recorded for these weights; a training run's report.html has its validation scores"


def describe_bundle(bundle: Path) -> str:
    """Summarise a bundle. No expression of its configs is evaluated, so the bundle need not be trusted.

    Args:
        bundle: The bundle's directory.

    Returns:
        Several lines of text.
    """
    metadata = read_config(bundle / "configs/metadata.json")
    config = read_config(bundle / "configs/inference.json")
    migrate_config(config)
    weights = bundle / "models/model.pt"
    terms = bundle / "docs/data_license.txt"
    entries = {
        "task": _unescape_text(metadata.get("task", "")),
        "labels": format_labels([*map(_unescape_text, config["labels"])], config.get("mask_values")),
        **_describe_input(config),
        "network": config["network_def"]["_target_"].removeprefix("medseg_networks."),
        "weights": f"{weights.stat().st_size / 1e6:.1f} MB" if weights.is_file() else "none; train the bundle first",
        "scores": _describe_scores(bundle, metadata),
        "directory": str(bundle),
    }
    if (bundle / "docs/README.md").is_file():
        entries["model card"] = str(bundle / "docs/README.md")
    lines = [f"{bundle.name} {metadata['version']}", *(f"  {name}: {text}" for name, text in entries.items())]
    if terms.is_file():
        lines += ["  terms:", indent(terms.read_text("utf-8", "replace").rstrip(), "    ")]
    else:
        lines.append("  terms: not stated; the bundle has no docs/data_license.txt")
    return "\n".join(lines)
