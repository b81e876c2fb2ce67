"""Converting a caller's MetaTensor to the array and the affine that the readers accept."""

import numpy as np
from monai.data import MetaTensor
from monai.utils import SpaceKeys

from medseg_networks.errors import MedsegError
from medseg_networks.io.volume import LPS_TO_RAS
from medseg_networks.transforms.loading import get_affine


def to_channels_last(tensor: MetaTensor, spatial_dims: int) -> np.ndarray:
    """Convert a tensor as MONAI's `LoadImage` returns it, with or without `ensure_channel_first`.

    Args:
        tensor: one scan, with at most one axis besides its spatial axes.
        spatial_dims: the number of spatial axes, if the tensor's metadata does not state it.

    Returns:
        The voxels, with the spatial axes first and a further axis only if there are several channels.
    """
    loaded_shape = tuple(np.ravel(tensor.meta.get("spatial_shape", ())).tolist())
    spatial_dims = len(loaded_shape) or spatial_dims
    if tensor.ndim not in (spatial_dims, spatial_dims + 1):
        raise MedsegError(
            f"scan must be one MetaTensor with {spatial_dims} spatial axes and at most one channel axis, got shape "
            f"{tuple(tensor.shape)}"
        )
    if tensor.pending_operations:
        raise MedsegError("scan has pending lazy transforms; call monai.transforms.apply_pending first")
    values = tensor.as_tensor()
    voxels = (values.float() if values.is_floating_point() else values).numpy(force=True)
    if voxels.ndim == spatial_dims:
        return voxels
    if voxels.shape[:-1] != loaded_shape or voxels.shape[1:] == loaded_shape:
        voxels = np.moveaxis(voxels, 0, -1)
    return voxels[..., 0] if voxels.shape[-1] == 1 else voxels


def get_ras_affine(tensor: MetaTensor) -> np.ndarray:
    """Return the map from a tensor's spatial indices to RAS mm.

    Args:
        tensor: one volume. It is rejected if it has only the identity affine that MONAI assigns by default.

    Returns:
        The 4×4 affine.
    """
    affine = get_affine(tensor)
    if "original_affine" not in tensor.meta and np.array_equal(affine, np.eye(4)):
        raise MedsegError("scan is a MetaTensor with MONAI's default identity affine; pass its true affine as affine")
    return LPS_TO_RAS @ affine if tensor.meta.get("space") == SpaceKeys.LPS else affine
