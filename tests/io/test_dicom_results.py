"""DICOM SEG and RT structure sets, verified by independent readers."""

import os
import shutil
import subprocess
import sysconfig

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK
from scipy.ndimage import gaussian_filter
from skimage.measure import grid_points_in_poly

from medseg_networks.io.contours import trace_keyhole_polygons
from medseg_networks.io.dicom.discovery import discover_series
from medseg_networks.io.formats import iter_files, read_label
from medseg_networks.io.masks import check_format, write_dicom, write_mask
from medseg_networks.io.raster import PALETTE
from tests import dicom
from tests.helpers import assert_user_error, make_oblique_affine

LABELS = ["background", "liver", "left kidney", "spleen", "größer\\x" * 9]
FIELD = gaussian_filter(np.random.default_rng(0).normal(size=(38, 30, 6, 2)), (1.5, 1.5, 0, 0))
MASKS = np.array([0, 1, 2, 4], np.uint8)[np.digitize(FIELD, (0, 0.2, 0.35))] * (np.arange(6) != 2)[:, None].astype("u1")
AFFINE = make_oblique_affine((0.8, 1.1, 4.0))
FORMS = ["series", "enhanced", "cine", "enhanced cine", "a series a slice", "anonymised"]


def locate_program(name):
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    return shutil.which(name, path=search_path) or pytest.skip(f"{name} is not installed")


def write_series(directory, form="series", affine=AFFINE):
    voxels = MASKS.astype(np.int16)
    files = (
        dicom.make_cine(voxels, affine, form == "a series a slice")
        if form in FORMS[2:5]
        else dicom.make_slices(voxels[..., 0], affine)
    )
    for file in files * (form == "anonymised"):
        del file.FrameOfReferenceUID, file.PatientBirthDate
    dicom.write_files(directory, [dicom.make_enhanced_file(files[::-1])] if "enhanced" in form else files)
    (series,) = discover_series(iter_files(directory)).scans
    return series, MASKS if len(series.phases) > 1 else MASKS[..., 0]


def write_results(directory, series, mask, output_format):
    return write_dicom(directory, "case", mask, series, output_format, LABELS, "a model 1.0")


def read_source_pixels(directory, reference):
    """Return the referenced file and its pixels, which in the generated scans equal the labels."""
    (file,) = (
        f for f in map(pydicom.dcmread, directory.iterdir()) if f.SOPInstanceUID == reference.ReferencedSOPInstanceUID
    )
    assert file.SOPClassUID == reference.ReferencedSOPClassUID
    return file, file.pixel_array[reference.ReferencedFrameNumber - 1] if "NumberOfFrames" in file else file.pixel_array


@pytest.mark.parametrize("form", FORMS)
def test_each_frame_of_a_seg_refers_to_the_image_that_it_lies_on(tmp_path, form):
    series, mask = write_series(tmp_path / "in", form)
    paths = write_results(tmp_path, series, mask, "dicom-seg")
    assert len(paths) == len(series.phases)
    for phase, seg in enumerate(map(pydicom.dcmread, paths)):
        listed = {
            i.ReferencedSOPInstanceUID: s.SeriesInstanceUID
            for s in seg.ReferencedSeriesSequence
            for i in s.ReferencedInstanceSequence
        }
        for pixels, groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
            file, labels = read_source_pixels(tmp_path / "in", groups.DerivationImageSequence[0].SourceImageSequence[0])
            np.testing.assert_array_equal(
                pixels, labels == groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
            )
            assert listed[file.SOPInstanceUID] == file.SeriesInstanceUID
        assert seg.pixel_array.sum() == np.count_nonzero(MASKS[..., phase])
        assert (seg.PatientName, seg.StudyInstanceUID) == (file.PatientName, file.StudyInstanceUID)
    liver, *_, unknown = seg.SegmentSequence
    assert [segment.SegmentedPropertyTypeCodeSequence[0].CodeValue for segment in (liver, unknown)] == [
        "10200004",
        "85756007",
    ]
    assert liver.RecommendedDisplayCIELabValue != unknown.RecommendedDisplayCIELabValue


@pytest.mark.parametrize("output_format", ["dicom-seg", "rtstruct"])
@pytest.mark.parametrize("form", [*FORMS, "empty"])
def test_dciodvfy_finds_no_errors(tmp_path, form, output_format):
    series, mask = write_series(tmp_path / "in", form)
    path = write_results(tmp_path, series, mask * (form != "empty"), output_format)[-1]
    verdict = subprocess.run(
        [locate_program("dciodvfy"), path], capture_output=True, text=True, errors="replace"
    ).stderr
    assert {"Segmentation", "RTStructureSet"} & set(verdict.splitlines())
    assert "Error" not in verdict


@pytest.mark.parametrize("frames", [1, 2])
def test_ultrasound_gets_a_seg_and_no_structure_set(tmp_path, frames):
    clip = {"SOPClassUID": pydicom.uid.UltrasoundMultiFrameImageStorage} if frames > 1 else {}
    dicom.write_files(tmp_path / "in", [dicom.make_image(MASKS[:, :, 0, :frames].T.squeeze(), "US", **clip)])
    (series,) = discover_series(iter_files(tmp_path / "in")).scans
    path = write_results(
        tmp_path, series, MASKS[:, :, :1, :frames].reshape(38, 30, 1, *[2][: frames - 1]), "dicom-seg"
    )[-1]
    seg = pydicom.dcmread(path)
    reference = seg.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0].SourceImageSequence[0]
    np.testing.assert_array_equal(seg.pixel_array[0], read_source_pixels(tmp_path / "in", reference)[1] == 1)
    assert "Error" not in subprocess.run([locate_program("dciodvfy"), path], capture_output=True, text=True).stderr
    with assert_user_error("write dicom-seg"):
        check_format("rtstruct", series)


def test_itk_reads_a_seg_to_the_same_voxels_at_the_same_positions(tmp_path):
    series, mask = write_series(tmp_path / "in")
    mask = np.ascontiguousarray(FIELD[..., 0] > 0).astype(np.uint8)
    (path,) = write_results(tmp_path, series, mask, "dicom-seg")
    SimpleITK.WriteImage(SimpleITK.ReadImage(path) > 0, tmp_path / "actual.nrrd")
    write_mask(tmp_path / "expected.nii.gz", mask, series)
    np.testing.assert_array_equal(
        read_label(tmp_path / "actual.nrrd").align_to(read_label(tmp_path / "expected.nii.gz")), mask
    )


@pytest.mark.parametrize("affine", [np.diag([-0.8, -1.1, 4, 1]), AFFINE], ids=["axial", "oblique"])
def test_plastimatch_fills_a_structure_set_to_the_same_voxels(tmp_path, affine):
    series, mask = write_series(tmp_path / "in", affine=affine)
    (path,) = write_results(tmp_path / "out", series, mask, "rtstruct")
    write_mask(expected := tmp_path / "expected.nii.gz", mask, series)
    options = ["--input", path, "--fixed", expected, "--output-prefix", tmp_path / "filled", "--prefix-format", "nrrd"]
    subprocess.run([locate_program("plastimatch"), "convert", *options], check=True, capture_output=True)
    for number in (1, 2):
        (file,) = (tmp_path / "filled").glob(LABELS[number].replace(" ", "?") + ".nrrd")
        np.testing.assert_array_equal(read_label(file).align_to(read_label(expected)), mask == number)
    assert pydicom.dcmread(path).ROIContourSequence[0].ROIDisplayColor == PALETTE[1].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_polygons_enclose_exactly_the_pixels_of_any_mask(seed):
    random = np.random.default_rng(seed)
    mask = random.random((18, 23)) < random.uniform(0.3, 0.95)
    covered = sum(grid_points_in_poly(mask.shape, polygon).astype(int) for polygon in trace_keyhole_polygons(mask))
    np.testing.assert_array_equal(covered, mask)


def test_only_generated_files_are_replaced(tmp_path):
    series, mask = write_series(tmp_path / "in")
    for _ in range(2):
        (path,) = write_results(tmp_path, series, mask, "dicom-seg")
    shutil.copy(next((tmp_path / "in").iterdir()), path)
    with assert_user_error("not a generated mask"):
        write_results(tmp_path, series, mask, "dicom-seg")


def assert_dcmqi_reads(directory, series, mask):
    """Assert that dcmqi finds every labelled voxel, each within half a voxel of its true position, and no others."""
    (path,) = write_results(directory, series, mask, "dicom-seg")
    options = ["--inputDICOM", path, "--outputDirectory", directory, "-t", "nrrd", "-p", "dcmqi", "--mergeSegments"]
    subprocess.run([locate_program("segimage2itkimage"), *options], check=True, capture_output=True)
    actual = read_label(directory / "dcmqi-1.nrrd")
    positions = nib.affines.apply_affine(series.affine, np.argwhere(mask))
    indices = nib.affines.apply_affine(np.linalg.inv(actual.affine), positions).round().astype(int)
    np.testing.assert_array_equal(actual.voxels[tuple(indices.T)], mask[mask > 0])
    assert np.count_nonzero(actual.voxels) == np.count_nonzero(mask)
    return pydicom.dcmread(path)


def make_mask(shape, seed=0):
    """Return random labels, with empty planes at the start and in the middle."""
    mask = np.random.default_rng(seed).choice(np.array([0, 1, 2, 4], np.uint8), shape, p=[0.97, 0.01, 0.01, 0.01])
    mask[0, 0] = mask[-1, -1] = 1
    mask[:, :, [0, shape[2] // 2]] = 0
    return mask


def test_positions_rounded_to_a_tenth_of_a_millimetre_give_the_mean_spacing(tmp_path):
    dicom.write_files(tmp_path / "in", dicom.make_stack(np.round(1.25 * np.arange(40), 1), SliceThickness=2.5))
    (series,) = discover_series(iter_files(tmp_path / "in")).scans
    seg = assert_dcmqi_reads(tmp_path, series, make_mask(series.shape))
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    assert (measures.SliceThickness, measures.SpacingBetweenSlices) == (2.5, pytest.approx(1.25, abs=0.002))


@pytest.mark.parametrize("shear", [(0, 0), (0, 0.77), (0, -2.3), (-0.4, 1.1)])
def test_dcmqi_reads_the_seg_of_an_oblique_or_tilted_series(tmp_path, shear):
    affine = AFFINE.copy()
    affine[:3, 2] += affine[:3, :2] @ shear
    series, _ = write_series(tmp_path / "in", affine=affine)
    mask = make_mask(series.shape)
    seg = assert_dcmqi_reads(tmp_path, series, mask)
    assert ((seg.Columns, seg.Rows) == series.shape[:2]) == (shear == (0, 0))
    # A reader that follows each frame's position finds the voxels exactly.
    for pixels, groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        origin = np.array(groups.PlanePositionSequence[0].ImagePositionPatient, float) * [-1, -1, 1]
        indices = nib.affines.apply_affine(np.linalg.inv(affine), origin + np.argwhere(pixels.T) @ affine[:3, :2].T)
        np.testing.assert_allclose(indices, indices.round(), atol=1e-4)
        number = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        assert (mask[tuple(indices.round().astype(int).T)] == number).all()


@pytest.mark.slow
def test_dcmqi_reads_the_seg_of_a_real_tilted_series(tmp_path, real_data):
    (series,) = discover_series(iter_files(real_data / "dicom/ct_tilted")).scans
    assert_dcmqi_reads(tmp_path, series, make_mask(series.shape))


def test_the_results_of_an_uneven_series_lie_on_its_true_slices(tmp_path):
    depths = [0, 2, 4, 6, 9.3, 14, 18.7, 23.4]
    dicom.write_files(tmp_path / "in", dicom.make_stack(depths))
    (series,) = discover_series(iter_files(tmp_path / "in")).scans
    mask = np.ones(series.shape, np.uint8)
    seg = assert_dcmqi_reads(tmp_path, series, mask)
    acquired = [
        groups.PlanePositionSequence[0].ImagePositionPatient[2]
        for groups in seg.PerFrameFunctionalGroupsSequence
        if groups.DerivationImageSequence[0].SourceImageSequence[0].SpatialLocationsPreserved == "YES"
    ]
    contours = pydicom.dcmread(write_results(tmp_path, series, mask, "rtstruct")[0]).ROIContourSequence[0]
    assert acquired == [contour.ContourData[2] for contour in contours.ContourSequence] == depths


def test_highdicom_reads_a_seg_as_a_volume(tmp_path):
    series, mask = write_series(tmp_path / "in")
    (path,) = write_results(tmp_path, series, mask, "dicom-seg")
    volume = highdicom.seg.segread(path).get_volume(combine_segments=True)
    indices = volume.map_reference_to_indices(nib.affines.apply_affine(AFFINE, np.argwhere(mask)) * [-1, -1, 1])
    np.testing.assert_array_equal(volume.array[tuple(indices.round().astype(int).T)], mask[mask > 0])
    assert np.count_nonzero(volume.array) == np.count_nonzero(mask)
