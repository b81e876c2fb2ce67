import nibabel as nib
import numpy as np
import pytest
import tifffile
from PIL import Image

from medseg_networks import CheckVolumed, LoadImageVolumed
from medseg_networks.bundle.options import running_config
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.transforms.loading import to_volume
from tests.helpers import ORIENTATIONS, assert_user_error, parse_configs, save_nifti
from tests.test_golden import extract_bundle

VOXELS = np.arange(120, dtype=np.int16).reshape(6, 5, 4)


def write_unoriented(path, voxels=VOXELS, spacing=(2, 3, 5)):
    sizes, steps = (" ".join(map(str, values)) for values in (voxels.shape, spacing))
    headers = {
        ".nrrd": f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\nspacings: {steps}\nendian: little\n"
        "encoding: raw\n\n",
        ".mha": f"NDims = 3\nDimSize = {sizes}\nElementSpacing = {steps}\nElementType = MET_SHORT\n"
        "ElementDataFile = LOCAL\n",
    }
    if path.suffix == ".nii":
        image = nib.Nifti1Image(voxels, None)
        image.header.set_zooms(spacing)
        image.to_filename(path)
    elif path.suffix == ".tif":
        metadata = {"axes": "ZYX", "spacing": spacing[2], "unit": "mm"}
        tifffile.imwrite(path, voxels.T, imagej=True, resolution=(1 / spacing[0], 1 / spacing[1]), metadata=metadata)
    else:
        path.write_bytes(headers[path.suffix].encode() + voxels.tobytes("F"))
    return path


def load_volume(path, **options):
    return to_volume(LoadImageVolumed("image", **options)({"image": path})["image"])


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha", ".tif"])
def test_a_missing_orientation_is_rejected_or_stated_in_every_format(tmp_path, suffix):
    original = nib.Nifti1Image(VOXELS, np.diag([2, 3, 5, 1]))
    for index, orientation in enumerate(ORIENTATIONS[::5]):
        stored = original.as_reoriented(orientation)
        path = write_unoriented(tmp_path / f"{index}{suffix}", np.asarray(stored.dataobj), stored.header.get_zooms())
        with assert_user_error("has no orientation.*--orientation RAS"):
            load_volume(path, orientation=None)
        volume = load_volume(path, orientation="".join(nib.aff2axcodes(stored.affine)))
        canonical = nib.as_closest_canonical(nib.Nifti1Image(volume.voxels[..., 0], volume.affine))
        np.testing.assert_array_equal(canonical.dataobj, VOXELS)
        assert canonical.header.get_zooms() == pytest.approx((2, 3, 5))
    assert "left and right are unknown" in load_volume(path, orientation="any").notes[0]


def test_the_option_does_not_override_a_header(tmp_path):
    volume = load_volume(save_nifti(tmp_path / "a.nii", VOXELS), orientation="LPI")
    assert (nib.aff2axcodes(volume.affine), volume.notes) == (("R", "A", "S"), ())


@pytest.mark.parametrize("orientation", ["RLS", "RA", "RASX", True])
def test_an_invalid_axis_code_is_rejected(orientation):
    with assert_user_error("orientation must be an axis code"):
        LoadImageVolumed("image", orientation=orientation)


@pytest.mark.parametrize(
    ("bundle", "expected"), [("rlunet_synapse", None), ("rlunet_brats", None), ("rlunet_acdc", "any")]
)
def test_only_a_bundle_trained_in_every_orientation_accepts_any(bundle, expected):
    config = parse_configs(get_shipped_directory(bundle), "inference")
    assert config.get_parsed_content("preprocessing#transforms#0").orientation == expected


def test_a_png_is_a_2d_image_of_no_modality(tmp_path):
    Image.fromarray(VOXELS[..., 0].astype(np.uint8)).save(tmp_path / "a.png")
    sample = LoadImageVolumed("image", "busi")({"image": tmp_path / "a.png"})
    assert (sample["image"].meta["modality"], sample["image"].meta["is_2d_image"]) == ("", True)
    for check in (CheckVolumed("image", 1, "US"), CheckVolumed("image", 1, "any", spatial_dims=2)):
        assert check(sample)["image"].shape == (1, 5, 6, 1)
    with assert_user_error("is a 2D image, but this bundle is for MR volumes"):
        CheckVolumed("image", 1, "MR")(sample)


def test_a_stored_ct_bundle_rejects_a_missing_orientation_and_takes_the_option(tmp_path):
    bundle = extract_bundle("0.5.0", "rlunet_synapse", tmp_path)
    sample = {"image": write_unoriented(tmp_path / "a.nii", VOXELS - 1000)}
    workflow = build_workflow(bundle, "inference", logs=False)
    assert "orientation" not in str(running_config(workflow))  # so that its finished cases still match
    with assert_user_error("has no orientation"):
        workflow.parser.get_parsed_content("preprocessing")(sample)
    parser = build_workflow(bundle, "inference", logs=False, orientation="PIR").parser
    assert "read as PIR" in parser.get_parsed_content("preprocessing")(sample)["image"].meta["notes"]
