import nibabel as nib
import pytest

from medseg_networks.bundle.configs.generate import write_configs
from medseg_networks.bundle.workflow import run_workflow
from tests.helpers import TINY, read_voxels, save_nifti

SMALL = {"network_def#width": 4, "batch_size": 2, "mirror_axes": []}


@pytest.fixture
def train_small(phantoms):
    """Gives a function that trains a very small bundle, created if necessary, and returns the bytes of its weights."""

    def train_bundle(bundle, **options):
        if not bundle.exists():
            write_configs(TINY, bundle)
        run_workflow(bundle, "train", **{"dataset_dir": phantoms, **SMALL, **options})
        return (bundle / "models/model.pt").read_bytes()

    return train_bundle


def mirror_label(path):
    save_nifti(path, read_voxels(path)[::-1].copy(), nib.load(path).affine)
