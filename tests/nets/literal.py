"""The papers' equations, written out slowly for one (H, W, C) map. Only the weights come from the modules."""

from itertools import product

import torch
from torch import nn


def list_leaves(module, kind):
    return [part for part in module.modules() if isinstance(part, kind)]


def apply_linear(x, layer):
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def apply_layer_norm(x, norm):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight + norm.bias


def apply_batch_norm(x, norm):
    return (x - norm.running_mean) / (norm.running_var + norm.eps).sqrt() * norm.weight + norm.bias


def apply_gelu(x):
    return x * (1 + torch.erf(x / 2**0.5)) / 2


def apply_mlp(x, module):
    first, second = list_leaves(module, nn.Linear)
    return apply_linear(apply_gelu(apply_linear(x, first)), second)


def apply_conv(x, layer, size, stride=1, dilation=1, groups=1):
    assert layer.weight.shape[1:] == (x.shape[2] // groups, size, size)
    rows = range(0, x.shape[0], stride)
    columns = range(0, x.shape[1], stride)
    out = x.new_zeros(len(rows), len(columns), layer.out_channels)
    for a, b in product(range(size), repeat=2):
        tap = torch.block_diag(*layer.weight[:, :, a, b].chunk(groups))
        for row, column in product(rows, columns):
            i = row + (a - size // 2) * dilation
            j = column + (b - size // 2) * dilation
            if 0 <= i < x.shape[0] and 0 <= j < x.shape[1]:
                out[row // stride, column // stride] += tap @ x[i, j]
    return out + (0 if layer.bias is None else layer.bias)


def apply_window_attention(x, module, window, shifted):
    """Two pixels see each other if the grid of windows, moved by the shift, puts them in one cell."""
    height, width, channels = x.shape
    shifts = [window // 2 if shifted and side > window else 0 for side in (height, width)]
    pixels = list(product(range(height), range(width)))
    cell = {p: ((p[0] - shifts[0]) // window, (p[1] - shifts[1]) // window) for p in pixels}
    q, k, v = apply_linear(x, module.qkv).reshape(height, width, 3, module.heads, -1).unbind(2)
    table = module.position_bias.reshape(2 * window - 1, 2 * window - 1, module.heads)
    out = torch.zeros_like(q)
    for p in pixels:
        seen = [o for o in pixels if cell[o] == cell[p]]
        scores = [
            (q[p] * k[o]).sum(1) / q.shape[3] ** 0.5 + table[p[0] - o[0] + window - 1, p[1] - o[1] + window - 1]
            for o in seen
        ]
        out[p] = sum(w[:, None] * v[o] for w, o in zip(torch.stack(scores).softmax(0), seen, strict=True))
    return apply_linear(out.reshape(height, width, channels), module.proj)


def apply_lib(x, module, residual=False):
    half = x.shape[2] // 2
    convs = list_leaves(module, nn.Conv2d)
    norms = list_leaves(module, nn.BatchNorm2d)
    y = apply_batch_norm(apply_conv(x[..., half:], convs[0], 1), norms[0]).relu()
    y = apply_batch_norm(apply_conv(y, convs[1], 3), norms[1]).relu()
    y = apply_batch_norm(apply_conv(y, convs[2], 1), norms[2])
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., :half]
    out[..., 1::2] = y + x[..., half:] * residual
    return out


def apply_linear_attention(q, k, v):
    q = q.flatten(0, 1)
    k = k.flatten(0, 1)
    flat = v.flatten(0, 1)
    q = q / q.norm(dim=1, keepdim=True)
    k = k / k.norm(dim=1, keepdim=True)
    mixed = sum(torch.outer(k_j, v_j) for k_j, v_j in zip(k, flat, strict=True))
    return torch.stack([(flat.sum(0) + q_i @ mixed) / (len(k) + q_i @ k.sum(0)) for q_i in q]).reshape(v.shape)


def apply_jsa(x, module):
    return x + module.gate * apply_linear_attention(
        apply_linear(x, module.query), apply_linear(x, module.key), apply_linear(x, module.value)
    )


def apply_jca(x, module):
    return x + module.gate * apply_linear_attention(x, x, x)


def apply_down(x, module):
    (short, first, second) = list_leaves(module, nn.Conv2d)
    norms = list_leaves(module, nn.BatchNorm2d)
    long = apply_batch_norm(
        apply_conv(apply_batch_norm(apply_conv(x, first, 3), norms[1]), second, 3, stride=2), norms[2]
    )
    return (apply_batch_norm(apply_conv(x, short, 3, stride=2), norms[0]) + long).relu()


def upsample_bilinear(x):
    for axis in (0, 1):
        at = ((torch.arange(2 * x.shape[axis]) + 0.5) / 2 - 0.5).clamp(0, x.shape[axis] - 1)
        weights = (1 - (at[:, None] - torch.arange(x.shape[axis])).abs()).clamp_min(0).to(x.dtype)
        x = torch.tensordot(weights, x, ([1], [axis])).movedim(0, axis)
    return x


def apply_up(x, module):
    dilated = zip(list_leaves(module, nn.Conv2d), (6, 12, 18), strict=True)
    aspp = torch.cat(
        [apply_linear(x, module.pyramid[0]), *(apply_conv(x, layer, 3, dilation=d) for layer, d in dilated)], 2
    )
    kernel = module.transposed[0].weight.reshape(2, 2, -1, aspp.shape[2]).permute(3, 2, 0, 1)
    left = nn.functional.conv_transpose2d(aspp.permute(2, 0, 1), kernel, stride=2).permute(1, 2, 0)
    first, second = list_leaves(module.bilinear, nn.Linear)
    right = apply_linear(upsample_bilinear(apply_linear(x, first).relu()), second)
    return apply_linear(torch.cat([left, right], 2), module.reduce)


def rearrange_pixels(x, scale, channel_major):
    """Each pixel's channels fill a patch: pixel by pixel (rearrange), or channel by channel (pixel shuffle)."""
    depth = x.shape[2] // scale**2
    out = x.new_empty(x.shape[0] * scale, x.shape[1] * scale, depth)
    for a, b, c in product(range(scale), range(scale), range(depth)):
        offset = a * scale + b
        out[a::scale, b::scale, c] = x[..., c * scale**2 + offset if channel_major else offset * depth + c]
    return out
