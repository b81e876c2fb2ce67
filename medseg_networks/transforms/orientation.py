"""Reordering a volume's axes so that its slices come first, and the inverse."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform
from nibabel.orientations import inv_ornt_aff, ornt_transform

from medseg_networks.io.axes import compute_slice_orientation
from medseg_networks.transforms.loading import Sample, get_affine

IDENTITY_ORIENTATION = np.array([[0, 1], [1, 1], [2, 1]])


def _reorient_tensor(volume: MetaTensor, orientation: np.ndarray) -> MetaTensor:
    flips = [axis + 1 for axis in range(3) if orientation[axis, 1] < 0]
    voxels = volume.as_tensor()
    if flips and voxels.is_cpu and voxels.dtype != torch.bfloat16:
        # In the reading thread, torch would start a second OpenMP pool, which permanently slows the network's.
        voxels = torch.from_numpy(np.flip(voxels.detach().numpy(), tuple(flips)).copy(order="K"))
    elif flips:
        voxels = voxels.flip(flips)
    result = MetaTensor(voxels.permute(0, *(np.argsort(orientation[:, 0]) + 1).tolist())).copy_meta_from(volume)
    result.affine = torch.tensor(get_affine(volume) @ inv_ornt_aff(orientation, volume.shape[1:]))
    return result


class SlicesFirstd(MapTransform, InvertibleTransform):
    """(C, X, Y, Z) → (C, slices, rows, columns) without interpolation, so that `Invertd` undoes it exactly.

    MONAI's `Orientationd` is unsuitable: on an oblique stack it may move the thick axis into the plane.

    Args:
        keys: the scan and any label.
        plane: "axial", "coronal", "sagittal" or "acquired".
    """

    def __init__(self, keys: KeysCollection, plane: str) -> None:
        MapTransform.__init__(self, keys)
        self.plane = plane

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        for key in self.key_iterator(sample):
            orientation = compute_slice_orientation(get_affine(sample[key]), sample[key].shape[1:], self.plane)
            sample[key] = _reorient_tensor(sample[key], orientation)
            self.push_transform(sample[key], extra_info={"orientation": orientation.tolist()})
        return sample

    def inverse(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        for key in self.key_iterator(sample):
            orientation = np.array(self.pop_transform(sample[key])["extra_info"]["orientation"])
            sample[key] = _reorient_tensor(sample[key], ornt_transform(IDENTITY_ORIENTATION, orientation))
        return sample
