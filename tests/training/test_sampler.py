"""Sampling and augmentation."""

from collections import Counter

import numpy as np
import pytest
import torch
from monai.transforms import Compose

import medseg_networks as ms
from tests.helpers import assert_user_error, save_nifti

KEYS = ("image", "label")


def make_sampler(directory, label, **options):
    image = (50 + 50 * label).astype(np.uint8)
    case = {"image": save_nifti(directory / "image.nii", image), "label": save_nifti(directory / "label.nii", label)}
    space = ms.ModelSpace(1.5, (0, 200), percentiles=False)
    steps = [ms.LoadImageVolumed(KEYS), ms.SlicesFirstd(KEYS, "axial"), ms.ToModelSpaced(space)]
    dataset = ms.VolumeCache([case], Compose([*steps, ms.FindForegroundd("label")]), directory / "cache")
    return ms.SliceBatches(dataset, **{"roi_size": (16, 16), "batch_size": 400, "steps": 1, **options})


@pytest.fixture
def label():
    label = np.zeros((150, 120, 20), np.uint8)
    label[10:40, 10:40, 2] = 1
    label[140, 100, 17] = 2
    return label


@pytest.mark.parametrize(("fraction", "low", "high"), [(0, 0, 0.02), (0.5, 0.18, 0.32), (1, 0.42, 0.58)])
def test_a_one_pixel_class_gets_half_of_the_foreground_crops(tmp_path, label, fraction, low, high):
    (batch,) = make_sampler(tmp_path, label, foreground_share=fraction)
    window = ms.RandWarpBatchd((16, 16), 0, (1, 1), False)(batch)["label"]
    assert low <= (window == 2).flatten(1).any(1).float().mean() <= high


@pytest.mark.parametrize("size", [(150, 120), (5, 9)])
def test_images_and_labels_stay_together(tmp_path, label, size):
    (batch,) = make_sampler(tmp_path, np.ascontiguousarray(label[8:, 8:][: size[0], : size[1]]))
    inside = batch["image"] > 0
    assert inside.flatten(1).any(1).all()
    assert torch.equal(batch["image"][inside] * 4 - 1, batch["label"][inside].half())


def test_the_seed_decides_the_batches_and_epochs_differ(tmp_path, label):
    one, same, other = (make_sampler(tmp_path, label, seed=seed, steps=3, batch_size=4) for seed in (1, 1, 2))
    first, again, next_epoch, different = (torch.cat([b["image"] for b in run]) for run in (one, same, one, other))
    assert len(first) == 12
    assert torch.equal(first, again)
    assert not torch.equal(first, next_epoch)
    assert not torch.equal(first, different)


def test_labels_that_are_all_empty_are_refused(tmp_path, label):
    with assert_user_error("training labels are empty"):
        list(make_sampler(tmp_path, label * 0))


def test_no_turn_or_zoom_shows_the_edge_of_a_crop(tmp_path, label):
    side = make_sampler(tmp_path, label, roi_size=(16, 24), max_zoom_out=1.4).side
    full = torch.ones(200, 1, side, side)
    warped = ms.RandWarpBatchd((16, 24), 180, (1.4, 1.4), True)({"image": full, "label": full.byte()})
    assert warped["image"].shape == (200, 1, 16, 24)
    assert warped["image"].min() > 0.999


def test_a_neutral_warp_is_the_central_crop():
    image = torch.rand(2, 3, 20, 20)
    warped = ms.RandWarpBatchd((8, 12), 0, (1, 1), False)({"image": image, "label": image})
    for key in KEYS:
        torch.testing.assert_close(warped[key], image[..., 6:14, 4:16])


@pytest.mark.parametrize("mirror", [False, True])
def test_a_warp_is_rigid_up_to_its_zoom_and_mirrors_only_if_told_to(mirror):
    coordinates = torch.stack(torch.meshgrid(torch.arange(40.0), torch.arange(40.0), indexing="ij")).expand(
        64, -1, -1, -1
    )
    warped = ms.RandWarpBatchd((8, 12), 180, (0.8, 1.25), mirror)({"image": coordinates, "label": coordinates.byte()})
    source = warped["image"]
    assert (warped["label"] - source).abs().max() <= 0.501
    matrix = torch.stack([source[:, :, 1, 0], source[:, :, 0, 1]], 2) - source[:, :, :1, 0]
    zoom = torch.linalg.svdvals(matrix)
    torch.testing.assert_close(zoom[:, 0], zoom[:, 1], atol=1e-3, rtol=0)
    assert 0.799 < zoom.min() < 0.9 < 1.1 < zoom.max() < 1.251
    assert (matrix.det() < 0).any() == mirror


@pytest.mark.parametrize("kind", ["Shade", "Gamma", "Contrast", "Blur", "Noise", "Exposure"])
def test_intensity_changes_hit_their_share_of_samples_and_stay_in_range(kind):
    image = torch.rand(400, 2, 6, 6)
    changed = getattr(ms, f"Rand{kind}Batchd")("image", strength=0.5, prob=0.25)({"image": image})["image"]
    assert 0.18 < ((changed - image).abs().flatten(1).amax(1) > 1e-4).float().mean() < 0.32
    assert 0 <= changed.min() <= changed.max() <= 1


def test_without_a_step_count_an_epoch_is_one_pass_over_the_centred_slices(tmp_path):
    label = np.zeros((9, 7, 5), np.uint8)
    label[4, 3] = [1, 2, 3, 0, 2]
    loader = make_sampler(tmp_path, label, steps=None, batch_size=2)
    centres = [[batch["label"][:, 0, loader.side // 2, loader.side // 2] for batch in loader] for _ in range(4)]
    assert len(loader) == 3
    assert all(sorted(torch.cat(epoch)[:5].tolist()) == [0, 1, 2, 2, 3] for epoch in centres)
    assert len({tuple(torch.cat(epoch).tolist()) for epoch in centres}) > 1


def test_processes_share_the_batches_of_a_single_one(tmp_path, label, monkeypatch):
    (whole,) = make_sampler(tmp_path, label, batch_size=7)
    monkeypatch.setattr("medseg_networks.training.sampler.get_world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr("medseg_networks.training.sampler.get_rank", lambda rank=rank: rank)
        (fraction,) = make_sampler(tmp_path, label, batch_size=7)
        assert torch.equal(fraction["image"], whole["image"][rank::2])


def test_mirroring_exchanges_left_and_right_with_their_labels():
    label = torch.zeros(40, 1, 8, 8, dtype=torch.uint8)
    label[:, :, 1] = 3
    label[:, :, 6] = 4
    label[:, :, 2] = 5
    warped = ms.RandWarpBatchd((8, 8), 0, (1, 1), True, swaps=[[3, 4]])({"image": label.float(), "label": label})
    mirrored = warped["image"][:, 0, 1, 0] > 3.5
    assert 10 < mirrored.sum() < 30
    assert torch.equal(warped["label"][:, 0, [1, 6]], label[:, 0, [1, 6]])
    assert torch.equal(warped["label"][:, 0, 5, 0] == 5, mirrored)


def sample_transforms(transform):
    """The angle in degrees, whether it is mirrored, and the shift of each of many samples of a 9×9 window."""
    coordinates = torch.stack(torch.meshgrid(torch.arange(61.0), torch.arange(61.0), indexing="ij")).expand(
        800, -1, -1, -1
    )
    source = transform({"image": coordinates, "label": coordinates.byte()})["image"]
    matrix = torch.stack([source[:, :, 1, 0], source[:, :, 0, 1]], 2) - source[:, :, :1, 0]
    return torch.atan2(matrix[:, 0, 1], matrix[:, 1, 1]).rad2deg().round(), matrix.det() < 0, source[:, :, 4, 4] - 30


def test_rl_unets_turns_and_shifts_are_those_listed():
    angles, mirrored, shifts = sample_transforms(ms.RandTurnShiftBatchd((9, 9), [0, 30, 45, 150], 15))
    assert set(angles.tolist()) == {0, 30, 45, 150}
    assert not mirrored.any()
    assert set(map(tuple, shifts.round().tolist())) == {(0, 0), (15, 15), (15, -15), (-15, 15), (-15, -15)}


def test_transunets_flips_and_turns_have_their_shares():
    angles, mirrored, _ = sample_transforms(ms.RandFlipRotateBatchd((9, 9)))
    assert 0.44 < mirrored.float().mean() < 0.56
    assert set((angles[mirrored] % 360).tolist()) == {0, 90, 180, 270}
    assert 15 < angles[~mirrored].abs().max() <= 20
    assert 0.42 < (angles[~mirrored] == 0).float().mean() < 0.6
    angles, mirrored, _ = sample_transforms(ms.RandFlipRotateBatchd((9, 9), prob=0))
    assert not angles.any()
    assert not mirrored.any()


def test_tone_takes_one_of_its_factors():
    toned = ms.RandToneBatchd("image", [0.5, 1.5, 4])({"image": torch.full((60, 1, 2, 2), 0.5)})["image"]
    assert toned.unique().tolist() == [0.25, 0.75, 1]


def test_the_foreground_share_holds_where_most_cases_are_empty():
    def make_case(points):
        return {"label": np.zeros((1, 1, 99, 99)), "foreground": np.zeros((points, 500, 3), int)}

    sampler = ms.SliceBatches(None, (16, 16), 4, 1, foreground_share=0.5)
    sampler._cases = [make_case(1), *(make_case(0) for _ in range(9))]
    coordinates = sampler._sample_crops(np.random.default_rng(0))
    assert np.mean([len(next(coordinates)[0]["foreground"]) for _ in range(2000)]) == pytest.approx(0.55, abs=0.04)


def test_bending_moves_half_of_the_samples_smoothly_and_their_labels_with_them():
    coordinates = torch.stack(torch.meshgrid(torch.arange(80.0), torch.arange(80.0), indexing="ij")).expand(
        200, -1, -1, -1
    )
    warped = ms.RandWarpBatchd((50, 50), 0, (1, 1), False, bend=0.08)(
        {"image": coordinates, "label": coordinates.byte()}
    )
    moved = warped["image"] - coordinates[..., 15:65, 15:65]
    furthest = moved.abs().flatten(1).amax(1)
    assert 0.38 < (furthest > 0.01).float().mean() < 0.62
    assert 3.5 < furthest.max() < 6.5  # 4 pixels at the grid's points, and a cubic overshoots between them
    assert max(moved.diff(dim=axis).abs().max() for axis in (2, 3)) < 1  # so nothing folds over
    assert (warped["label"] - warped["image"]).abs().max() <= 0.501


def test_washing_out_fades_enhanced_organs_and_keeps_fat_and_bone():
    image = torch.zeros(400, 1, 1, 12)
    label = torch.zeros(400, 1, 1, 12, dtype=torch.uint8)
    fat = 0
    vessel = 1
    bone = 2
    aorta = 11
    image[..., [fat, vessel, bone, aorta]] = (torch.tensor([-90, 180, 275, 275]) + 125) / 400
    label[..., aorta] = 1
    washed = ms.RandWashoutBatchd((-125, 275), 0.25)({"image": image, "label": label})["image"]
    assert torch.equal(washed[..., [fat, bone]], image[..., [fat, bone]])
    for region in (vessel, aorta):
        assert 0.18 < (washed[..., region] < image[..., region]).float().mean() < 0.32
        assert 45 < washed[..., region].min() * 400 - 125 < 60


@pytest.mark.parametrize("reverse", [False, True])
def test_neighbours_are_exchanged_or_replaced_with_all_of_their_channels(reverse):
    image = torch.arange(10.0).expand(400, 10)[..., None, None]
    changed = ms.RandNeighboursBatchd("image", 5, 0.25, reverse)({"image": image})["image"]
    orders = Counter("".join(map(str, sample)) for sample in changed.flatten(1).int().tolist())
    assert set(orders) == {"0123456789", "0101010101", *(["0145238967"] if reverse else [])}
    assert 70 < orders["0101010101"] < 130
