"""RL-Unet's two linear attentions over a whole feature map, JSA and JCA."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _compute_weighted_mean(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    pixels = k.shape[1]
    q = F.normalize(q.float(), dim=2, eps=1e-6)
    k = F.normalize(k.float(), dim=2, eps=1e-6)
    v = v.float()
    mixed = q @ (k.transpose(1, 2) @ v) if pixels > k.shape[2] else (q @ k.transpose(1, 2)) @ v
    total = pixels + q @ k.sum(1).unsqueeze(2)
    return (v.sum(1, keepdim=True) + mixed) / total.clamp_min(1e-3)


def compute_linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each pixel's mean of all V, weighted by 1 + cos(Q, K). Takes (B, H, W, ·) maps and sums in float32."""
    q = q.flatten(1, 2)
    k = k.flatten(1, 2)
    flat = v.flatten(1, 2)
    if torch.jit.is_scripting():
        mean = _compute_weighted_mean(q, k, flat)
    else:
        with torch.autocast(v.device.type, enabled=False):
            mean = _compute_weighted_mean(q, k, flat)
    return mean.to(v.dtype).reshape_as(v)


class JointSpatialAttention(nn.Module):
    """JSA: linear attention with learned Q, K and V, added through a gate that starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, max(width // 8, 2))
        self.key = nn.Linear(width, max(width // 8, 2))
        self.value = nn.Linear(width, width)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate * compute_linear_attention(self.query(x), self.key(x), self.value(x))


class JointChannelAttention(nn.Module):
    """JCA: linear attention with the input as Q, K and V, added through a gate that starts at zero."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate * compute_linear_attention(x, x, x)
