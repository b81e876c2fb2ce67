import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage, Orientation
from PIL import Image

from medseg_networks import Predictor
from medseg_networks.bundle.registry import get_shipped_directory
from tests.helpers import ORIENTATIONS, assert_user_error

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def predictor():
    return Predictor("rlunet_acdc", device=torch.device("cpu"), precision="fp32")


@pytest.fixture(scope="module")
def scan_path(acdc, tmp_path_factory):
    path = tmp_path_factory.mktemp("api") / "scan.nii.gz"
    image = nib.load(acdc / "patient019/patient019_frame01.nii.gz").slicer[40:-30, 50:-40, 3:6]
    image.as_reoriented(ORIENTATIONS[29]).to_filename(path)
    return path


@pytest.fixture(scope="module")
def expected(predictor, scan_path):
    result = predictor(scan_path)
    assert set(np.unique(result.mask)) == {0, 1, 2, 3}
    return result


def convert_to_lps_tensor(path):
    image = nib.load(path)
    return MetaTensor(image.get_fdata(), affine=np.diag([-1.0, -1, 1, 1]) @ image.affine, meta={"space": "LPS"})


def convert_to_metres(path):
    image = nib.load(path)
    scaled = nib.Nifti1Image(np.asarray(image.dataobj), np.diag([0.001, 0.001, 0.001, 1]) @ image.affine)
    scaled.header.set_xyzt_units("meter")
    return scaled


@pytest.mark.parametrize(
    "load",
    [nib.load, convert_to_metres, LoadImage(), LoadImage(ensure_channel_first=True), convert_to_lps_tensor],
    ids=["nibabel", "metres", "MetaTensor", "channel first", "LPS"],
)
def test_an_image_in_memory_gives_the_result_of_its_file(predictor, scan_path, expected, load):
    result = predictor(load(scan_path))
    np.testing.assert_array_equal(result.mask, expected.mask)
    np.testing.assert_allclose(result.affine, expected.affine, atol=1e-3)


def test_an_array_gives_the_result_of_its_file(predictor, scan_path, expected):
    image = nib.load(scan_path)
    result = predictor(np.asarray(image.dataobj), image.affine)
    np.testing.assert_array_equal(result.mask, expected.mask)
    assert result.sizes == expected.sizes


def test_a_transformed_tensor_gets_a_mask_on_its_current_grid(predictor, scan_path):
    tensor = Orientation("RAS")(LoadImage(ensure_channel_first=True)(scan_path))
    result = predictor(tensor)
    assert result.mask.shape == tensor.shape[1:]
    np.testing.assert_allclose(result.affine, tensor.affine, atol=1e-3)


def test_a_2d_tensor_keeps_the_axis_order_of_monai(real_data):
    path = real_data / "busi_sample/benign/benign (2).png"
    predictor = Predictor("rlunet_busi", precision="fp32")
    expected = predictor(np.array(Image.open(path).convert("RGB"))).mask
    assert expected.any()
    np.testing.assert_array_equal(predictor(LoadImage(ensure_channel_first=True)(path)).mask, expected.T)


def test_ambiguous_geometry_is_rejected(predictor, scan_path):
    with assert_user_error("default identity affine"):
        predictor(MetaTensor(torch.rand(40, 40, 4)))
    with assert_user_error("affine is for arrays"):
        predictor(scan_path, np.eye(4))


def test_the_weights_are_read_once_and_nothing_is_written(scan_path, tmp_path):
    bundle = shutil.copytree(get_shipped_directory("rlunet_acdc"), tmp_path / "bundle")
    predictor = Predictor(bundle)
    (bundle / "models/model.pt").unlink()
    files = set(tmp_path.rglob("*"))
    assert predictor(scan_path).mask.any()
    assert set(tmp_path.rglob("*")) == files
