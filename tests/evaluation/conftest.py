import numpy as np
import pytest

from medseg_networks.bundle.evaluate import evaluate_directories
from tests.helpers import save_nifti


def make_bar(length):
    mask = np.zeros((12, 6, 3), np.uint8)
    mask[:length, 2:4] = 1
    return mask


@pytest.fixture
def evaluate_bars(tmp_path):
    """Evaluate `<model>/` against `labels/` into `<output>/`. A mask is an array or a bar's length, by file name."""

    def run_evaluation(predictions, labels, model="masks", output="out", **options):
        for directory, masks in ((model, predictions), ("labels", labels)):
            for name, mask in masks.items():
                save_nifti(tmp_path / directory / f"{name}.nii.gz", make_bar(mask) if np.isscalar(mask) else mask)
        return evaluate_directories(tmp_path / model, tmp_path / "labels", tmp_path / output, **options)

    return run_evaluation
