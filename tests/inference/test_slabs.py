"""Slabs at a fixed slice spacing, from the sampler to the mask."""

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import SegResNet, UNet
from monai.transforms import Compose

import medseg_networks as ms
from medseg_networks.inference.slabs import LogitStream, resample_stream
from medseg_networks.inference.tiling import Tiling
from medseg_networks.models.transfer import load_with_added_context
from medseg_networks.nets.slabs import adapt_to_windows
from medseg_networks.transforms.resampling import SliceResampler
from tests.helpers import assert_user_error, make_volume, randomize_parameters, save_nifti

SMALL = {"width": 8, "depths": [1, 1, 1, 1], "window": 4, "stem": "hybrid"}


def classify_voxels(windows):
    return -(3 * windows - torch.arange(4.0).view(1, 4, 1, 1, 1)).abs()


@pytest.mark.parametrize("network_class", [ms.RLUNet, ms.ConvWinUNet])
def test_slice_mixing_starts_as_the_identity_and_stays_within_a_slab(network_class, tmp_path):
    plain = randomize_parameters(network_class(2, 3, **SMALL))
    ms.save_weights(plain, tmp_path / "model.pt")
    ms.load_weights(plain, tmp_path / "model.pt")
    mixing = network_class(2, 3, **SMALL, slice_mixing=True).eval()
    load_with_added_context(mixing, tmp_path / "model.pt", slice_count=1)
    slabs = torch.rand(2, 2, 5, 20, 24)
    torch.testing.assert_close(mixing(slabs), torch.stack([plain(image) for image in slabs.unbind(2)], 2))
    randomize_parameters(mixing)
    changed = slabs.clone()
    changed[0, :, 4] = 0
    difference = (mixing(slabs) - mixing(changed)).abs().amax((1, 3, 4))
    assert difference[0, 3] > 1e-3
    assert difference[1].max() == 0


@pytest.mark.parametrize("seed", range(12))
def test_slabs_lie_where_monai_puts_its_windows(seed):
    random = np.random.default_rng(seed)
    volume = torch.rand(1, *random.integers(3, 30, 3).tolist())
    depth, *window = random.integers(4, 14, 3).tolist()
    seen = {"streamed": [], "monai": []}

    def make_recorder(name):
        return lambda windows: seen[name].extend(windows.sum((1, 2, 3, 4)).tolist()) or 2 * windows

    slices = volume.transpose(0, 1)
    tiling = Tiling(volume.shape[2:], window, 0.25, [], volume.device)
    stream = LogitStream(lambda a, b: slices[a:b], len(slices), tiling, make_recorder("streamed"), 2, depth, 0.25)
    torch.testing.assert_close(torch.cat(list(stream)), 2 * slices)
    sliding_window_inference(volume[None], (depth, *window), 1, make_recorder("monai"), 0.25)
    np.testing.assert_allclose(sorted(seen["streamed"]), sorted(seen["monai"]), rtol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_resampling_in_chunks_equals_resampling_at_once_and_shifts_nothing(seed):
    random = np.random.default_rng(seed)
    source_count, target_count, chunk_size = random.integers(1, 40, 3).tolist()
    positions = ((torch.arange(source_count) + 0.5) / source_count)[:, None]
    expected = SliceResampler(source_count, target_count).resample(positions, 0, target_count)
    actual = torch.cat([chunk for _, chunk in resample_stream(positions.split(chunk_size), source_count, target_count)])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(actual + actual.flip(0), torch.ones_like(actual))
    assert (actual[:, 0] - (torch.arange(target_count) + 0.5) / target_count).abs().max() <= 0.5 / source_count + 1e-6


@pytest.mark.parametrize("thinning", [1, 2, 6])
def test_thin_slices_cost_the_network_no_more_and_give_the_same_mask(thinning):
    truth = torch.zeros(1, 30, 12, 12)
    truth[:, 7:19, 2:9, 3:8] = 2
    truth = truth.repeat_interleave(thinning, 1)
    window_counts = []
    space = ms.ModelSpace(1.0, (0, 3), percentiles=False, slice_spacing=3.0)
    mask = ms.SliceWindowInferer(space, (8, 12, 12))(
        make_volume(truth, (3 / thinning, 1, 1))[None],
        lambda windows: window_counts.append(len(windows)) or classify_voxels(windows),
    )
    assert sum(window_counts) == 5
    assert torch.equal(mask.as_tensor()[0] == 2, truth == 2)


def test_a_2d_network_runs_on_each_slice_and_a_3d_network_needs_slabs():
    planar = UNet(2, 1, 3, (4, 8), (2,)).eval()
    slabs = torch.rand(2, 1, 3, 8, 8)
    torch.testing.assert_close(adapt_to_windows(planar, 3)(slabs)[:, :, 1], planar(slabs[:, :, 1]))
    with assert_user_error("roi_size must have three entries"):
        adapt_to_windows(SegResNet(), 2)


@pytest.mark.parametrize("slice_count", [3, 40])
def test_sampled_slabs_keep_images_and_labels_together(tmp_path, slice_count):
    label = np.zeros((20, 20, slice_count), np.uint8)
    label[4:16, 4:16] = 1 + np.arange(slice_count) % 3
    keys = ("image", "label")
    case = {"image": save_nifti(tmp_path / "a.nii", 50 * label), "label": save_nifti(tmp_path / "b.nii", label)}
    space = ms.ModelSpace(1.5, (0, 200), percentiles=False)
    steps = [ms.LoadImageVolumed(keys), ms.SlicesFirstd(keys, "axial"), ms.ToModelSpaced(space)]
    dataset = ms.VolumeCache([case], Compose([*steps, ms.FindForegroundd("label")]), tmp_path / "cache")
    (batch,) = ms.SliceBatches(dataset, (8, 16, 16), 50, 1, max_zoom_out=1.3)
    batch = ms.RandSlabBatchd(0, 0.3, True)(ms.RandWarpBatchd((8, 16, 16), 0, (1, 1), True)(batch))
    assert batch["image"].shape == (50, 1, 8, 16, 16)
    assert batch["label"].flatten(1).any(1).all()
    torch.testing.assert_close(4 * batch["image"], batch["label"].float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["Shade", "Gamma", "Contrast", "Curve", "Blur"])
def test_the_slices_of_a_slab_get_the_same_intensity_change(kind):
    image = torch.rand(20, 2, 1, 6, 6).expand(-1, -1, 3, -1, -1)
    changed = getattr(ms, f"Rand{kind}Batchd")("image", strength=0.5, prob=1.0)({"image": image})["image"]
    assert (changed - image).abs().max() > 0.01
    torch.testing.assert_close(changed[:, :, 0], changed[:, :, 2])


@pytest.mark.parametrize(("window", "expected_counts"), [((8, 8), [5, 20]), ((4, 8, 8), [5, 30])])
def test_only_slabs_are_interpolated_between_thick_slices(window, expected_counts):
    space = ms.ModelSpace(1.0, (0, 1), percentiles=False, size=window, slice_spacing=4.0)
    affines = [np.diag([distance, 1, 1, 1]) for distance in (1, 6)]
    assert [space.compute_slice_count(20, affine, "") for affine in affines] == expected_counts
