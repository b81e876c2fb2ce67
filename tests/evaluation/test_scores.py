"""The scores of one case, against MedPy and DeepMind's surface-distance."""

import medpy.metric
import nibabel as nib
import numpy as np
import pytest
import surface_distance
from scipy.ndimage import gaussian_filter

from medseg_networks import Scoring, find_labelled
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.datasets.case import Case
from medseg_networks.evaluation.pairs import Pair, to_case
from medseg_networks.io.formats import read_label
from tests.helpers import ORIENTATIONS, assert_user_error, make_oblique_affine, save_nifti

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")


def make_blobs(random, shape):
    field = gaussian_filter(random.normal(size=shape), 2)
    return np.digitize(field, np.quantile(field, (0.6, 0.85))).astype(np.uint8)


def score_arrays(directory, label, prediction, affine=None, **options):
    case = Case("scan", label=str(save_nifti(directory / "label.nii", label, affine)))
    pair = Pair(case, str(save_nifti(directory / "mask.nii", prediction, affine)))
    scoring = Scoring(**options)
    return scoring.add_absent_structures([scoring.score_pair(pair)])[0]


def assert_matches_references(actual, truth, predicted, spacing, tolerance):
    distances = surface_distance.compute_surface_distances(truth, predicted, spacing)
    assert actual.dice == pytest.approx(medpy.metric.dc(predicted, truth))
    assert actual.hd95 == pytest.approx(medpy.metric.hd95(predicted, truth, spacing), abs=1e-4)
    assert actual.surface_dice == pytest.approx(
        surface_distance.compute_surface_dice_at_tolerance(distances, tolerance), abs=1e-5
    )


@pytest.mark.parametrize("seed", range(12))
def test_matches_references_on_oblique_grids_in_2d_and_3d(tmp_path, seed):
    random = np.random.default_rng(seed)
    shape = (*random.integers(15, 40, 2), (1, 9)[seed % 2])
    spacing = random.uniform(0.5, 4, 3)
    label = make_blobs(random, shape)
    prediction = make_blobs(random, shape)
    tolerance = random.uniform(0, 5)
    scores = score_arrays(tmp_path, label, prediction, make_oblique_affine(spacing), tolerance=tolerance).scores
    assert list(scores) == ["label 1", "label 2"]
    for value, actual in enumerate(scores.values(), 1):
        assert_matches_references(
            actual, label.squeeze() == value, prediction.squeeze() == value, spacing[: 2 + seed % 2], tolerance
        )


@pytest.mark.slow
def test_matches_references_on_real_cardiac_masks(acdc, tmp_path):
    task = SHIPPED["rlunet_acdc"]
    cases = [case for case in find_labelled(acdc, "_gt") if case["patient"] in task.validation_patients[:3]]
    run_workflow(
        get_shipped_directory(task.name), "inference", dataset_dir=[c["image"] for c in cases], output_dir=tmp_path
    )
    for case in cases:
        pair = Pair(to_case(case), str(tmp_path / f"{case['case']}_seg.nii.gz"))
        label = nib.load(case["label"])
        prediction = nib.load(pair.prediction)
        for value, actual in enumerate(Scoring(task.labels).score_pair(pair).scores.values(), 1):
            masks = (image.get_fdata() == value for image in (label, prediction))
            assert_matches_references(actual, *masks, label.header.get_zooms(), 2)


@pytest.mark.slow
def test_matches_references_on_real_ultrasound_masks(real_data, tmp_path):
    if not (sample := real_data / "busi_sample").exists():
        pytest.skip(f"{sample} is missing")
    found = find_labelled(sample, "_mask", layout="busi")
    test_patients = SHIPPED["rlunet_busi"].test_patients
    cases = [case for case in found if case["group"] != "normal" and case["patient"] not in test_patients]
    run_workflow(get_shipped_directory("rlunet_busi"), "inference", dataset_dir=sample, output_dir=tmp_path)
    dice = []
    for case in cases:
        pair = Pair(to_case(case), str(tmp_path / f"{case['case']}_seg.png"))
        result = Scoring(["background", "lesion"]).score_pair(pair)
        dice.append(result.scores["lesion"].dice)
        assert result.unit == "pixels"
        if result.scores["lesion"].status == "found":
            masks = (read_label(files).voxels[:, :, 0] > 0 for files in (case["label"], pair.prediction))
            assert_matches_references(result.scores["lesion"], *masks, (1, 1), 2)
    assert np.mean(dice) > 0.6


def test_accepts_any_axis_order_and_rejects_another_grid(tmp_path):
    random = np.random.default_rng(0)
    label = make_blobs(random, (14, 12, 6))
    prediction = make_blobs(random, (14, 12, 6))
    expected = score_arrays(tmp_path, label, prediction, make_oblique_affine())
    for orientation in ORIENTATIONS:
        nib.Nifti1Image(prediction, make_oblique_affine()).as_reoriented(orientation).to_filename(tmp_path / "mask.nii")
        assert Scoring().score_pair(expected.pair).scores == expected.scores
    save_nifti(tmp_path / "mask.nii", prediction, make_oblique_affine((1.4, 1.4, 9)))
    with assert_user_error("mask.nii: its grid"):
        Scoring().score_pair(expected.pair)


DIAGONAL = np.linalg.norm([10 * 1.5, 12 * 1.5, 4 * 8])
NAN = np.nan


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("standard", [(0.5, 8), (0, DIAGONAL), (0, DIAGONAL), (NAN, NAN)]),
        ("brats", [(0.5, 8), (0, 373.13), (0, 373.13), (1, 0)]),
        ("transunet", [(0.5, 1), (0, 0), (1, 0), (0, 0)]),
    ],
)
def test_scores_each_status_by_the_protocol(tmp_path, protocol, expected):
    label, prediction = np.zeros((2, 10, 12, 4), np.uint8)
    label[2, 2, :2] = prediction[2, 2, 1:3] = 1
    label[5, 5, 1] = 2
    prediction[7, 7, 1] = 3
    names = ["found", "missed", "invented", "absent"]
    scores = score_arrays(tmp_path, label, prediction, labels=["background", *names], protocol=protocol).scores
    assert [result.status for result in scores.values()] == names
    np.testing.assert_allclose([(result.dice, result.hd95) for result in scores.values()], expected)


def test_merges_the_labels_of_a_region(tmp_path):
    label = make_blobs(np.random.default_rng(0), (20, 20, 6))
    swapped = np.array([0, 2, 1], np.uint8)[label]
    scores = score_arrays(tmp_path, label, swapped, labels="012", regions={"whole": [1, 2], "core": [2]}).scores
    assert (scores["whole"].dice, scores["whole"].hd95, scores["core"].dice) == (1, 0, 0)
