"""Multi-scale structural similarity."""

import torch
from torch import Tensor
from torch.nn import functional as F

SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
WINDOW = 11
SIGMA = 1.5
C1 = 0.01**2
C2 = 0.03**2


def _compute_local_means(maps: Tensor) -> Tensor:
    """Gaussian means over every whole window. Along a side that is shorter than the window, the window shrinks."""
    channels = maps.shape[1]
    for axis in (2, 3):
        side = min(WINDOW, maps.shape[axis])
        offsets = torch.arange(side, device=maps.device, dtype=maps.dtype) - (side - 1) / 2
        weights = (-offsets.square() / (2 * SIGMA**2)).softmax(0)
        kernel = weights.reshape((1, 1, side, 1) if axis == 2 else (1, 1, 1, side))
        maps = F.conv2d(maps, kernel.repeat(channels, 1, 1, 1), groups=channels)
    return maps


def compute_ms_ssim(x: Tensor, y: Tensor) -> Tensor:
    """MS-SSIM of two (B, C, H, W) maps with values in 0…1, averaged over the batch and the channels."""
    factors = []
    for scale, weight in enumerate(SCALE_WEIGHTS, start=1):
        mean_x, mean_y, squares, product = _compute_local_means(torch.cat([x, y, x * x + y * y, x * y], dim=1)).chunk(
            4, dim=1
        )
        mean_product = mean_x * mean_y
        mean_squares = mean_x.square() + mean_y.square()
        similarity = (2 * (product - mean_product) + C2) / (squares - mean_squares + C2)
        if scale == len(SCALE_WEIGHTS):
            similarity = similarity * (2 * mean_product + C1) / (mean_squares + C1)
        else:
            x = F.avg_pool2d(x, 2, ceil_mode=True)
            y = F.avg_pool2d(y, 2, ceil_mode=True)
        # A fractional power of a negative number is NaN, and its slope at zero is infinite.
        factors.append(similarity.mean((2, 3)).clamp_min(1e-4) ** weight)
    return torch.stack(factors).prod(0).mean()
