"""The transform that limits a mask to some of its structures."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from medseg_networks.io.structures import Regions, Selection, build_lookup_table, list_structures
from medseg_networks.transforms.loading import Sample


class SelectStructuresd(MapTransform):
    """Sets the labels of all other structures to 0. The selected ones keep their numbers.

    Args:
        keys: the label maps.
        structures: the names of labels or regions, as a list or separated by commas. None selects all.
        labels: the name of each label.
        regions: the labels of each named union of labels.
    """

    def __init__(
        self, keys: KeysCollection, structures: Selection, labels: Sequence[str], regions: Regions = None
    ) -> None:
        super().__init__(keys)
        self.table = None if structures is None else build_lookup_table(list_structures(labels, regions, structures))

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        if self.table is not None:
            for key in self.key_iterator(sample):
                selected = self.table[sample[key].as_tensor().to("cpu", torch.uint8).numpy()]
                sample[key] = MetaTensor(torch.from_numpy(selected)).copy_meta_from(sample[key])
        return sample
