import pytest
import torch
from monai.networks.nets import UNet
from monai.networks.utils import copy_model_state

from medseg_networks import RLUNet, as_model, load_weights, save_weights
from medseg_networks.models.checkpoint import (
    get_domain_statistics,
    get_records,
    get_training_settings,
    read_records,
    save_ensemble,
    verify_weights,
    write_domain_statistics,
)
from tests.helpers import assert_user_error, randomize_parameters

IMAGE = torch.arange(32 * 32.0).sin().reshape(1, 1, 32, 32)
BUILDERS = {
    "UNet": lambda: UNet(2, 1, 2, channels=(4, 8), strides=(2,)).eval(),
    "RLUNet": lambda: RLUNet(1, 2, width=2, depths=(1, 1, 1, 1), window=2).eval(),
}


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]


@pytest.fixture
def path(build, tmp_path):
    save_weights(randomize_parameters(build()), tmp_path / "model.pt", {"spacing": 2}, {"cases": list(range(9999))})
    return tmp_path / "model.pt"


def load_network(build, path):
    load_weights(network := build(), path)
    return network


def test_settings_and_records_are_restored(build, path):
    network = load_network(build, path)
    assert isinstance(network, type(build()))
    assert get_training_settings(network) == {"spacing": 2}
    assert get_records(network) == {"cases": list(range(9999))}


def test_modified_weights_are_rejected(build, path):
    network = load_network(build, path)
    next(network.parameters()).data += 1
    with assert_user_error("changed since"):
        verify_weights(network)


def test_a_network_that_a_host_did_not_load_is_rejected(build):
    with assert_user_error("no trained weights"):
        verify_weights(as_model(build()))


def test_an_ensemble_averages_its_members_in_a_host_and_in_torchscript(build, path, tmp_path):
    save_weights(randomize_parameters(build()), second := tmp_path / "second.pt", {"spacing": 2}, {"cases": [7]})
    write_domain_statistics(second, b"only one member has statistics")
    joined = tmp_path / "joined.pt"
    assert save_ensemble([path, second], joined) == [path, second]
    assert [len(records["cases"]) for records in read_records(joined)] == [9999, 1]
    network = as_model(build())
    network.load_state_dict(torch.load(joined))
    verify_weights(network)
    expected = (load_network(build, path)(IMAGE) + load_network(build, second)(IMAGE)) / 2
    torch.testing.assert_close(network(IMAGE), expected)
    torch.testing.assert_close(load_network(build, joined)(IMAGE), expected)
    with torch.no_grad():
        torch.testing.assert_close(torch.jit.script(network)(IMAGE), expected, atol=1e-4, rtol=1e-4)


def test_domain_statistics_survive_a_lenient_load(build, path):
    write_domain_statistics(path, b"statistics")
    network = as_model(build())
    copy_model_state(network, torch.load(path))
    verify_weights(network)
    assert get_domain_statistics(network).rstrip(b"\0") == b"statistics"


def test_domain_statistics_are_saved_only_with_the_weights_that_they_describe(build, path):
    write_domain_statistics(path, b"statistics")
    network = load_network(build, path)
    save_weights(network, path)
    assert get_domain_statistics(load_network(build, path))
    next(network.parameters()).data += 1
    save_weights(network, path)
    assert not get_domain_statistics(load_network(build, path))


def test_a_plain_state_dict_of_a_third_party_network_still_loads(tmp_path):
    build = BUILDERS["UNet"]
    torch.save((original := build()).state_dict(), tmp_path / "model.pt")
    torch.testing.assert_close(load_network(build, tmp_path / "model.pt")(IMAGE), original(IMAGE))
