import numpy as np
import pytest
import torch

from medseg_networks import Predictor, SlideInferer
from medseg_networks.io.runs import to_label_map
from medseg_networks.io.slides.slide import from_pixels
from tests.helpers import compute_mean_dice
from tests.slides import make_kidney, segment_by_darkness

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("precision", "min_dice"), [("fp32", 0.999), ("auto", 0.99), ("fp16", 0.99)])
def test_volume_mask_matches_that_of_the_cpu(trained, phantoms, device, precision, min_dice):
    scan = phantoms / "phantom0.nii.gz"
    expected = Predictor(trained, "cpu", precision="fp32")(scan).mask
    assert expected.max() == 3
    assert compute_mean_dice(Predictor(trained, device, precision=precision)(scan).mask, expected) > min_dice


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_slide_mask_matches_that_of_the_cpu(device, precision):
    pixels, truth = make_kidney(0)
    slide = from_pixels(pixels, "kidney", (3.0, 3.0))
    inferer = SlideInferer(3.0, (64, 64), 2, precision=precision)
    devices = set()

    def segment_windows(windows):
        devices.add(windows.device.type)
        return segment_by_darkness(windows)

    expected, actual = (
        to_label_map(inferer(slide, segment_windows, device=name).mask, truth.shape) for name in ("cpu", device)
    )
    assert devices == {"cpu", torch.device(device).type}
    assert np.mean(actual == expected) > 0.9999
    assert np.mean(actual == truth) > 0.99
