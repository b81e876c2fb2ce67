"""The files of a bundle that may leave the machine that it was trained on."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from medseg_networks.bundle.configs.syntax import Config, escape_text, to_json
from medseg_networks.bundle.description import has_replaced_weights, read_config
from medseg_networks.bundle.overlay import merge_overlay
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.datasets.patients import NUMBERED_PATIENT
from medseg_networks.errors import MedsegError

CONFIG_NAMES = ("metadata", "inference", "train", "evaluate", "multi_gpu_train", "paper")
MODEL_CARD = "docs/README.md"
VERBATIM_FILES = ("LICENSE", "configs/logging.conf", MODEL_CARD, "docs/data_license.txt", "models/model.pt")
LOCAL_OPTIONS = ("dataset_dir", "unlabelled_dir", "split_file", "cache_dir", "mpp")
PATIENT_LISTS = ("validation_patients", "test_patients")
PUBLIC_PATIENTS = {
    patient
    for spec in SHIPPED.values()
    for patient in (*spec.validation_patients, *spec.test_patients, *spec.paper.options.get("test_patients", ()))
}
ABSOLUTE_PATH = re.compile(r"""(^|['"])(/\w|~/|[A-Za-z]:[\\/]|\\\\\w+\\)""")
RETRAINED_NOTICE = "**These are not the weights that the card below describes: the bundle has been trained again.**\n\n"


def _remove_local_options(config: Config) -> Config:
    """Remove paths and patient names, except those of public data sets. A hash of the names then splits the data."""
    config = config | {name: None for name in LOCAL_OPTIONS if name in config}
    if config.get("start_from") not in (None, "imagenet", "@weights"):
        config["start_from"] = None
    if config.get("patient_pattern"):
        config["patient_pattern"] = NUMBERED_PATIENT
    if any(str(patient) not in PUBLIC_PATIENTS for name in PATIENT_LISTS for patient in config.get(name) or ()):
        config |= {name: [] for name in PATIENT_LISTS} | {"held_out_share": config.get("held_out_share") or 0.1}
    return config


def _iter_absolute_path_ids(value: Any, config_id: str = "") -> Iterator[str]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_absolute_path_ids(item, f"{config_id}#{key}".lstrip("#"))
    elif isinstance(value, str) and ABSOLUTE_PATH.search(value):
        yield config_id


def _merge_training_overlay(configs: dict[str, Config], overlay: str) -> None:
    """Merge an overlay into `train` and `inference`, except for the ids that only the other one defines."""
    from monai.bundle import ConfigParser

    top_level_ids = {name: set(configs.get(name, ())) for name in ("train", "inference")}
    defined_ids = set().union(*top_level_ids.values())
    for name in top_level_ids.keys() & configs.keys():
        parser = ConfigParser(configs[name])
        merge_overlay(parser, overlay, f"{name}.json", ignored_ids=defined_ids - top_level_ids[name])
        configs[name] = parser.get()


def _update_data_format(metadata: Config, inference: Config) -> None:
    """Make the window and the labels in `metadata` those of `inference`. Hosts read them from the metadata."""
    data_format = metadata["network_data_format"]
    prediction = data_format["outputs"]["pred"]
    for tensor in (data_format["inputs"]["image"], prediction):
        tensor["spatial_shape"] = inference["roi_size"]
    prediction["num_channels"] = len(inference.get("regions") or inference["labels"])
    prediction["channel_def"] = {str(value): label for value, label in enumerate(inference["labels"])}


def _remove_outdated_scores(metadata: Config, files: dict[str, bytes]) -> None:
    """Drop the scores of a shipped bundle that was trained again, and mark its model card if that is unchanged."""
    metadata.pop("eval_metrics", None)
    if files.get(MODEL_CARD) == (get_shipped_directory(metadata["name"]) / MODEL_CARD).read_bytes():
        files[MODEL_CARD] = RETRAINED_NOTICE.encode() + files[MODEL_CARD]


def collect_shareable_files(bundle: Path, overlay: str = "") -> dict[str, bytes]:
    """Collect the files that belong in a shared bundle. Runs, earlier weights and unknown files are omitted.

    Args:
        bundle: The bundle's directory.
        overlay: The JSON or YAML file that it was trained with, if any.

    Returns:
        The content of each file, by its POSIX path relative to the bundle.
    """
    scripts = [file.relative_to(bundle).as_posix() for file in bundle.glob("scripts/**/*.py")]
    files = {name: (bundle / name).read_bytes() for name in (*VERBATIM_FILES, *scripts) if (bundle / name).is_file()}
    config_paths = {name: bundle / "configs" / f"{name}.json" for name in CONFIG_NAMES}
    configs = {name: read_config(path) for name, path in config_paths.items() if path.is_file() or name == "metadata"}
    metadata = configs["metadata"]
    if overlay:
        _merge_training_overlay(configs, overlay)
        _update_data_format(metadata, configs["inference"])
    if has_replaced_weights(bundle, metadata):
        _remove_outdated_scores(metadata, files)
    metadata["name"] = escape_text(bundle.name)
    for name, config in configs.items():
        shareable = _remove_local_options(config)
        if config_id := next(_iter_absolute_path_ids(shareable), None):
            raise MedsegError(
                f"{config_paths[name]}: {config_id} contains an absolute path; make it relative to @bundle_root"
            )
        files[f"configs/{name}.json"] = (to_json(shareable) + "\n").encode()
    return files
