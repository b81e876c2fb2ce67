"""One scan in many forms, through a bundle's whole pipeline."""

import csv
import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from medseg_networks import Predictor, predict, segment
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.demo.phantoms import make_phantom
from medseg_networks.io.formats import read_label
from medseg_networks.io.volume import Volume, from_array
from tests import dicom
from tests.downloads import SEQUENCES, make_abdomen, make_tumour, write_tumour
from tests.helpers import (
    ORIENTATIONS,
    assert_user_error,
    compute_mean_dice,
    make_oblique_affine,
    read_voxels,
    save_nifti,
)

pytestmark = pytest.mark.slow

SCAN, TRUTH = make_phantom(100)
VOXELS = np.asanyarray(SCAN.dataobj)
AFFINE = make_oblique_affine(SCAN.header.get_zooms())
CT_AFFINE = np.diag([3, 3, 4.5, 1])


@pytest.fixture(scope="module")
def expected(trained):
    mask = segment(trained, VOXELS, AFFINE).mask
    assert compute_mean_dice(mask, TRUTH.dataobj) > 0.8
    return mask


def read_masks(records, directory):
    """Return each record's mask, on the grid of the phantom."""
    return [read_label(directory / record["outputs"][0]).align_to(Volume(VOXELS, AFFINE, "")) for record in records]


def test_dicom_and_nifti_in_all_48_orders_give_one_mask_in_world_space(trained, expected, tmp_path):
    for index, orientation in enumerate(ORIENTATIONS):
        stored = nib.Nifti1Image(VOXELS, AFFINE).as_reoriented(orientation)
        stored.to_filename(tmp_path / f"{index}.nii")
        # A slice is a file, so DICOM is written across the short axis, and once across each of the others.
        if stored.shape[2] == VOXELS.shape[2] or index in (9, 30):
            dicom.write_files(
                tmp_path / str(index), dicom.make_slices(np.asanyarray(stored.dataobj), stored.affine), seed=index
            )
    predictor = Predictor(trained)
    reference = predictor.preprocess({"image": from_array(VOXELS, AFFINE)})["image"]
    for path in tmp_path.iterdir():
        image = predictor.preprocess({"image": path})["image"]
        np.testing.assert_array_equal(image, reference)
        np.testing.assert_allclose(image.affine, reference.affine, atol=1e-3)
    records = predict(trained, [tmp_path / name for name in ("9", "30", "9.nii", "47.nii")], tmp_path / "out")
    np.testing.assert_array_equal(read_masks(records, tmp_path / "out"), [expected] * 4)


def test_nrrd_and_metaimage_give_the_same_mask(trained, expected, tmp_path):
    image = SimpleITK.ReadImage(save_nifti(tmp_path / "scan.nii", VOXELS.astype(np.uint16), AFFINE))
    (tmp_path / "in").mkdir()
    for name in ("a.nrrd", "b.mha", "a.seg.nrrd"):
        SimpleITK.WriteImage(
            SimpleITK.DICOMOrient(image, "SRA"), tmp_path / "in" / name, useCompression=name == "a.nrrd"
        )
    np.testing.assert_array_equal(read_masks(predict(trained, tmp_path / "in", tmp_path), tmp_path), [expected] * 2)
    for name in ("a.nrrd", "b.mha"):
        (path := tmp_path / "in" / name).write_bytes(path.read_bytes()[:-5000])
        with assert_user_error(f"{name}: cannot be read"):
            segment(trained, path)
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 4000 4000 4000\nencoding: gzip\nendian: little\n\n"
    (tmp_path / "huge.nrrd").write_text(header)
    with assert_user_error("the limit is"):
        segment(trained, tmp_path / "huge.nrrd")


def test_a_sheared_scan_keeps_its_shear(trained, expected, tmp_path):
    sheared = AFFINE.copy()
    sheared[:3, 2] += 0.5 * sheared[:3, 1]
    dicom.write_files(tmp_path / "in/series", dicom.make_slices(VOXELS, sheared))
    save_nifti(tmp_path / "in/file.nii", VOXELS, sheared)
    for record in predict(trained, tmp_path / "in", tmp_path):
        mask = nib.load(tmp_path / record["outputs"][0])
        np.testing.assert_array_equal(mask.dataobj, expected)
        np.testing.assert_allclose(mask.header.get_sform(), sheared, atol=1e-4)
        assert mask.header["qform_code"] == 0
        assert record["sizes"][0]["volume_ml"] == pytest.approx(
            (expected == 1).sum() * np.linalg.det(AFFINE) / 1000, abs=1e-3
        )


def test_a_header_without_orientation_is_noted(trained, tmp_path):
    image = nib.Nifti1Image(VOXELS, None)
    image.header.set_zooms(SCAN.header.get_zooms())
    image.to_filename(tmp_path / "a.nii")
    assert "left and right are unknown" in segment(trained, tmp_path / "a.nii").repairs[0]


def make_cine():
    """Return the phantom, and the same at 80 % of its width and height, which is 64 % of its volumes."""
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in VOXELS.transpose(2, 0, 1))
    shrunk = [
        p.transform(p.size, Image.AFFINE, (1.25, 0, -p.width / 8, 0, 1.25, -p.height / 8), Image.BILINEAR)
        for p in planes
    ]
    small = np.stack(shrunk, 2).astype(np.int16)
    return np.stack([small // 2 + VOXELS // 2, VOXELS, small], 3)


def test_a_cine_in_any_form_gives_a_4d_mask_and_the_hearts_function(trained, expected, tmp_path):
    frames = make_cine()[..., 1:]
    save_nifti(tmp_path / "in/whole.nii.gz", frames, AFFINE)
    dicom.write_files(tmp_path / "in/series", dicom.make_cine(frames, AFFINE, series_per_slice=True))
    parts = [
        SimpleITK.ReadImage(save_nifti(tmp_path / f"in/pair_{name}.nii", frames[..., n], AFFINE))
        for n, name in enumerate(("ED", "ES"))
    ]
    SimpleITK.WriteImage(SimpleITK.JoinSeries(parts), tmp_path / "in/joined.mha")
    SimpleITK.WriteImage(SimpleITK.Compose(parts), tmp_path / "in/slicer.nrrd")
    save_nifti(tmp_path / "in/alone_frame01.nii", VOXELS, AFFINE)
    records = predict(trained, tmp_path / "in", tmp_path, name_by="directory")
    cines = [read_voxels(tmp_path / record["outputs"][0]) for record in records if record["frames"] > 1]
    np.testing.assert_array_equal(cines, [np.stack([expected, read_voxels(tmp_path / "pair_ES_seg.nii.gz")], 3)] * 4)

    hearts = list(csv.DictReader((tmp_path / "cardiac.csv").read_text().splitlines()))
    assert len(hearts) == 5
    millilitres = [(cines[0][..., n] == 3).sum() * np.linalg.det(AFFINE) / 1000 for n in range(2)]
    for heart in hearts:
        assert heart["end_diastole"] in ("frame 1", "ED")
        assert float(heart["lv_ef_percent"]) == pytest.approx(100 * (1 - millilitres[1] / millilitres[0]), abs=0.06)
        assert float(heart["lv_ef_percent"]) == pytest.approx(36, abs=8)
        assert float(heart["myocardial_mass_g"]) == pytest.approx(
            1.05e-3 * (expected == 2).sum() * np.linalg.det(AFFINE), abs=0.06
        )


def test_components_are_no_frames(trained, tmp_path):
    with assert_user_error("so 4 frames or channels"):
        segment(trained, save_nifti(tmp_path / "a.nii", np.stack([VOXELS] * 4, 3)[:, :, :, None], AFFINE))


@pytest.fixture(scope="module")
def segment_ct():
    return Predictor("rlunet_synapse", check_domain=False)


@pytest.fixture(scope="module")
def ct(real_data, segment_ct):
    """A few slices of a real abdomen with air around them, and their mask."""
    slab = nib.load(real_data / "ct_s0327/ct.nii.gz").dataobj[:, :, 204:252:3]
    scan = np.pad(slab.clip(-1000, 3000).astype(np.int16)[::2, ::2], ((8, 8), (8, 8), (0, 0)), constant_values=-1000)
    mask = segment_ct(scan, CT_AFFINE).mask
    assert len(np.unique(mask)) > 5
    return scan, mask


@pytest.mark.parametrize("padding", [-3024, -2000])
def test_a_cts_padding_does_not_change_its_mask(segment_ct, ct, padding):
    padded = ct[0].copy()
    padded[:5] = padding
    np.testing.assert_array_equal(segment_ct(padded, CT_AFFINE).mask, ct[1])


def test_a_ct_is_scaled_once_whatever_holds_its_intercept(segment_ct, ct, tmp_path):
    stored = (2 * (ct[0] + 1024)).astype(np.uint16)
    image = nib.Nifti1Image(stored, CT_AFFINE)
    image.header.set_slope_inter(0.5, -1024)
    image.to_filename(tmp_path / "a.nii.gz")
    dicom.write_files(
        tmp_path / "series", dicom.make_slices(stored, CT_AFFINE, "CT", RescaleSlope=0.5, RescaleIntercept=-1024)
    )
    for name in ("a.nii.gz", "series"):
        result = segment_ct(tmp_path / name)
        np.testing.assert_array_equal(
            Volume(result.mask, result.affine, "").align_to(Volume(ct[0], CT_AFFINE, "")), ct[1]
        )


def test_a_windowed_ct_is_rejected_unless_it_is_declared(segment_ct, ct):
    windowed = (ct[0].clip(-125, 275) + 125) * (255 / 400)
    with assert_user_error("not a CT in Hounsfield units.*windowed_to"):
        segment_ct(windowed, CT_AFFINE)
    with assert_user_error("correct windowed_to"):
        segment("rlunet_synapse", windowed / 255, CT_AFFINE, windowed_to=[0, 255], check_domain=False)
    assert (
        segment("rlunet_synapse", windowed, CT_AFFINE, windowed_to=[0, 255], check_domain=False).mask == ct[1]
    ).mean() > 0.999


def test_the_wrong_kind_of_scan_is_rejected(tmp_path):
    ct = np.pad(make_abdomen(0)[0], ((8, 8), (8, 8), (0, 0)), constant_values=-1000)
    dicom.write_files(tmp_path / "mr", dicom.make_slices(VOXELS, AFFINE))
    lost_intercept = np.where(ct == -1000, -2000, ct + 1024)
    for bundle, scan, message in [
        ("rlunet_synapse", [tmp_path / "mr"], "it is MR, and this bundle is for CT"),
        ("rlunet_synapse", [VOXELS, AFFINE], "not a CT"),
        ("rlunet_synapse", [lost_intercept, CT_AFFINE], "not a CT"),
        ("rlunet_synapse", [ct[:, :, 0]], "is a 2D image"),
        ("rlunet_synapse", [ct], "give its affine"),
        ("rlunet_acdc", [ct, CT_AFFINE], "like a CT"),
        ("rlunet_busi", [VOXELS, AFFINE], "is a volume"),
        ("rlunet_brats", [tmp_path / "mr"], "holds no scans"),
        ("rlunet_brats", [VOXELS, AFFINE], "set sequence_order"),
    ]:
        with assert_user_error(message):
            segment(bundle, *scan)


def test_brats_sequences_in_every_form_give_one_mask(tmp_path):
    directory = write_tumour(tmp_path, "BraTS2021_00001", 2021, seed=1)
    affine = np.diag([-1.5, -1.5, 1.5, 1])
    expected = segment("rlunet_brats", directory).mask
    order = ["flair", "t1", "t1ce", "t2"]
    stack = np.stack([make_tumour(1)[0][n] for n in (3, 0, 1, 2)], 3)
    for n in range(4):
        save_nifti(tmp_path / f"numbered/case_{n:04}.nii.gz", stack[..., n], affine)
    assert expected.any()
    for scan in (
        [tmp_path / "numbered"],
        [save_nifti(tmp_path / "5d.nii", stack[:, :, :, None], affine)],
        [stack, affine],
    ):
        with assert_user_error("set sequence_order"):
            segment("rlunet_brats", *scan)
        np.testing.assert_array_equal(segment("rlunet_brats", *scan, sequence_order=order).mask, expected)
    (directory / f"{directory.name}{SEQUENCES[2021][1]}.nii.gz").unlink()
    with assert_user_error("has no t1ce files"):
        segment("rlunet_brats", directory)


def test_a_png_an_array_and_an_ultrasound_file_give_one_mask(download, tmp_path):
    image_path = next(download("busi").rglob("benign (1).png"))
    pixels = np.asarray(Image.open(image_path))
    expected = segment("rlunet_busi", pixels, check_domain=False)
    assert expected.mask.shape == pixels.shape[:2]
    assert [(row["structure"], row["voxels"], "area_mm2" in row) for row in expected.sizes] == [
        ("lesion", expected.mask.sum(), False)
    ]
    assert expected.mask.any()
    dicom.write_files(tmp_path / "in", [dicom.make_image(pixels, "US", "RGB", PixelSpacing=[0.2, 0.1])])
    dicom.write_files(tmp_path / "in", [dicom.make_image(np.stack([pixels] * 2), "US", "RGB")], seed=1)
    plain, still, clip = predict("rlunet_busi", [image_path, tmp_path / "in"], tmp_path, check_domain=False)
    for record in (plain, still):
        np.testing.assert_array_equal(Image.open(tmp_path / record["outputs"][0]), expected.mask)
    assert still["sizes"][0]["area_mm2"] == pytest.approx(0.02 * expected.mask.sum())
    np.testing.assert_array_equal(read_voxels(tmp_path / clip["outputs"][0]).T[:, 0], [expected.mask] * 2)


def test_training_reads_dicom_directories_and_nrrd_labels_but_no_cine(untrained, tmp_path):
    dicom.write_files(tmp_path / "data/a", dicom.make_slices(VOXELS, AFFINE))
    label = save_nifti(tmp_path / "label.nii", np.asanyarray(TRUTH.dataobj), AFFINE)
    SimpleITK.WriteImage(SimpleITK.ReadImage(label), tmp_path / "data/a_gt.nrrd")
    run_workflow(untrained, "train", dataset_dir=tmp_path / "data", validation_patients=[], test_patients=[])
    assert len(json.loads(next(untrained.rglob("run.json")).read_text())["training"]) == 1
    save_nifti(tmp_path / "data/b.nii", make_cine(), AFFINE)
    label.rename(tmp_path / "data/b_gt.nii")
    with assert_user_error("has 3 frames; train on the labelled frame"):
        run_workflow(untrained, "train", dataset_dir=tmp_path / "data", validation_patients=[], test_patients=[])
