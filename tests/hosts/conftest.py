import os
from pathlib import Path

import pytest

from medseg_networks.bundle.create import create_bundle
from medseg_networks.bundle.train import train_bundle


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """The environment for a process that may not connect to another machine."""
    reached = tmp_path_factory.mktemp("offline") / "reached.txt"
    yield os.environ | {"PYTHONPATH": str(Path(__file__).with_name("offline")), "MEDSEG_REACHED": str(reached)}
    assert not reached.exists(), reached.read_text()


@pytest.fixture(scope="session")
def medseg_in():
    return lambda host: Path(f"{os.environ['MEDSEG_HOSTS']}-{host}", "bin", "medseg")


@pytest.fixture(scope="session")
def custom_bundle(tmp_path_factory, phantoms):
    """From `medseg new`, and an ensemble of two folds."""
    create_bundle(
        bundle := tmp_path_factory.mktemp("own") / "hearts", phantoms, like="rlunet_acdc", names=["RV", "wall", "LV"]
    )
    for fold in range(2):
        train_bundle(bundle, epochs=1, steps_per_epoch=25, batch_size=4, fold=fold)
    return bundle
