import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from medseg_networks import DomainError, Predictor, calibrate_bundle, load_weights, save_weights
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.demo.phantoms import make_phantom
from tests.helpers import compute_mean_dice

pytestmark = pytest.mark.slow


def make_stripes(like):
    voxels = np.broadcast_to((np.arange(like.shape[0]) // 4 % 2)[:, None, None], like.shape)
    return nib.Nifti1Image(200 * voxels.astype(np.int16), like.affine)


def test_a_trained_bundle_rejects_other_images_and_estimates_its_dice(trained):
    scan, label = make_phantom(100)
    predictor = Predictor(trained)
    result = predictor(scan)
    assert result.domain_distance < 0.8
    confidence = np.mean([row["confidence"] for row in result.sizes])
    assert confidence == pytest.approx(float(compute_mean_dice(result.mask, label.dataobj)), abs=0.08)
    with pytest.raises(DomainError):
        predictor(make_stripes(scan))
    assert "unlike the training data" in Predictor(trained, check_domain=False)(make_stripes(scan)).flags[0]


def test_calibrating_existing_weights_adds_the_check_and_changes_no_mask(trained, phantoms, tmp_path):
    bundle = shutil.copytree(trained, tmp_path / "bundle")
    network = build_workflow(bundle, "inference", logs=False).parser.get_parsed_content("network_def")
    load_weights(network, bundle / "models/model.pt")
    network.domain_statistics = torch.zeros_like(network.domain_statistics)
    save_weights(network, bundle / "models/model.pt")
    scan, _ = make_phantom(100)
    before = Predictor(bundle)(scan)
    calibrate_bundle(bundle, phantoms)
    after = Predictor(bundle)(scan)
    assert before.domain_distance is None
    assert after.domain_distance == pytest.approx(Predictor(trained)(scan).domain_distance, abs=0.01)
    np.testing.assert_array_equal(after.mask, before.mask)
