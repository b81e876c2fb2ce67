"""The state that a trainer shares with its handlers, and the events that order their work."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from ignite.engine import EventEnum
from torch import nn


class Checkpointable(Protocol):
    """An object whose state is part of the resume state."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class TrainingEvents(EventEnum):
    """The phases of a run's start, of a step and of an epoch's end, in the order in which `SliceTrainer` fires them.

    A handler attaches to the phase that it implements, so its position in `train#handlers` has no effect. Handlers of
    Ignite's `STARTED` and `EPOCH_COMPLETED` run after all phases of that event.
    """

    PREPARE_DATA = "prepare_data"
    LOAD_WEIGHTS = "load_weights"
    RESTORE_STATE = "restore_state"

    BATCH_AUGMENTED = "batch_augmented"

    REPORT_LOSS = "report_loss"
    VALIDATE = "validate"
    SAVE_WEIGHTS = "save_weights"
    RECORD_METRICS = "record_metrics"
    SAVE_STATE = "save_state"


@dataclass
class TrainingState:
    """The values that handlers exchange, in addition to Ignite's epoch and iteration counters.

    Attributes:
        checkpointables: the objects that `ResumeState` saves and restores, by their key in the resume state.
        saved_epoch: the epoch whose weights are in the weights file, or 0 before the first save.
        curves: one row of `curves.csv` for each completed epoch.
        micro_batch_count: the number of micro-batches in a step, or 0 before the first step.
        min_micro_batch_count: its lower bound, with which a resumed run repeats the original computation.
        progress: in a run with a time limit, the completed fraction of the schedule. Otherwise None.
        elapsed_seconds: in a run with a time limit, the time used so far.
        averaged_network: with weight averaging, the network that is validated and saved.
        unlabelled_fingerprints: the fingerprints of the scans that self-training uses.
        inherited_fingerprints: the fingerprints of the scans and labels that the initial weights were trained on.
        data_digest: a hash of the scans and labels of the training and validation cases.
        fold: the cross-validation fold, or None.
        exit_stack: closed when the run ends, also by an exception.
    """

    checkpointables: dict[str, Checkpointable] = field(default_factory=dict)
    saved_epoch: int = 0
    curves: list[dict[str, Any]] = field(default_factory=list)
    micro_batch_count: int = 0
    min_micro_batch_count: int = 1
    progress: float | None = None
    elapsed_seconds: float = 0.0
    averaged_network: nn.Module | None = None
    unlabelled_fingerprints: list[str] = field(default_factory=list)
    inherited_fingerprints: set[str] = field(default_factory=set)
    data_digest: str = ""
    fold: int | None = None
    exit_stack: ExitStack = field(default_factory=ExitStack)

    @property
    def is_time_limited(self) -> bool:
        return self.progress is not None
