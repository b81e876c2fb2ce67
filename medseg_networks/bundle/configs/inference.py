"""The builder of `inference.json`."""

from medseg_networks.bundle.configs.common import build_entry_points, build_model, build_shared_options
from medseg_networks.bundle.configs.pipelines import create_pipeline
from medseg_networks.bundle.configs.syntax import (
    Config,
    make_component,
)
from medseg_networks.bundle.spec import BundleSpec


def build_evaluator(section: str = "", **arguments: str) -> Config:
    """Return a `CaseEvaluator` of the entries whose ids begin with `section`."""
    return make_component(
        "CaseEvaluator",
        device="@device",
        val_data_loader=f"@{section}dataset",
        network="@network",
        inferer=f"@{section}inferer",
        postprocessing=f"@{section}postprocessing",
        val_handlers=f"@{section}handlers",
        **arguments,
    )


def build_inference_config(task: BundleSpec) -> Config:
    """Return the content of `inference.json`."""
    return {
        **build_shared_options(task),
        "output_dir": "$os.path.join(@bundle_root, 'eval')",
        **create_pipeline(task).build_inference_options(),
        **build_model(task),
        **create_pipeline(task).build_inference_entries(),
        "handlers": [make_component("WeightsLoader", network="@network", path="@weights")],
        "evaluator": build_evaluator(results="@results"),
        "initialize": [],
        **build_entry_points("inference", "$@evaluator.run()"),
        "finalize": [],
    }
