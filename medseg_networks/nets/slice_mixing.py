"""3D context for networks that otherwise process each slice of a slab on its own."""

from torch import Tensor, nn

from medseg_networks.nets.layers import Planar


class SliceMixer(nn.Module):
    """x + f(x), where f is two convolutions of three taps across slices. It starts as the identity.

    Args:
        width: the number of channels.
        dilations: the distance in slices between the taps of each convolution. Without any, the module has no
            parameters and returns its input.
    """

    def __init__(self, width: int, dilations: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.enabled = bool(dilations)
        layers: list[nn.Module] = []
        for dilation in dilations:
            conv = nn.Conv2d(width, width, (3, 1), padding=(dilation, 0), dilation=(dilation, 1), bias=False)
            layers += [conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        self.convs = Planar(*layers[:-1])
        if self.enabled:
            nn.init.zeros_(self.convs[-1].get_parameter("weight"))

    def forward(self, x: Tensor, depth: int) -> Tensor:
        """Map (B · depth, H, W, C), with the slices of each slab in order, to the same shape."""
        if not self.enabled:
            return x
        slabs = x.reshape(-1, depth, x.shape[1] * x.shape[2], x.shape[3])
        return x + self.convs(slabs).reshape_as(x)
