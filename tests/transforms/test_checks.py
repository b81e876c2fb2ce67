import pytest
import torch

from medseg_networks import CheckLabeld, CheckVolumed
from tests.helpers import assert_user_error, make_volume

check_scan = CheckVolumed("image", channels=1, modality="MR", thick_slices=True)
SCAN = torch.arange(240.0).reshape(1, 4, 6, 10)


def check_label(label):
    return CheckLabeld("label", classes=4)({"image": make_volume(SCAN), "label": label})["label"]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.float32])
def test_a_hosts_tensor_without_a_channel_axis_passes(dtype):
    assert torch.equal(check_scan({"image": make_volume(SCAN[0].to(dtype))})["image"].float(), SCAN)


def test_voxels_that_are_not_finite_are_replaced_and_counted(caplog):
    scan = SCAN + 5
    scan[0, 1, 1, :2] = torch.tensor([torch.nan, torch.inf])
    assert check_scan({"image": make_volume(scan)})["image"][0, 1, 1, :3].tolist() == [5, 5, 77]
    assert "2 NaN or infinite" in caplog.text


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (SCAN, "no geometry"),
        (make_volume(SCAN * 0), "same value"),
        (make_volume(SCAN * torch.nan), "same value"),
        (make_volume(SCAN.expand(3, -1, -1, -1)), "1 channel"),
        (make_volume(SCAN * 5 - 1024), "like a CT"),
        (make_volume(SCAN, (0.01, 0.0014, 0.0014)), "spacing or unit"),
        (make_volume(SCAN, (1.0, 1.0, 1.0)), "spacing was lost"),
    ],
)
def test_rejected_scans(scan, message):
    with assert_user_error(message):
        check_scan({"image": scan})


def test_millimetre_voxels_at_a_real_position_pass():
    scan = make_volume(SCAN, (1.0, 1.0, 1.0))
    scan.affine[:3, 3] = -80
    assert torch.equal(check_scan({"image": scan})["image"], SCAN)


def test_labels_are_rounded_and_a_hundredth_of_a_millimetre_is_tolerated():
    label = make_volume(torch.full_like(SCAN, 1.988))
    label.affine[:3, 3] += 0.01
    checked = check_label(label)
    assert checked.dtype == torch.uint8
    assert checked.unique().tolist() == [2]


@pytest.mark.parametrize("value", [4, 255, 257, -1, 1.5, torch.nan])
def test_an_unknown_label_value_is_named(value):
    with assert_user_error(f"label value {value}"):
        check_label(make_volume(torch.full(SCAN.shape, value)))


@pytest.mark.parametrize("label", [make_volume(SCAN[:, 1:] * 0), make_volume(SCAN * 0, (10, 1.1, 1.1))])
def test_a_label_on_another_grid_is_rejected_with_both_geometries(label):
    with assert_user_error("voxels of .* is not that of .*4×6×10 voxels of 10×1×1 mm"):
        check_label(label)
