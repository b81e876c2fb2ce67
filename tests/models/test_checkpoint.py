import pytest
import torch
from monai.networks.utils import copy_model_state

from medseg_networks import ConvWinUNet, RLUNet, load_weights, save_weights
from medseg_networks.models.checkpoint import verify_weights
from tests.helpers import assert_user_error, randomize_parameters


def build_network(classes=2, depths=(2, 1, 1, 1)):
    return RLUNet(1, classes, width=8, depths=depths).eval()


@pytest.fixture
def saved(tmp_path):
    save_weights(randomize_parameters(build_network()), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_round_trip(tmp_path):
    first = randomize_parameters(build_network())
    second = build_network()
    image = torch.rand(1, 1, 32, 32)
    save_weights(first, tmp_path / "model.pt")
    load_weights(second, tmp_path / "model.pt")
    torch.testing.assert_close(second(image), first(image), atol=0.02, rtol=0)
    assert [file.name for file in tmp_path.iterdir()] == ["model.pt"]


def test_a_data_parallel_prefix_is_dropped(saved):
    state = torch.load(saved)
    network = build_network()
    torch.save({f"module.{name}": value for name, value in state.items()}, saved)
    load_weights(network, saved)
    assert torch.equal(network.fingerprint, state["fingerprint"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no such weights"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "not a readable"),
        (lambda path: torch.save(build_network(), path), "not a readable"),
        (lambda path: torch.save({"model": torch.load(path)}, path), "not a flat"),
        (lambda path: torch.save(build_network().state_dict(), path), "no trained weights"),
        (lambda path: save_weights(build_network(classes=3), path), "does not fit"),
        (lambda path: torch.save(torch.load(path) | {"head.classify.bias": torch.ones(2)}, path), "changed since"),
    ],
)
def test_bad_files_are_rejected_by_name(saved, damage, message):
    damage(saved)
    with assert_user_error(f"model.pt: .*{message}"):
        load_weights(build_network(), saved)


@pytest.mark.parametrize("options", [{"classes": 3}, {"depths": (1, 1, 1, 1)}, {"depths": (2, 2, 1, 1)}])
def test_a_lenient_host_cannot_hide_a_partial_load(saved, options):
    network = build_network(**options)
    copy_model_state(network, torch.load(saved))
    with assert_user_error("only in part"):
        verify_weights(network)


def test_a_lenient_host_cannot_hide_that_nothing_loaded(saved):
    network = build_network()
    copy_model_state(network, {"model": torch.load(saved)})
    with assert_user_error("no trained weights"):
        verify_weights(network)


def test_expansions_b_and_c_do_not_take_each_others_weights(tmp_path):
    save_weights(ConvWinUNet(1, 2, width=8, expansion="B"), tmp_path / "model.pt")
    with assert_user_error("does not fit"):
        load_weights(ConvWinUNet(1, 2, width=8, expansion="C"), tmp_path / "model.pt")


def test_diverged_weights_do_not_replace_good_ones(saved):
    before = saved.read_bytes()
    network = build_network()
    network.head.classify.weight.data[0] = 1e6
    with assert_user_error("diverged"):
        save_weights(network, saved)
    assert saved.read_bytes() == before
