"""Adding quality control to weights that were trained without it."""

from typing import Any

from medseg_networks.bundle.options import check_options
from medseg_networks.bundle.registry import locate_bundle
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.errors import MedsegError, unwrap_user_errors
from medseg_networks.io.formats import FilePath
from medseg_networks.models.checkpoint import load_weights
from medseg_networks.training.calibration import calibrate_weights


def calibrate_bundle(
    bundle: FilePath, dataset_dir: FilePath | None = None, overlay: FilePath = "", **options: Any
) -> None:
    """Record in a bundle's weights what `check_domain` and the confidences need, as the end of a training does.

    The network's parameters, and therefore its masks, do not change.

    Args:
        bundle: the bundle's name or directory.
        dataset_dir: the data that the weights were trained on, if `train.json` does not name it. Its training cases
            give the domain statistics, and its validation cases calibrate the confidences.
        overlay: the training's overlay, if it had one.
        options: override top-level options of `train.json`.
    """
    with unwrap_user_errors():
        directory = locate_bundle(str(bundle))
        workflow = build_workflow(directory, "train", overlay, logs=False, dataset_dir=dataset_dir, **options)
        check_options(workflow)
        get_entry = workflow.parser.get_parsed_content
        if not len(get_entry("train#dataset")):
            raise MedsegError("there are no training cases; set dataset_dir to the training data")
        network = get_entry("network").eval()
        load_weights(network, get_entry("weights"))
        inferer = get_entry("validate#inferer")
        inferer.verify = True
        inferer.load_calibration(network)  # Rejects weights that were trained with other settings.
        calibrate_weights(
            get_entry("weights"), network, inferer, get_entry("train#dataset"), get_entry("validate#dataset")
        )
