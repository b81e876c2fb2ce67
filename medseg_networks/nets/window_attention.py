"""Multi-head self-attention within windows, plain or shifted."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medseg_networks.nets.layers import pad_to_multiple

HEAD_WIDTH = 32


def count_heads(width: int) -> int:
    """The number of equal heads that comes nearest to 32 channels each."""
    return min((n for n in range(1, width + 1) if width % n == 0), key=lambda n: abs(width // n - HEAD_WIDTH))


def _compute_zones(size: int, window: int, shift: int, device: torch.device) -> Tensor:
    """Along one padded and rolled axis: 0 for ordinary pixels, 1 for those that wrapped round, 2 for padding."""
    padded = (size + window - 1) // window * window
    source = (torch.arange(padded, device=device) + shift) % padded
    return ((source < shift).long() + 2 * (source >= size).long()).reshape(-1, window)


def _apply_explicit_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    scores = torch.add(bias, q.float() @ k.float().transpose(2, 3), alpha=float(q.shape[3]) ** -0.5)
    return (scores.softmax(3) @ v.float()).to(v.dtype)


def _apply_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """For inference on a CPU, windows are too small for the fused kernel: plain products take half of its time."""
    if not torch.jit.is_scripting() and q.is_cpu and not q.requires_grad:
        with torch.autocast("cpu", enabled=False):
            return _apply_explicit_attention(q, k, v, bias)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)


class WindowAttention(nn.Module):
    """(S)W-MSA with a learned relative position bias, (B, H, W, C) → (B, H, W, C), for any H and W.

    Padding is masked out. An axis that fits into one window is neither padded nor shifted.
    """

    def __init__(self, width: int, window: int, shifted: bool = False) -> None:
        super().__init__()
        self.heads = count_heads(width)
        self.window = window
        self.shift = window // 2 if shifted else 0
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.position_bias = nn.Parameter(
            nn.init.trunc_normal_(torch.empty((2 * window - 1) ** 2, self.heads), std=0.02)
        )

    def forward(self, x: Tensor) -> Tensor:
        height = int(x.shape[1])
        width = int(x.shape[2])
        channels = int(x.shape[3])
        rows = min(self.window, height)
        columns = min(self.window, width)
        up = self.shift if height > rows else 0
        left = self.shift if width > columns else 0
        down = (height + rows - 1) // rows
        across = (width + columns - 1) // columns
        tokens = rows * columns
        depth = channels // self.heads

        x = pad_to_multiple(x, rows, columns)
        if up + left > 0:
            x = torch.roll(x, [-up, -left], [1, 2])
        qkv = self.qkv(x).reshape(-1, down, rows, across, columns, 3, self.heads, depth)
        qkv = qkv.permute(5, 0, 1, 3, 6, 2, 4, 7)

        bias = self._get_position_bias(rows, columns).to(qkv.dtype)
        if up + left > 0 or height % rows + width % columns > 0:
            zones = (
                3 * _compute_zones(height, rows, up, x.device)[:, None, :, None]
                + _compute_zones(width, columns, left, x.device)[None, :, None, :]
            ).reshape(-1, 1, tokens, 1)
            # Windows differ in their mask, so they join the heads: the mask then broadcasts over the batch.
            bias = bias.masked_fill(zones != zones.transpose(2, 3), float("-inf")).reshape(1, -1, tokens, tokens)
        q, k, v = qkv.reshape(3, -1, bias.shape[1], tokens, depth).unbind(0)
        x = _apply_attention(q, k, v, bias)

        x = x.reshape(-1, down, across, self.heads, rows, columns, depth).permute(0, 1, 4, 2, 5, 3, 6)
        # An outright copy: a reshape that may be a view fails in ONNX export, where the attention has other strides.
        x = x.clone(memory_format=torch.contiguous_format).view(-1, down * rows, across * columns, channels)
        if up + left > 0:
            x = torch.roll(x, [up, left], [1, 2])
        return self.proj(x[:, :height, :width])

    def _get_position_bias(self, rows: int, columns: int) -> Tensor:
        """The bias between every two pixels of a window, (1, heads, N, N)."""
        device = self.position_bias.device
        span = 2 * self.window - 1
        position = (torch.arange(rows, device=device)[:, None] * span + torch.arange(columns, device=device)).flatten()
        offset = position[:, None] - position[None, :] + span * span // 2
        return self.position_bias.t().index_select(1, offset.flatten()).reshape(1, self.heads, rows * columns, -1)
