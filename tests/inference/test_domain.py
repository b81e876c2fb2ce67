import pytest
import torch
from monai.networks.nets import UNet
from torch.nn import functional as F

from medseg_networks import DomainError, ModelSpace, RLUNet, SliceWindowInferer, load_weights, save_weights
from medseg_networks.training.calibration import calibrate_weights
from tests.helpers import make_volume

CPU = torch.device("cpu")
SPACE = ModelSpace(1.0, (0, 1), percentiles=False)
NETWORKS = {
    "RLUNet": (lambda: RLUNet(1, 2, width=4, depths=(1, 1, 1, 1), window=2, stem="conv"), (32, 32)),
    "slabs": (lambda: RLUNet(1, 2, width=4, depths=(1, 1, 1, 1), window=2, slice_mixing=True), (4, 32, 32)),
    "UNet": (lambda: UNet(2, 1, 2, (8, 8, 8), (2, 2), num_res_units=1, norm="batch"), (32, 32)),
    "3D UNet": (lambda: UNet(3, 1, 2, (8, 8, 8), (2, 2), num_res_units=1, norm="batch"), (4, 32, 32)),
}


def make_smooth_slices(count=12):
    return F.interpolate(torch.rand(count, 1, 4, 5), (32, 40), mode="bilinear")


def make_striped_slices(count=12):
    return (torch.arange(40) % 3 == 0).float().expand(count, 1, 32, 40)


def make_scan(*slices):
    return make_volume(torch.cat(slices).transpose(0, 1))


def calibrate_network(name, path, case_count=12):
    build, roi_size = NETWORKS[name]
    network = build().eval()
    inferer = SliceWindowInferer(SPACE, roi_size, precision="fp32")
    save_weights(network, path)
    cases = [{"image": make_smooth_slices(), "neighbours": torch.arange(12)[:, None]} for _ in range(case_count)]
    calibrate_weights(path, network, inferer, cases, [])
    load_weights(network, path)
    return network, inferer


@pytest.mark.parametrize("name", NETWORKS)
def test_only_a_scan_unlike_the_training_data_is_rejected(name, tmp_path):
    network, inferer = calibrate_network(name, tmp_path / "model.pt")
    quality = inferer.infer_case(make_scan(make_smooth_slices()), network, CPU).quality
    assert quality.domain_distance < 0.8
    assert not quality.flags
    with pytest.raises(DomainError, match=r"other anatomy.*check_domain"):
        inferer.infer_case(make_scan(make_striped_slices()), network, CPU)


@pytest.mark.parametrize("case_count", [1, 2, 3])
def test_few_training_cases_do_not_reject_valid_scans(case_count, tmp_path):
    network, inferer = calibrate_network("RLUNet", tmp_path / "model.pt", case_count)
    for slice_count in (1, 1, 1, 5, 12):
        assert inferer.infer_case(make_scan(make_smooth_slices(slice_count)), network, CPU).quality.domain_distance < 1


def test_a_scan_is_judged_by_its_best_slices_that_are_not_blank(tmp_path):
    network, inferer = calibrate_network("RLUNet", tmp_path / "model.pt")
    whole_body = make_scan(0.6 * make_striped_slices(80), make_smooth_slices())
    assert inferer.infer_case(whole_body, network, CPU).quality.domain_distance < 1
    with pytest.raises(DomainError):
        inferer.infer_case(make_scan(make_striped_slices(4), 0.1 * make_smooth_slices(40)), network, CPU)


@pytest.mark.parametrize(
    "convert",
    [lambda network: network, lambda network: network.forward, torch.jit.script],
    ids=["module", "forward", "TorchScript"],
)
def test_hosts_get_no_mask_unless_check_domain_is_off(convert, tmp_path, caplog):
    network, inferer = calibrate_network("RLUNet", tmp_path / "model.pt")
    network = convert(network)
    batch = make_scan(make_striped_slices())[None]
    assert inferer(make_scan(make_smooth_slices())[None], network).shape == batch.shape
    with pytest.raises(DomainError):
        inferer(batch, network)
    inferer.check_domain = False
    assert inferer(batch, network).shape == batch.shape
    assert "unlike the training data" in caplog.text


def test_weights_without_statistics_segment_any_scan(tmp_path):
    network = NETWORKS["RLUNet"][0]().eval()
    save_weights(network, tmp_path / "model.pt")
    load_weights(network, tmp_path / "model.pt")
    quality = SliceWindowInferer(SPACE, (32, 32)).infer_case(make_scan(make_striped_slices()), network, CPU).quality
    assert (quality.domain_distance, quality.flags) == (None, ())
    assert not network.encoder._forward_hooks
