"""Each block against the literal rendering of its equation."""

import numpy as np
import pytest
import torch
from torch import nn

from medseg_networks.nets.blocks import ConvWinBlock, GatedRLSwinBlock, RLSwinBlock, SwinBlock, make_stage
from medseg_networks.nets.dusm import DUSM, Down, Up
from medseg_networks.nets.joint_attention import JointChannelAttention, JointSpatialAttention, compute_linear_attention
from medseg_networks.nets.layers import PatchMerging, make_patch_expansion
from medseg_networks.nets.mirror_decoder import MirrorDecoder
from medseg_networks.nets.window_attention import WindowAttention, count_heads
from tests.helpers import randomize_parameters
from tests.nets import literal as eq

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def assert_agreement(module, compute_expected, *shape):
    batch = torch.randn(2, *shape)
    actual = randomize_parameters(module)(batch)
    torch.testing.assert_close(actual, torch.stack([compute_expected(x) for x in batch]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_window_attention_at_any_size(seed):
    random = np.random.default_rng(seed)
    window = int(random.integers(2, 6))
    shifted = bool(seed % 2)
    size = (2 * window, 3 * window) if seed < 4 else random.integers(1, 12, 2)
    module = WindowAttention(64, window, shifted)
    assert_agreement(module, lambda x: eq.apply_window_attention(x, module, window, shifted), *size, 64)


def test_heads_are_32_channels_wide():
    assert [count_heads(width) for width in (96, 192, 384, 768, 24, 10)] == [3, 6, 12, 24, 1, 1]


def test_only_swin_stages_shift_and_only_every_second_block():
    assert [block.attention.shift for block in make_stage("rlswin", 8, 4, 7)] == [0, 3, 0, 3]
    assert [block.attention.shift for block in make_stage("group_convwin", 8, 4, 7)] == [0, 0, 0, 0]


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("kind", [SwinBlock, RLSwinBlock, GatedRLSwinBlock])
def test_swin_and_rlswin_blocks(kind, shifted):
    block = kind(12, 4, shifted)

    def compute_expected(z):
        a = z + eq.apply_window_attention(eq.apply_layer_norm(z, block.norm1), block.attention, 4, shifted)
        n = eq.apply_layer_norm(a, block.norm2)
        m = eq.apply_mlp(n, block.mlp)
        if kind is SwinBlock:
            return a + m
        if kind is RLSwinBlock:
            return n + eq.apply_gelu(m) + eq.apply_lib(a, block.lib)
        return (
            block.skip_gate * n
            + torch.lerp(m, eq.apply_gelu(m), block.gelu_gate)
            + eq.apply_lib(a, block.lib, residual=True)
        )

    assert_agreement(block, compute_expected, 6, 9, 12)


@pytest.mark.parametrize("grouped", [True, False])
def test_convwin_block(grouped):
    block = ConvWinBlock(12, 4, grouped)

    def compute_expected(z):
        attended = eq.apply_window_attention(eq.apply_layer_norm(z, block.norm1), block.attention, 4, False)
        a = z + eq.apply_conv(
            eq.apply_layer_norm(attended, block.conv_norm), block.conv[0], 3, groups=12 if grouped else 1
        )
        return a + eq.apply_mlp(eq.apply_layer_norm(a, block.norm2), block.mlp)

    assert_agreement(block, compute_expected, 6, 9, 12)


def test_unet_stage():
    module = make_stage("unet", 6, 5, 7)

    def compute_expected(x):
        for index in (0, 3):
            x = eq.apply_batch_norm(eq.apply_conv(x, module[index], 3), module[index + 1]).relu()
        return x

    assert_agreement(module, compute_expected, 4, 5, 6)


def test_patch_merging():
    module = PatchMerging(3)

    def compute_expected(x):
        x = torch.cat([x, torch.zeros(1, 6, 3)])
        joined = torch.cat([x[0::2, 0::2], x[1::2, 0::2], x[0::2, 1::2], x[1::2, 1::2]], 2)
        return eq.apply_linear(eq.apply_layer_norm(joined, module.norm), module.reduce)

    assert_agreement(module, compute_expected, 5, 6, 3)


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize("kind", "ABCDE")
def test_patch_expanding(kind, scale):
    module = make_patch_expansion(kind, 12, 6, scale)
    (norm,) = eq.list_leaves(module, nn.LayerNorm)
    (layer,) = eq.list_leaves(module, nn.Linear | nn.Conv2d)
    compute_expected = {
        "A": lambda x: eq.apply_layer_norm(eq.rearrange_pixels(eq.apply_linear(x, layer), scale, False), norm),
        "B": lambda x: eq.rearrange_pixels(eq.apply_linear(eq.apply_layer_norm(x, norm), layer), scale, False),
        "C": lambda x: eq.rearrange_pixels(eq.apply_linear(eq.apply_layer_norm(x, norm), layer), scale, True),
        "D": lambda x: eq.rearrange_pixels(eq.apply_conv(eq.apply_layer_norm(x, norm), layer, 3), scale, True),
        "E": lambda x: eq.rearrange_pixels(
            eq.apply_conv(eq.apply_layer_norm(x, norm), layer, 3, groups=6), scale, True
        ),
    }[kind]
    assert_agreement(module, compute_expected, 3, 4, 12)


@pytest.mark.parametrize("size", [(1, 2), (7, 9)], ids=["fewer pixels than channels", "more"])
def test_joint_attention(size):
    spatial = JointSpatialAttention(32)
    channel = JointChannelAttention()
    x = torch.randn(1, *size, 32)
    assert torch.equal(spatial(x), x)
    assert torch.equal(channel(x), x)
    assert_agreement(spatial, lambda x: eq.apply_jsa(x, spatial), *size, 32)
    assert_agreement(channel, lambda x: eq.apply_jca(x, channel), *size, 32)


def test_linear_attention_is_linear_in_memory_and_sums_in_float32():
    x = torch.full((1, 1000, 1000, 2), 3.0, dtype=torch.float16)  # N×N would be 4 TB, and ΣV overflows float16
    with torch.autocast("cpu", dtype=torch.float16):
        torch.testing.assert_close(compute_linear_attention(x, x, x), x, atol=0.02, rtol=0)


def test_linear_attention_survives_a_zero_denominator():
    x = torch.ones(1, 2, 2, 1)
    assert compute_linear_attention(x, -x, x).isfinite().all()


@pytest.mark.parametrize("size", [(3, 6), (7, 5), (12, 13), (19, 4)])
def test_up(size):
    module = Up(8)
    assert_agreement(module, lambda x: eq.apply_up(x, module), *size, 8)


@pytest.mark.parametrize("size", [(4, 6), (5, 3)])
def test_down(size):
    module = Down(4)
    assert_agreement(module, lambda x: eq.apply_down(x, module), *size, 4)


def make_pyramid():
    return [torch.randn(1, 8 >> level, 16 >> level, 8 << level) for level in range(4)]


@pytest.mark.parametrize("attention", [True, False])
def test_dusm_aggregation(attention):
    d = randomize_parameters(DUSM([8, 16, 32, 64], attention))
    features = make_pyramid()
    st1, st2, st3, st4 = (feature[0] for feature in features)
    jsa, jca = (eq.apply_jsa, eq.apply_jca) if attention else [lambda x, _: x] * 2

    def upsample_twice(x, path):
        return eq.apply_up(eq.apply_up(x, path[-2]), path[-1])

    dm4 = st4 + eq.apply_down(jsa(eq.apply_down(st2, d.dm4_st2[0]), d.dm4_st2[1]), d.dm4_st2[2])
    dm3 = jsa(st3, d.dm3_st3) + eq.apply_down(jca(eq.apply_down(st1, d.dm3_st1[0]), d.dm3_st1[1]), d.dm3_st1[2])
    dm2 = jca(st2, d.dm2_st2) + upsample_twice(jsa(st4, d.dm2_st4[0]), d.dm2_st4) + upsample_twice(dm4, d.dm2_dm4)
    dm1 = (
        st1
        + eq.apply_up(dm2, d.dm1_dm2)
        + upsample_twice(jca(st3, d.dm1_st3[0]), d.dm1_st3)
        + upsample_twice(dm3, d.dm1_dm3)
    )
    torch.testing.assert_close(d(features)[0][0], dm1, atol=1e-4, rtol=1e-4)


def test_convwin_skip_connections():
    widths = [8, 16, 32, 64]
    features = make_pyramid()
    decoder = randomize_parameters(MirrorDecoder(widths, widths, [1] * 4, 4, "group_convwin", "B"))
    x = decoder.bottom(features[3])
    maps = decoder(features)
    for step, level in zip(decoder.steps, (2, 1, 0), strict=True):
        joined = torch.cat([step.expand(x), features[level]], 3)
        x = step.blocks(eq.apply_linear(eq.apply_layer_norm(joined, step.join[0]), step.join[1]))
        torch.testing.assert_close(maps[level], x, atol=1e-4, rtol=1e-4)
