"""Loading the weights that a run starts from."""

import logging
from os import PathLike
from pathlib import Path

from torch import nn

from medseg_networks.models.checkpoint import (
    drop_other_members,
    get_other_members,
    get_records,
    has_loaded_weights,
    load_weights,
    read_records,
    verify_weights,
)
from medseg_networks.models.pretrained import load_imagenet
from medseg_networks.models.transfer import load_with_added_context
from medseg_networks.nets.segmenter import Segmenter
from medseg_networks.training.paths import get_initial_path
from medseg_networks.training.provenance import TRAINED_ON
from medseg_networks.training.state import TrainingEvents
from medseg_networks.training.trainer import SliceTrainer
from medseg_networks.training.weights_files import is_ensemble
from medseg_networks.utils.files import expand_user_path

logger = logging.getLogger(__name__)


def _resolve_source(path: Path, fold: int | None) -> Path:
    """`initial/` has the bundle's weights if a new copy has none yet, or if other folds have replaced them."""
    initial_path = get_initial_path(path)
    if initial_path.is_file() and (not path.exists() or (fold is not None and is_ensemble(path))):
        return initial_path
    return path


class StartingWeights:
    """A handler that loads the initial weights. Weights that a host has loaded, as MONAI Label does, take precedence.

    Args:
        network: the network to train.
        source: a weights file, "imagenet", a local copy of the ImageNet weights as .safetensors, or None.
        slices: the number of slices in the network's input. If it is above 1, `source` may also have been trained on
            single slices.
    """

    def __init__(self, network: nn.Module, source: str | PathLike[str] | None, slices: int = 1) -> None:
        self.network = network
        self.source = source
        self.slices = slices

    def attach(self, engine: SliceTrainer) -> None:
        engine.add_event_handler(TrainingEvents.LOAD_WEIGHTS, self._load_source)

    def _load_source(self, trainer: SliceTrainer) -> None:
        state = trainer.training_state
        if has_loaded_weights(self.network):
            verify_weights(self.network)
            state.inherited_fingerprints.update(get_records(self.network).get(TRAINED_ON, ()))
        elif self.source == "imagenet":
            load_imagenet(self.network)
        elif str(self.source).endswith(".safetensors"):
            load_imagenet(self.network, self.source)
        elif self.source:
            path = _resolve_source(expand_user_path(self.source), state.fold)
            self._load_file(path)
            state.inherited_fingerprints.update(read_records(path)[0].get(TRAINED_ON, ()))
        if get_other_members(self.network):
            logger.info("the weights are an ensemble; training starts from its first member")
            drop_other_members(self.network)

    def _load_file(self, path: Path) -> None:
        if isinstance(self.network, Segmenter):
            load_with_added_context(self.network, path, self.slices)
        else:
            load_weights(self.network, path)
