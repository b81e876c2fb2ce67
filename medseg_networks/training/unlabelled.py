"""Preparing and sampling the unlabelled scans of self-training."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform
from tqdm import tqdm

from medseg_networks.datasets.fingerprints import compute_fingerprint, extend_to_patients
from medseg_networks.errors import MedsegError, find_cause
from medseg_networks.training.cache import VolumeCache
from medseg_networks.training.sampler import SliceBatches
from medseg_networks.transforms.loading import Sample
from medseg_networks.utils.distributed import is_main_process

logger = logging.getLogger(__name__)


class AddEmptyLabeld(MapTransform):
    """Adds a "label" of zeros on the grid of the image in `keys`, so that the transforms of labelled cases apply."""

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        image = data[self.keys[0]]
        return {**data, "label": MetaTensor(torch.zeros(1, *image.shape[1:], dtype=torch.uint8), image.affine)}


class UnlabelledBatches(SliceBatches):
    """`SliceBatches` of crops that lie anywhere in unlabelled scans.

    A scan that cannot be read is left out with a warning. So is a copy of a held-out scan under any name, and with it
    the other scans of its patient.

    Args:
        dataset: the cached scans, with empty labels.
        roi_size: the window.
        batch_size: the number of crops in a batch, over all processes.
        held_out: the validation and test cases.
        max_zoom_out: the largest scaling of the augmentation.
        seed: the seed of the sampling.
    """

    def __init__(
        self,
        dataset: VolumeCache,
        roi_size: Sequence[int],
        batch_size: int,
        held_out: Sequence[Mapping[str, Any]] = (),
        max_zoom_out: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__(dataset, roi_size, batch_size, 1, foreground_share=0.0, max_zoom_out=max_zoom_out, seed=seed)
        self.held_out = held_out
        self.fingerprints: list[str] = []  # of the scans that are sampled

    def prepare(self) -> None:
        """Fill the cache, and select the scans to sample."""
        if self._cases:
            return
        fingerprints = self._read_fingerprints()
        held_out = {compute_fingerprint(case["image"]) for case in self.held_out}
        cases = [self.dataset.data[index] for index in fingerprints]
        is_held_out = extend_to_patients(cases, [fingerprint in held_out for fingerprint in fingerprints.values()])
        indices = [index for index, excluded in zip(fingerprints, is_held_out, strict=True) if not excluded]
        if any(is_held_out):
            logger.info("%d unlabelled scans are left out, as their content shows a held-out patient", sum(is_held_out))
        if not indices:
            raise MedsegError("unlabelled_dir has no readable scan of a patient who is not held out; check the path")
        logger.info("%d unlabelled scans", len(indices))
        self.fingerprints = [fingerprints[index] for index in indices]
        self._cases = [{key: value.numpy() for key, value in self.dataset[index].items()} for index in indices]

    def _read_fingerprints(self) -> dict[int, str]:
        """Return the fingerprint of each scan that preprocessing accepts, by its index."""
        fingerprints = {}
        indices = range(len(self.dataset))
        for index in tqdm(indices, "preparing", unit="scan", leave=False, disable=None if is_main_process() else True):
            try:
                fingerprints[index] = self.dataset.get_fingerprints(index)["image"]
            except RuntimeError as error:  # MONAI wraps the errors of transforms.
                if (cause := find_cause(error, MedsegError)) is None:
                    raise
                logger.warning("an unlabelled scan is left out: %s", cause)
        return fingerprints
