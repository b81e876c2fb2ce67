"""Writing a task's `configs/` directory. Run as a module, it rewrites those of the shipped bundles."""

from pathlib import Path

from medseg_networks import __version__
from medseg_networks.bundle.configs.common import get_channels
from medseg_networks.bundle.configs.inference import build_inference_config
from medseg_networks.bundle.configs.overlays import build_evaluate_config, build_multi_gpu_config, build_paper_config
from medseg_networks.bundle.configs.pipelines import create_pipeline
from medseg_networks.bundle.configs.syntax import Config, escape_text, escape_values, to_json
from medseg_networks.bundle.configs.train import build_train_config
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.bundle.spec import BundleSpec
from medseg_networks.utils.files import write_atomically

SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"

LOGGING = """\
[loggers]
keys=root,medseg

[handlers]
keys=console

[formatters]
keys=plain

[logger_root]
level=WARNING
handlers=console

[logger_medseg]
qualname=medseg_networks
level=INFO
handlers=

[handler_console]
class=StreamHandler
formatter=plain
args=(sys.stderr,)

[formatter_plain]
format=%(message)s
"""


def build_metadata(task: BundleSpec) -> Config:
    """`network_data_format` describes one window, as that is what the network takes.

    The output's `channel_def` names the values of the mask even where the network scores regions, as hosts take their
    labels from it.
    """
    offsets = [f" {sign}{distance:g} mm" for distance in task.context for sign in "-+"]
    inputs = [escape_text(channel + offset) for offset in ("", *offsets) for channel in get_channels(task)]
    window = {"spatial_shape": task.roi_size, "dtype": "float32", "is_patch_data": True}
    return {
        "schema": SCHEMA,
        "version": task.version,
        "changelog": {version: escape_text(change) for version, change in task.changelog.items()},
        "monai_version": "1.6.2",
        "pytorch_version": "2.15.0",
        "numpy_version": "2.6.0",
        "required_packages_version": {
            "medseg-networks": __version__,
            "nibabel": "5.5.0",
            "pytorch-ignite": "0.5.5",
            "tensorboard": "2.22.0",
        },
        "name": escape_text(task.name),
        "task": escape_text(task.summary),
        "description": escape_text(
            f"{task.summary}, segmented {create_pipeline(task).description} with {task.network}."
        ),
        "authors": "The medseg-networks contributors",
        "copyright": "Copyright the medseg-networks contributors",
        "data_type": {"US": "png", "SM": "tiff"}.get(task.modality, "nibabel"),
        "intended_use": "Research",
        **task.metadata,
        "network_data_format": {
            "inputs": {
                "image": {
                    "type": "image",
                    "format": "hounsfield" if task.modality == "CT" else "magnitude",
                    "modality": task.modality,
                    "num_channels": len(inputs),
                    **window,
                    "value_range": [0, 1],
                    "channel_def": {str(index): name for index, name in enumerate(inputs)},
                }
            },
            "outputs": {
                "pred": {
                    "type": "image",
                    "format": "segmentation",
                    "num_channels": len(task.regions or task.labels),
                    **window,
                    "value_range": [],
                    "channel_def": {str(value): escape_text(label) for value, label in enumerate(task.labels)},
                }
            },
        },
    }


def render_config_files(task: BundleSpec) -> dict[str, str]:
    """Return the text of each file in `configs/`, by name."""
    configs = {
        "metadata": build_metadata(task),
        "inference": build_inference_config(task),
        "train": build_train_config(task),
        "evaluate": build_evaluate_config(task),
        "multi_gpu_train": build_multi_gpu_config(),
        "paper": build_paper_config(task),
    }
    for config in (configs["inference"], configs["train"], configs["evaluate"]):
        config |= {name: escape_values(value) for name, value in task.options.items() if name in config}
    # What describes the training data does not hold for the scans to segment.
    configs["inference"] |= {name: None for name in ("dataset_dir", "mpp") if name in configs["inference"]}
    return {f"{name}.json": to_json(config) + "\n" for name, config in configs.items()} | {"logging.conf": LOGGING}


def write_configs(task: BundleSpec, bundle: Path) -> None:
    for name, text in render_config_files(task).items():
        with write_atomically(bundle / "configs" / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for shipped in SHIPPED.values():
        write_configs(shipped, get_shipped_directory(shipped.name))
