"""Validation distributed over processes."""

from typing import Any

from monai.data import DataLoader
from monai.engines import SupervisedEvaluator
from torch.utils.data import Subset

from medseg_networks.utils.distributed import get_rank, get_world_size


class SharedValidator(SupervisedEvaluator):
    """A `SupervisedEvaluator` that gives each process different cases. Its metrics must gather their results.

    torch's `DistributedSampler` would repeat cases to equalise the shards, which would change the score.

    Args:
        val_data_loader: the loader of all cases.
        kwargs: the other arguments of `SupervisedEvaluator`.
    """

    def __init__(self, val_data_loader: DataLoader, **kwargs: Any) -> None:
        cases: Any = val_data_loader.dataset
        shard = Subset(cases, range(get_rank(), len(cases), get_world_size()))
        # A process without a case still has to join the collective operations, so it runs one empty iteration.
        super().__init__(val_data_loader=DataLoader(shard) if len(shard) or not len(cases) else [{}], **kwargs)

    def _iteration(self, engine: SupervisedEvaluator, batchdata: dict[str, Any]) -> Any:
        return super()._iteration(engine, batchdata) if batchdata else []
