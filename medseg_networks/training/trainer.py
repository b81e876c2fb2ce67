"""The training loop and its step."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer
from monai.handlers import CheckpointLoader, ValidationHandler
from monai.transforms import Randomizable
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from medseg_networks.errors import MedsegError, check_flags
from medseg_networks.losses.partial import mask_unlabelled
from medseg_networks.nets.slabs import adapt_to_windows
from medseg_networks.training.cache import VolumeCache
from medseg_networks.training.micro_batches import count_micro_batches
from medseg_networks.training.provenance import compute_data_digest
from medseg_networks.training.sampler import SliceBatches
from medseg_networks.training.state import TrainingEvents, TrainingState
from medseg_networks.utils.cuda_graph import CudaGraphFunction
from medseg_networks.utils.device import create_autocast, enable_cudnn_benchmark, select_dtype
from medseg_networks.utils.distributed import all_gather, broadcast_buffers, check_process_group, get_rank, unwrap_ddp
from medseg_networks.utils.files import translate_disk_errors

logger = logging.getLogger(__name__)

FINITE_CHECK_INTERVAL = 20  # in steps; reading a loss synchronizes the CPU with the GPU


class SliceTrainer(SupervisedTrainer):
    """A `SupervisedTrainer` that augments on the device, uses mixed precision on CPUs too, and clips gradients.

    A batch that does not fit into the free memory is split into micro-batches whose gradients are accumulated. After
    each epoch, `state.metrics["train_loss"]` is its mean loss. The random numbers of an epoch depend only on torch's
    seed at construction, the epoch and the rank. Handlers exchange values through `training_state` and attach to
    `TrainingEvents`.

    Args:
        augmentation: applied to each batch once it is on the device.
        precision: "auto", "bf16", "fp16" or "fp32".
        max_grad_norm: the norm that gradients are clipped to, or None.
        val_dataset: prepared before the first step, so that an invalid validation case does not end a long run.
        cuda_graphs: whether to capture the forward and backward pass as a CUDA graph and replay it. The Python code
            of the network and the loss must then do the same in every step. It has no effect on a CPU, with
            `DistributedDataParallel` or in fp16.
        kwargs: the arguments of `SupervisedTrainer`.
    """

    def __init__(
        self,
        augmentation: Callable[[dict[str, Tensor]], dict[str, Tensor]],
        precision: str = "auto",
        max_grad_norm: float | None = None,
        val_dataset: VolumeCache | None = None,
        cuda_graphs: bool = False,
        **kwargs: Any,
    ) -> None:
        check_flags(cuda_graphs=cuda_graphs)
        handlers = kwargs.pop("train_handlers", None) or []
        super().__init__(**{"decollate": False, **kwargs})
        if not isinstance(self.state.max_epochs, int) or self.state.max_epochs < 1:
            raise MedsegError(f"epochs must be an integer of at least 1, got {self.state.max_epochs!r}")
        self.augmentation = augmentation
        self.max_grad_norm = max_grad_norm
        self.val_dataset = val_dataset
        self.seed = torch.initial_seed()
        self.dtype = select_dtype(self.state.device, precision)
        self.loss_scaler = torch.GradScaler(self.state.device.type, enabled=self.dtype == torch.float16)
        is_replicated = isinstance(self.network, DistributedDataParallel)
        self.cuda_graphs = cuda_graphs and not is_replicated and not self.loss_scaler.is_enabled()
        self.training_state = TrainingState(
            {"network": unwrap_ddp(self.network), "optimizer": self.optimizer, "loss_scaler": self.loss_scaler}
        )
        self._losses: list[Tensor] = []
        self._trained_parameters: list[nn.Parameter] = []
        self._graph = CudaGraphFunction(self._compute_gradients)
        self._graph_modes: list[bool] = []
        self._attach_handlers(handlers)

    @property
    def train_dataset(self) -> object:
        return getattr(self.data_loader, "dataset", None)

    def run(self) -> None:  # type: ignore[override]
        check_process_group()
        if isinstance(self.data_loader, SliceBatches):
            self.data_loader.prepare()
            self.data_loader.device = self.state.device
            self.state.epoch_length = self.state.epoch_length or len(self.data_loader)
            logger.info("%d training cases", len(self.data_loader.dataset))
        if isinstance(self.val_dataset, VolumeCache):
            logger.info("%d validation cases", len(self.val_dataset.prepare()))
        if not self.training_state.data_digest:
            self.training_state.data_digest = compute_data_digest([self.train_dataset, self.val_dataset])
        with enable_cudnn_benchmark(), translate_disk_errors("output_dir"), self.training_state.exit_stack:
            super().run()

    def _attach_handlers(self, handlers: Sequence[Any]) -> None:
        """MONAI's handlers that load weights and validate have no phase, so they are attached before the phases."""
        early_types = (CheckpointLoader, ValidationHandler)
        self.register_events(*TrainingEvents)
        self.add_event_handler(Events.EPOCH_STARTED, self._seed_epoch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._summarize_epoch)
        self._register_handlers([handler for handler in handlers if isinstance(handler, early_types)])
        self.add_event_handler(Events.STARTED, self._run_start_phases)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._run_epoch_phases)
        self._register_handlers([handler for handler in handlers if not isinstance(handler, early_types)])

    def _run_start_phases(self) -> None:
        self.fire_event(TrainingEvents.PREPARE_DATA)
        self.fire_event(TrainingEvents.LOAD_WEIGHTS)
        self.fire_event(TrainingEvents.RESTORE_STATE)

    def _run_epoch_phases(self) -> None:
        self.fire_event(TrainingEvents.VALIDATE)
        self.fire_event(TrainingEvents.SAVE_WEIGHTS)
        self.fire_event(TrainingEvents.RECORD_METRICS)
        self.fire_event(TrainingEvents.SAVE_STATE)

    def _seed_epoch(self) -> None:
        (seed,) = np.random.SeedSequence([self.seed, self.state.epoch, get_rank()]).generate_state(1).tolist()
        torch.manual_seed(seed)
        if isinstance(self.augmentation, Randomizable):
            self.augmentation.set_random_state(seed)
        if isinstance(self.data_loader, SliceBatches):
            self.data_loader.epoch = self.state.epoch

    def _iteration(self, engine: SupervisedTrainer, batchdata: dict[str, Tensor]) -> dict[str, Tensor]:
        device = self.state.device
        batch = self.augmentation({key: value.to(device, non_blocking=True) for key, value in batchdata.items()})
        self.state.batch = batch
        self.fire_event(TrainingEvents.BATCH_AUGMENTED)
        images = batch["image"].float()
        labels = batch["label"]
        labelled = [batch["labelled"]] if "labelled" in batch else []
        if not self.training_state.micro_batch_count:
            self._plan_micro_batches(images)
        if not self.network.training:
            self.network.train()
        loss, prediction, *gradients = self._get_gradient_function()(images, labels, *labelled)
        for parameter, gradient in zip(self._trained_parameters, gradients, strict=True):
            parameter.grad = gradient
        loss = loss.clone()  # The next replay overwrites the outputs of a CUDA graph.
        self.state.output = {"image": images, "label": labels, "pred": prediction.clone(), "loss": loss}
        self._update_weights()
        self._losses.append(loss)
        if len(self._losses) % FINITE_CHECK_INTERVAL == 0:
            self._check_finite([loss])
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _get_gradient_function(self) -> Callable[..., Sequence[Tensor]]:
        """The CUDA graph is captured again after a handler has frozen or unfrozen a layer."""
        if not self.cuda_graphs:
            return self._compute_gradients
        modes = [module.training for module in self.network.modules()]
        modes += [parameter.requires_grad for group in self.optimizer.param_groups for parameter in group["params"]]
        if modes != self._graph_modes:
            self._graph = CudaGraphFunction(self._compute_gradients)
            self._graph_modes = modes
        return self._graph

    def _compute_gradients(self, images: Tensor, labels: Tensor, labelled: Tensor | None = None) -> list[Tensor]:
        """Return the loss, the prediction, and the gradient of each of `_trained_parameters`."""
        self.optimizer.zero_grad()
        count = self.training_state.micro_batch_count
        total_loss = images.new_zeros(())
        predictions: list[Tensor] = []
        network = adapt_to_windows(self.network, images.ndim - 2)
        flags = [None] * count if labelled is None else labelled.tensor_split(count)
        for image, label, flag in zip(images.tensor_split(count), labels.tensor_split(count), flags, strict=True):
            # The micro-batch count may differ between ranks, so gradients are reduced only in the last micro-batch.
            is_last = len(predictions) == count - 1
            replica = self.network
            with replica.no_sync() if isinstance(replica, DistributedDataParallel) and not is_last else nullcontext():
                with create_autocast(images.device, self.dtype):
                    prediction = self.inferer(image, network)
                loss = self._compute_loss(prediction, label, flag) * (len(image) / len(images))
                self.loss_scaler.scale(loss).backward()
            total_loss += loss.detach()
            predictions.append(prediction.detach())
        gradients = {weight: weight.grad for weight in self.network.parameters() if weight.grad is not None}
        self._trained_parameters = list(gradients)
        return [total_loss, torch.cat(predictions), *gradients.values()]

    def _compute_loss(self, logits: Tensor, label: Tensor, labelled: Tensor | None) -> Tensor:
        """A slab's slices are joined along the rows, since a fifth axis of the logits means deep supervision."""
        if label.ndim == 5:
            logits = logits.flatten(-3, -2)
            label = label.flatten(-3, -2)
        logits = logits.float()
        if labelled is not None:
            logits, label = mask_unlabelled(logits, label, labelled)
        return self.loss_function(logits, label).mean()

    def _update_weights(self) -> None:
        self.loss_scaler.unscale_(self.optimizer)
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self._trained_parameters, self.max_grad_norm, foreach=True)
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()

    def _plan_micro_batches(self, images: Tensor) -> None:
        state = self.training_state
        count = count_micro_batches(unwrap_ddp(self.network), images, self.dtype, state.min_micro_batch_count)
        state.micro_batch_count = count
        suffix = f", in {count} micro-batches to fit the memory" if count > 1 else ""
        logger.info("training on %s in %s with batches of %d%s", images.device, self.dtype, len(images), suffix)

    def _check_finite(self, tensors: Iterable[Tensor]) -> None:
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise MedsegError(
                f"the loss or the weights were not finite in epoch {self.state.epoch}, and nothing of that epoch was "
                "saved; train with a lower learning_rate"
            )

    def _summarize_epoch(self) -> None:
        mean_loss = torch.stack(self._losses).mean()
        self._losses.clear()
        self._check_finite([mean_loss, *self.network.parameters()])
        self.state.metrics["train_loss"] = float(np.mean(all_gather(mean_loss.item())))
        broadcast_buffers(self.network)
        if self.training_state.averaged_network is not None:
            broadcast_buffers(self.training_state.averaged_network)
        self.fire_event(TrainingEvents.REPORT_LOSS)
