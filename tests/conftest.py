import os
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from medseg_networks.bundle.configs.generate import write_configs
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.demo.phantoms import write_phantoms
from medseg_networks.errors import MedsegError
from medseg_networks.models.pretrained import MOBILENET_V2, download_weights
from medseg_networks.utils.files import write_atomically
from tests import downloads
from tests.helpers import TINY


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _disable_cuda():
    """Results are deterministic only on a CPU. `tests/gpu` overrides this fixture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if "MEDSEG_TEST_DATA" not in os.environ:
        pytest.skip("set MEDSEG_TEST_DATA to a directory that contains acdc/")
    return Path(os.environ["MEDSEG_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def acdc(real_data):
    return real_data / "acdc"


@pytest.fixture(scope="session")
def mobilenet_file():
    try:
        return download_weights(MOBILENET_V2)
    except MedsegError as error:
        pytest.skip(f"MobileNetV2 cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    directory = tmp_path_factory.mktemp("phantoms")
    write_phantoms(directory, count=5)
    return directory


@pytest.fixture(scope="session")
def download(tmp_path_factory):
    """A function that returns the directory of a small generated data set in an official layout. Read-only."""

    @cache
    def generate_dataset(name):
        directory = tmp_path_factory.mktemp(name)
        getattr(downloads, f"write_{name}")(directory)
        return directory

    return generate_dataset


@pytest.fixture
def untrained(tmp_path):
    write_configs(TINY, tmp_path / "bundle")
    return tmp_path / "bundle"


@pytest.fixture(scope="session")
def trained_weights(tmp_path_factory, phantoms, worker_id):
    """The weights of `trained`. One xdist worker trains them; MEDSEG_TEST_CACHE keeps them between runs."""
    base_directory = tmp_path_factory.getbasetemp()
    run_directory = base_directory if worker_id == "master" else base_directory.parent
    weights = Path(os.environ.get("MEDSEG_TEST_CACHE", run_directory), f"{TINY.name}.pt")
    with FileLock(weights.with_suffix(".lock")):
        if not weights.exists():
            bundle = tmp_path_factory.mktemp("training") / TINY.name
            write_configs(TINY, bundle)
            run_workflow(bundle, "train", dataset_dir=phantoms, epochs=1, steps_per_epoch=150, batch_size=8)
            with write_atomically(weights) as temporary:
                shutil.copyfile(bundle / "models/model.pt", temporary)
    return weights


@pytest.fixture(scope="session")
def trained(tmp_path_factory, trained_weights):
    """A bundle that segments phantoms well. Read-only."""
    bundle = tmp_path_factory.mktemp("bundles") / TINY.name
    write_configs(TINY, bundle)
    (bundle / "models").mkdir(exist_ok=True)
    shutil.copyfile(trained_weights, bundle / "models/model.pt")
    return bundle
