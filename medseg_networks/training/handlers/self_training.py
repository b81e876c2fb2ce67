"""Learning from unlabelled scans by self-training with a mean teacher."""

from collections.abc import Iterator

import torch
from ignite.engine import Events
from torch import Tensor, nn

from medseg_networks.errors import MedsegError
from medseg_networks.nets.slabs import adapt_to_windows
from medseg_networks.training.handlers.schedule import get_progress
from medseg_networks.training.moving_average import MovingAverage
from medseg_networks.training.pseudo_labels import apply_cutmix, compute_pseudo_labels
from medseg_networks.training.state import TrainingEvents
from medseg_networks.training.trainer import SliceTrainer
from medseg_networks.training.unlabelled import UnlabelledBatches
from medseg_networks.utils.constants import IGNORE_LABEL
from medseg_networks.utils.device import create_autocast
from medseg_networks.utils.distributed import broadcast_buffers

TEACHER_DECAY = 0.99


class SelfTraining:
    """A handler that fills a part of each batch with crops of unlabelled scans, which a teacher labels.

    The teacher is a moving average of the network. Voxels where its confidence is low are ignored by the loss. The
    network sees the crops mixed by CutMix, so it cannot simply repeat the teacher's computation.

    Args:
        network: the network that is trained.
        batches: the unlabelled crops. Each batch replaces as many crops of a training batch.
        threshold: the minimum confidence of a pseudo-label.
        start: the fraction of the run that uses only labelled cases, while the teacher is unreliable.
    """

    def __init__(
        self, network: nn.Module, batches: UnlabelledBatches, threshold: float = 0.9, start: float = 0.25
    ) -> None:
        for name, value in {"threshold": threshold, "start": start}.items():
            if not isinstance(value, int | float) or not 0 <= value < 1:
                raise MedsegError(f"the {name} of self-training must be at least 0 and below 1, got {value!r}")
        self.teacher = MovingAverage(network, TEACHER_DECAY)
        self.batches = batches
        self.threshold = threshold
        self.start = start
        self._iterator: Iterator[dict[str, Tensor]] = iter(())
        self._unlabelled_count = 0  # in the current batch

    def attach(self, trainer: SliceTrainer) -> None:
        trainer.training_state.checkpointables["teacher"] = self.teacher
        trainer.add_event_handler(TrainingEvents.PREPARE_DATA, self._prepare_scans)
        trainer.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        trainer.add_event_handler(Events.ITERATION_STARTED, self._insert_crops)
        trainer.add_event_handler(TrainingEvents.BATCH_AUGMENTED, self._assign_pseudo_labels)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._update_teacher)

    def _prepare_scans(self, trainer: SliceTrainer) -> None:
        self.batches.prepare()
        self.batches.device = trainer.state.device
        self.batches.steps = trainer.state.epoch_length
        trainer.training_state.unlabelled_fingerprints = self.batches.fingerprints

    def _start_epoch(self, trainer: SliceTrainer) -> None:
        broadcast_buffers(self.teacher.network)  # A resumed run restores the teacher of rank 0 in every process.
        self.batches.epoch = trainer.state.epoch
        self._iterator = iter(self.batches)

    def _insert_crops(self, trainer: SliceTrainer) -> None:
        self._unlabelled_count = 0
        if get_progress(trainer) < self.start:
            return
        batch = trainer.state.batch
        unlabelled = next(self._iterator)
        self._unlabelled_count = len(unlabelled["image"])
        batch["image"][-self._unlabelled_count :] = unlabelled["image"]
        if "labelled" not in batch:
            batch["labelled"] = batch["image"].new_ones((len(batch["image"]), IGNORE_LABEL), dtype=torch.bool)
        batch["labelled"][-self._unlabelled_count :] = True

    @torch.no_grad()
    def _assign_pseudo_labels(self, trainer: SliceTrainer) -> None:
        if not self._unlabelled_count:
            return
        images = trainer.state.batch["image"][-self._unlabelled_count :]
        labels = trainer.state.batch["label"][-self._unlabelled_count :]
        with create_autocast(images.device, trainer.dtype):
            logits = adapt_to_windows(self.teacher.network, images.ndim - 2)(images.float())
        pseudo_labels = compute_pseudo_labels(logits, self.threshold, has_regions=logits.shape == labels.shape)
        images[:], labels[:] = apply_cutmix(images, pseudo_labels)

    def _update_teacher(self, trainer: SliceTrainer) -> None:
        self.teacher.update_weights(trainer.state.iteration)
