"""Running any 2D or 3D network on windows that are slices or slabs."""

from collections.abc import Callable

from torch import Tensor, nn

from medseg_networks.errors import MedsegError


def adapt_to_windows(network: Callable[..., Tensor], dimension_count: int) -> Callable[[Tensor], Tensor]:
    """Return `network` as a function of windows with `dimension_count` spatial axes.

    A 2D network is applied to each slice of a slab. RL-Unet, ConvWin-UNet and plain functions are returned as they are.

    Raises:
        MedsegError: if the windows are 2D and the network is 3D.
    """
    if not isinstance(network, nn.Module):
        return network
    # TorchScript keeps the class's name in `original_name`.
    class_names = {getattr(module, "original_name", type(module).__name__) for module in network.modules()}
    if "SliceMixer" in class_names:
        return network
    if "Conv3d" in class_names and dimension_count == 2:
        raise MedsegError(
            "network_def is a 3D network, so roi_size must have three entries (slices, rows, columns) such as "
            "[32, 96, 96], got two"
        )
    if "Conv3d" in class_names or dimension_count == 2:
        return network
    return lambda slabs: to_slabs(network(to_slices(slabs)), slabs.shape[2])


def to_slices(slabs: Tensor) -> Tensor:
    """(B, C, depth, H, W) → (B · depth, C, H, W)."""
    return slabs.transpose(1, 2).flatten(0, 1)


def to_slabs(slices: Tensor, depth: int) -> Tensor:
    """(B · depth, …, H, W) → (B, …, depth, H, W). TorchScript cannot unpack a shape into a list."""
    return slices.reshape([-1, depth] + list(slices.shape[1:])).movedim(1, slices.ndim - 2)  # noqa: RUF005
