"""The transform that reads labels."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.numbering import AUTO_SCHEME, Schemes
from medseg_networks.io.annotations.reader import UNLABELLED, LabelReader
from medseg_networks.io.annotations.slices import ALL_SLICES
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.transforms.loading import Sample, get_label_source, list_sample_paths, to_tensor, to_volume


class LoadLabeld(MapTransform):
    """A label's files → uint8 MetaTensor (1, X, Y, Z) of label indices on the grid of "image", which must be loaded.

    Voxels that are not labelled are 255. If the case does not label every structure, "labelled" is added: a bool tensor
    with an entry for each label. "label_notes" has what the label holds that was not used.

    Args:
        keys: the label.
        labels: the name of each label, from the background on. Named structures are matched to them.
        schemes, scheme: the options `label_schemes` and `label_scheme`, which translate stored values and colours.
        missing_structures: what a structure is that a label with names does not mention: "unlabelled" or "background".
        labelled_slices: "all", or "nonempty" if only the slices that contain a structure are labelled. A case's own
            "labelled_slices" takes precedence.
    """

    def __init__(
        self,
        keys: KeysCollection,
        labels: Sequence[str],
        schemes: Schemes | None = None,
        scheme: str = AUTO_SCHEME,
        missing_structures: str = UNLABELLED,
        labelled_slices: str = ALL_SLICES,
    ) -> None:
        super().__init__(keys)
        self.reader = LabelReader(labels, schemes, scheme, missing_structures, labelled_slices)

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        scan = to_volume(sample["image"])
        if scan.frames > 1:
            raise MedsegError(f"{scan.source}: has {scan.frames} frames; train on the labelled frame alone")
        series = sample.get("image_series")
        private_paths = PrivatePaths(list_sample_paths(sample, self.keys) if series or sample.get("private") else ())
        with private_paths.redact_errors():
            for key in self.key_iterator(sample):
                label_map = self.reader.read_label_map(get_label_source(sample, key), scan.grid, series)
                name = private_paths.describe(label_map.volume.source)
                sample[key] = to_tensor(label_map.volume, name)
                sample["label_notes"] = "\n".join(f"{name}: {note}" for note in label_map.notes)
                if not label_map.labelled.all():
                    sample["labelled"] = torch.from_numpy(label_map.labelled)
        return sample
