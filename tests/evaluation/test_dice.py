import numpy as np
import pytest
import torch
from ignite.engine import Engine
from monai import metrics as monai_metrics
from monai.data import MetaTensor
from monai.networks import one_hot

from medseg_networks import VolumeDice
from medseg_networks.evaluation.dice import compute_dice


def test_agrees_with_monai_on_many_classes():
    mask, truth = torch.randint(20, (2, 1, 1, 9, 30, 30), dtype=torch.uint8)
    expected = monai_metrics.compute_dice(one_hot(mask, 20), one_hot(truth, 20), include_background=False)
    np.testing.assert_allclose(compute_dice(mask, truth, 20), expected[0], atol=1e-6)


def run_metric(samples, labels, regions=None):
    """Return the metrics of an engine whose output, like MONAI's evaluator's, has only "pred" and "label"."""
    engine = Engine(lambda _, batch: [{key: MetaTensor(batch[0][key]) for key in ("pred", "label")}])
    VolumeDice(labels, regions).attach(engine, "mean")
    return engine.run([[sample] for sample in samples]).metrics


def test_weights_volumes_equally_and_scores_false_structures_zero():
    volumes = [([1] * 100, [1] * 100), ([1, 0, 2], [1, 1, 0]), ([0], [1])]
    samples = [{"pred": prediction, "label": label} for prediction, label in volumes]
    metrics = run_metric(samples, ["background", "present", "false positive", "absent"])
    assert metrics["dice/present"] == pytest.approx((1 + 2 / 3 + 0) / 3)
    assert metrics["dice/false positive"] == 0
    assert np.isnan(metrics["dice/absent"])
    assert metrics["mean"] == pytest.approx(metrics["dice/present"] / 2)


def test_excludes_ignored_voxels_and_unlabelled_structures():
    samples = [
        {"pred": [1, 1, 2, 2, 1], "label": [1, 1, 0, 0, 255], "labelled": torch.tensor([True, True, False])},
        {"pred": [1, 2, 0, 2, 0], "label": [1, 2, 2, 255, 255]},
    ]
    labels = ["background", "liver", "spleen"]
    metrics = run_metric(samples, labels)
    assert (metrics["dice/liver"], metrics["dice/spleen"]) == (1, 2 / 3)
    assert run_metric(samples, labels, {"both": [1, 2]})["dice/both"] == 4 / 5
