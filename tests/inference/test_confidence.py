import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Invertd
from nibabel.orientations import apply_orientation, inv_ornt_aff
from scipy.special import logit
from shapely import box

from medseg_networks import ModelSpace, SlicesFirstd, SliceWindowInferer
from medseg_networks.inference.confidence import ObjectSoftDice
from medseg_networks.inference.predictor import BasePredictor
from medseg_networks.training.calibration import fit_exponents
from medseg_networks.training.probes import ScoredStructure, compute_object_dices
from tests.helpers import ORIENTATIONS, make_volume

CPU = torch.device("cpu")
SPACE = ModelSpace(1.0, (0, 1), percentiles=False)


def predict_value_as_probability(windows):
    """The probability of label 1 is the voxel's value, and label 2 is never found."""
    return torch.cat([torch.zeros_like(windows), windows.logit(1e-6), torch.full_like(windows, -30)], 1)


@pytest.mark.parametrize("slice_count", [3, 120], ids=["every pixel", "subsampled"])
@pytest.mark.parametrize("skip_air", [False, True])
def test_confidence_is_the_expected_dice_whatever_surrounds_the_structure(slice_count, skip_air):
    scan = torch.zeros(1, slice_count, 64, 64)
    scan[0, 1, 20:30, 20:30] = 0.9
    scan[0, 1, 30:34, 20:30] = 0.25
    inferer = SliceWindowInferer(SPACE, (32, 32), skip_air=skip_air, precision="fp32")
    quality = inferer.infer_case(make_volume(scan), predict_value_as_probability, CPU).quality
    expected = {"found": pytest.approx(2 * 90 / (100 + 90 + 10), abs=1e-3), "absent": None}
    assert quality.name_confidences(["background", "found", "absent"]) == [expected]
    assert quality.domain_distance is None


def test_regions_and_their_labels_each_have_a_confidence():
    scan = torch.zeros(2, 1, 16, 16)
    scan[0, 0, :4] = 0.9
    scan[1, 0, :2] = 0.6
    regions = {"whole": [2, 1], "core": [1]}
    inferer = SliceWindowInferer(SPACE, (16, 16), regions=regions, precision="fp32")
    quality = inferer.infer_case(make_volume(scan), lambda windows: windows.logit(1e-6), CPU).quality
    expected = {"whole": 1.8 / 1.9, "core": 0.75, "inner": 0.75, "rim": 1.8 / (1.9 + 0.9 * 0.4)}
    assert quality.name_confidences(["background", "inner", "rim"], regions) == [pytest.approx(expected, abs=1e-3)]


@pytest.mark.parametrize("band_height", [3, 7, 40])
def test_each_object_has_its_own_confidence_across_bands(band_height):
    margins = np.full((1, 40, 60), -10.0, np.float32)
    margins[0, 5:15, 5:15] = logit(0.9)
    margins[0, 5:15, 15:20] = logit(0.2)
    margins[0, 10:30, 40:50] = logit(0.6)
    soft_dice = ObjectSoftDice((2, 3), 1)
    for top in range(0, 40, band_height):
        soft_dice.add_margins(margins[:, top : top + band_height])
    (scores,) = soft_dice.compute_scores([[box(15, 10, 45, 30), box(120, 20, 150, 60)]])
    assert scores == pytest.approx([180 / 200, 0.75], abs=1e-4)


def test_an_object_is_scored_against_the_labelled_objects_that_it_overlaps():
    label = np.zeros((30, 30), np.uint8)
    label[:10, :10] = label[20:, 20:] = 1
    label[20:, :5] = 255
    polygons = [box(0, 0, 10, 5), box(12, 12, 16, 16), box(0, 18, 8, 30)]
    assert compute_object_dices(polygons, label, 1) == [pytest.approx(100 / 150), 0, None]


def test_calibration_recovers_the_exponent_of_each_structure():
    exponents = {(1,): 1.0, (2,): 3.0}
    scores = [
        ScoredStructure(structure, confidence, confidence**exponent)
        for structure, exponent in exponents.items()
        for confidence in np.linspace(0.6, 0.99, 200)
    ]
    assert fit_exponents(scores) == pytest.approx(exponents, rel=0.04)


@pytest.mark.parametrize("seed", range(8))
def test_probabilities_lie_on_the_input_grid_in_any_orientation(seed):
    random = np.random.default_rng(seed)
    values = np.zeros((40, 36, 5, 2), np.float32)
    values[8:20, 10:30] = random.uniform(0.02, 0.98, (12, 20, 5, 2))
    orientation = ORIENTATIONS[random.integers(len(ORIENTATIONS))]
    stored = np.moveaxis(apply_orientation(values, orientation), 3, 0).copy()
    affine = np.diag([1.0, 1, 5, 1]) @ inv_ornt_aff(orientation, values.shape[:3])
    preprocessing = Compose([SlicesFirstd("image", "axial")])
    inferer = SliceWindowInferer(SPACE, (16, 16), batch_size=4, skip_air=True, save_probabilities=True)
    predictor = BasePredictor(
        predict_value_as_probability, inferer, preprocessing, Invertd("pred", preprocessing, "image"), CPU
    )
    image = MetaTensor(stored, meta={"frames": 2, "affine": torch.tensor(affine)})
    sample = predictor.postprocess(predictor.infer(predictor.preprocess({"image": image})))
    probabilities = sample["probabilities"]
    assert probabilities.shape == (2, 3, *stored.shape[1:])
    np.testing.assert_allclose(probabilities.read_channel(1, 1), 255 * stored[1], atol=1.5)
    np.testing.assert_allclose(probabilities.to_array()[0], 255 * np.moveaxis(1 - stored, 0, 3), atol=1.5)
