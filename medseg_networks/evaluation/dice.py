"""Dice of label maps in tensors, for validation during training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from torch import Tensor

from medseg_networks.transforms.regions import Regions
from medseg_networks.utils.constants import IGNORE_LABEL
from medseg_networks.utils.distributed import all_gather
from medseg_networks.utils.overlap import compute_dice_from_counts


def compute_dice(
    mask: Tensor, truth: Tensor, classes: int, regions: Regions | None = None, labelled: Tensor | None = None
) -> np.ndarray:
    """Compute the Dice of each structure in two label maps of one shape.

    Args:
        mask: the prediction.
        truth: the label. Its voxels with the value `IGNORE_LABEL` do not count.
        classes: the number of labels, the background included.
        regions: the labels of each structure; by default, each of the labels 1 to `classes` − 1 is one.
        labelled: for each label, whether `truth` annotates it; by default all.

    Returns:
        A score for each structure. A false negative or false positive structure scores 0. The score is NaN if the
        structure is in neither map or is not labelled.
    """
    truth = truth.to(mask.device).int()
    codes = truth.masked_fill(truth == IGNORE_LABEL, classes) * classes + mask.int()
    counts = torch.bincount(codes.flatten(), minlength=classes**2)[: classes**2]
    confusion = counts.reshape(classes, classes).cpu().numpy()
    structures = regions.values() if regions else [[value] for value in range(1, classes)]
    members = np.array([np.isin(np.arange(classes), values) for values in structures])
    intersections = (members @ confusion * members).sum(1)
    scores = compute_dice_from_counts(intersections, members @ confusion.sum(1), members @ confusion.sum(0))
    if labelled is not None:
        scores[members @ ~labelled.cpu().numpy().astype(bool).ravel()] = np.nan
    return scores


class VolumeDice:
    """A metric for an evaluator: each structure's Dice averaged over the volumes, and the mean of those.

    It takes label maps, whereas MONAI's `MeanDice` requires one-hot volumes and by default does not count a false
    positive structure.

    Args:
        labels: the name of each label value, from the background's 0 on.
        regions: structures made of several labels, which are then scored instead of the labels.
    """

    def __init__(self, labels: Sequence[str], regions: Regions | None = None) -> None:
        self.labels = labels
        self.regions = regions
        self._scores: list[np.ndarray] = []

    def attach(self, engine: Engine, name: str) -> None:
        """Report the mean as `name`, and each structure as `dice/<structure>`, in `engine.state.metrics`."""
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self._scores.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._score_batch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._publish_means, name)

    def _score_batch(self, engine: Engine) -> None:
        outputs: Any = engine.state.output
        samples: Any = engine.state.batch
        for output, sample in zip(outputs, samples, strict=True):
            mask = output["pred"].as_tensor()
            truth = output["label"].as_tensor()
            self._scores.append(compute_dice(mask, truth, len(self.labels), self.regions, sample.get("labelled")))

    def _publish_means(self, engine: Engine, name: str) -> None:
        scores = [volume_scores for process_scores in all_gather(self._scores) for volume_scores in process_scores]
        means = np.ma.masked_invalid(scores).mean(0)
        engine.state.metrics[name] = float(means.mean()) if means.count() else 0.0
        for structure, mean in zip(self.regions or self.labels[1:], means.filled(np.nan), strict=True):
            engine.state.metrics[f"dice/{structure}"] = mean
