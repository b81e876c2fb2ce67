"""Decoding DICOM series."""

import shutil
import zipfile

import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom import uid

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.pixels import read_series
from medseg_networks.io.nifti import read_volume
from tests import dicom
from tests.helpers import assert_user_error
from tests.io.dicom_checks import AFFINE, VOXELS, assert_reads, discover_directory, read_only_scan


@pytest.fixture
def samples(real_data):
    if not (real_data / "dicom").exists():
        pytest.skip(f"{real_data} has no dicom/")
    return real_data / "dicom"


@pytest.mark.parametrize(
    "name",
    [
        "ge_mr",
        "siemens_implicit",
        "philips_enhanced",
        "non_square_pixels",
        "rle",
        "jpeg2000",
        "jpeg_ls",
        "jpeg_lossless",
    ],
)
def test_real_series_read_as_dicom2nifti_reads_them(samples, name):
    expected = read_volume(samples / f"{name}.nii.gz")
    actual = read_only_scan(samples / name)
    np.testing.assert_allclose(expected.align_to(actual), actual.voxels, rtol=1e-5)


def test_real_series_with_irregular_geometry(samples):
    assert read_only_scan(samples / "single_slice").voxels.shape == (256, 256, 1)
    tilted = read_only_scan(samples / "ct_tilted")
    np.testing.assert_allclose(tilted.affine[:3, 1:3], [[0, 0], [-0.40555, 0], [-0.10112, 5]], atol=1e-4)
    assert (tilted.voxels.dtype, tilted.voxels.min()) == (np.int16, -1024)
    assert read_only_scan(samples / "ct_uneven_gaps").voxels.shape[2] == 5
    for name in ("ct_one_position", "mixed_orientations"):
        inventory = discover_directory(samples / name)
        assert not inventory.scans
        assert inventory.skipped[0].reason.endswith("so it is not a volume")


def test_order_and_spacing_come_from_the_positions(tmp_path):
    dicom.write_files(tmp_path, dicom.make_slices(VOXELS, AFFINE, SliceThickness=1.5, SpacingBetweenSlices=9))
    assert assert_reads(tmp_path).voxels.dtype == np.int16


def test_a_tilted_gantrys_shear_is_kept(tmp_path):
    sheared = AFFINE.copy()
    sheared[:3, 2] += 0.9 * sheared[:3, 1]
    dicom.write_files(tmp_path, dicom.make_slices(VOXELS, sheared, "CT"))
    assert_reads(tmp_path, affine=sheared)


def test_missing_and_shifted_slices_are_rejected(tmp_path):
    files = dicom.make_slices(VOXELS, AFFINE)
    dicom.write_files(tmp_path / "gap", files[:2] + files[3:])
    assert "4 mm apart, but 8 mm between" in discover_directory(tmp_path / "gap").failed[0].reason
    files[2].ImagePositionPatient[0] += 1
    dicom.write_files(tmp_path / "shift", files)
    assert "shifted against one another" in discover_directory(tmp_path / "shift").failed[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("syntax", [None, uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_a_file_truncated_at_any_length_never_goes_unnoticed(tmp_path, syntax):
    files = dicom.make_slices(VOXELS, AFFINE)
    if syntax:
        files[-1].compress(syntax)
    last = dicom.write_files(tmp_path, files)[-1]
    assert_reads(tmp_path)
    whole = last.read_bytes()
    for length in [*range(132, 1100, 7 if syntax is None else 97), len(whole) // 2, len(whole) - 20]:
        last.write_bytes(whole[:length])
        inventory = discover_directory(tmp_path)
        if not inventory.failed:
            with assert_user_error(r"pixels of instance \d cannot be read"):
                read_series(inventory.scans[0])


def test_identical_copies_are_dropped_and_conflicting_ones_rejected(tmp_path):
    files = dicom.make_slices(VOXELS, AFFINE)
    shutil.copy(dicom.write_files(tmp_path, files)[2], tmp_path / "2 (1).dcm")
    assert assert_reads(tmp_path).notes == ("1 identical copies of slices are left out",)
    dicom.copy_with_values(files[2], PixelData=files[3].PixelData).save_as(
        tmp_path / "2 (1).dcm", enforce_file_format=True
    )
    with assert_user_error("same position and time but differ"):
        read_only_scan(tmp_path)


@pytest.mark.parametrize("one_file", [False, True])
def test_each_slice_has_its_own_rescale(tmp_path, one_file):
    files = dicom.make_slices(VOXELS, AFFINE, "CT", RescaleIntercept=-1024)
    slopes = np.array([1, 1, 0.25, 10, 1.5])
    for file, slope in zip(files, slopes, strict=True):
        file.RescaleSlope = slope
    dicom.write_files(tmp_path, [dicom.make_enhanced_file(files)] if one_file else files)
    assert_reads(tmp_path, VOXELS * slopes - 1024)


def test_monochrome1_is_inverted_once(tmp_path):
    stored = (4095 - VOXELS).astype(np.uint16)
    options = {
        "PhotometricInterpretation": "MONOCHROME1",
        "BitsStored": 12,
        "HighBit": 11,
        "PresentationLUTShape": "INVERSE",
    }
    dicom.write_files(tmp_path, dicom.make_slices(stored, AFFINE, **options))
    assert_reads(tmp_path)


@pytest.mark.parametrize("syntax", ["deflated", "big endian", "no preamble"])
def test_rarer_encodings(tmp_path, syntax):
    for number, file in enumerate(dicom.make_slices(VOXELS, AFFINE)):
        if syntax == "no preamble":
            del file.file_meta
            file.save_as(tmp_path / str(number), implicit_vr=True)
            continue
        file.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        if syntax == "big endian":
            file.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
            file.PixelData = VOXELS[:, :, number].T.astype(">i2").tobytes()
        pydicom.dcmwrite(tmp_path / str(number), file, enforce_file_format=True)
    assert_reads(tmp_path)


PROJECTION_TERMS = {
    "CT": ["CT_SOM5 MIP", "CSA MIP THIN", "MIN_IP", "MINIP"],
    "MR": ["MIP_SAG", "PJN", "COLLAPSE", "MAXIMUM", "PROJECTION IMAGE"],
}
GREY = (VOXELS[:, :, :3].T // 16).astype(np.uint8)


def make_region(**values):
    box = {"RegionLocationMinX0": 0, "RegionLocationMaxX1": 39, "RegionLocationMinY0": 4, "RegionLocationMaxY1": 35}
    units = {"PhysicalUnitsXDirection": 3, "PhysicalUnitsYDirection": 3, "PhysicalDeltaX": 0.01, "PhysicalDeltaY": 0.02}
    return dicom.make_dataset(**{"RegionSpatialFormat": 1, **box, **units, **values})


@pytest.mark.parametrize("colours", ["MONOCHROME2", "RGB", "YBR_FULL", "PALETTE COLOR"])
@pytest.mark.parametrize("frames", [1, 3])
def test_ultrasound_in_any_colours_with_its_regions_spacing(tmp_path, colours, frames):
    grey = GREY[:frames].squeeze()
    palette = {}
    stored = {
        "RGB": np.stack([grey] * 3, -1),
        "YBR_FULL": np.stack([grey, *[grey * 0 + 128] * 2], -1),
        "PALETTE COLOR": 255 - grey,
    }
    for colour in ("Red", "Green", "Blue") * (colours == "PALETTE COLOR"):
        palette[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 8]
        palette[f"{colour}PaletteColorLookupTableData"] = bytes(range(255, -1, -1))
    regions = [make_region(), make_region(RegionSpatialFormat=3, PhysicalDeltaX=5.0, RegionLocationMinY0=0)]
    dicom.write_files(
        tmp_path,
        [dicom.make_image(stored.get(colours, grey), "US", colours, SequenceOfUltrasoundRegions=regions, **palette)],
    )
    expected = grey.T[:, :, None].copy()
    expected[:, :4] = 0  # where the screen has the patient's name
    assert assert_reads(tmp_path, expected, np.diag([-0.1, -0.2, 1, 1])).measured


def test_real_ultrasound(real_data):
    if not (real_data / "ultrasound").exists():
        pytest.skip(f"{real_data} has no ultrasound/")
    palette, ybr = (read_series(scan) for scan in discover_directory(real_data / "ultrasound").scans)
    assert (palette.voxels.shape, ybr.voxels.shape) == ((800, 600, 1), (640, 480, 1))
    assert nib.affines.voxel_sizes(palette.affine)[0] == pytest.approx(0.2623, abs=1e-4)
    assert not ybr.measured
    assert "areas are in pixels" in ybr.notes[0]


def test_sizes_are_rejected_from_the_headers(tmp_path, monkeypatch):
    dicom.write_files(tmp_path / "wide", dicom.make_slices(VOXELS, AFFINE, Rows=60000, Columns=60000))
    dicom.write_files(tmp_path / "long", [dicom.make_image(GREY, "US", NumberOfFrames=10**9)])
    assert [("the limit is" in reason.reason) for reason in discover_directory(tmp_path).failed] == [True, True]
    (tmp_path / "zip").mkdir()
    with zipfile.ZipFile(tmp_path / "zip/bomb.zip", "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("zeros", bytes(10**6))
    monkeypatch.setattr("medseg_networks.io.dicom.files.MAX_MEMBER_BYTES", 10**5)
    assert "a file of 1,000,000 bytes; the limit is" in discover_directory(tmp_path / "zip").failed[0].reason


def test_with_the_pydicom_of_monai_label_dicom_is_rejected_clearly(tmp_path, monkeypatch):
    dicom.write_files(tmp_path, dicom.make_slices(VOXELS[:, :, :1], AFFINE))
    monkeypatch.delattr(pydicom, "pixels")
    assert "needs pydicom 3" in discover_directory(tmp_path).failed[0].reason


@pytest.mark.parametrize("encoding", ["US", "OW"])
def test_a_modality_lut_is_applied_to_signed_values(tmp_path, encoding):
    entries = (2 * np.arange(3001) + 24).astype("<u2")
    table = dicom.make_dataset(ModalityLUTType="US")
    table.add_new("LUTDescriptor", "SS", [len(entries), -500, 16])
    table.add_new("LUTData", encoding, entries.tolist() if encoding == "US" else entries.tobytes())
    dicom.write_files(tmp_path, dicom.make_slices(VOXELS - 600, AFFINE, "CT", ModalityLUTSequence=[table]))
    assert_reads(tmp_path, 2 * (VOXELS - 600).clip(-500, 2500) + 1024)


@pytest.mark.parametrize(
    ("modality", "attributes", "reason"),
    [
        ("CT", {"RescaleType": "MGML"}, "in MGML, not in Hounsfield"),
        ("CT", {"RescaleType": "mg/ml"}, "in MG/ML, not in Hounsfield"),
        ("CT", {"RescaleType": "Z_EFF"}, "in Z_EFF"),
        ("CT", {"RescaleType": "free text"}, "in another unit"),
        ("CT", {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]}, "derived map"),
        ("CT", {"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "Iodine no Water"}, "derived map"),
        ("CT", {"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "Cor MIP 10mm"}, "projection"),
        *(
            (modality, {"ImageType": ["DERIVED", "SECONDARY", "OTHER", term]}, "projection")
            for modality, terms in PROJECTION_TERMS.items()
            for term in terms
        ),
        ("CT", {"ImageType": ["ORIGINAL", "PRIMARY", "OTHER", "CT_SOM5 TOP"]}, "scout"),
        ("MR", {"ImageType": ["ORIGINAL", "PRIMARY", "P"]}, "phase"),
        ("CT", {"RescaleType": "HU", "ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"]}, None),
        ("CT", {"RescaleType": "US", "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "CT_SOM5 SPI"]}, None),
        ("CT", {"ImageType": ["ORIGINAL", "PRIMARY"], "SeriesDescription": "Thin slices for MIP"}, None),
        ("MR", {"RescaleType": "normalized"}, None),
    ],
)
def test_derived_series_are_skipped_in_each_vendors_spelling(tmp_path, modality, attributes, reason):
    dicom.write_files(tmp_path, dicom.make_stack([0, 5], modality, **attributes))
    inventory = discover_directory(tmp_path)
    assert len(inventory.scans) == (reason is None)
    assert [reason in skipped.reason for skipped in inventory.skipped] == [True] * (reason is not None)


def test_ultrasound_as_secondary_capture_is_read_unless_it_is_a_report(tmp_path):
    capture = dicom.make_image(GREY[0], "US", SOPClassUID=uid.SecondaryCaptureImageStorage, ConversionType="DV")
    report = dicom.copy_with_values(capture, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])
    dicom.write_files(tmp_path, [capture, report])
    assert assert_reads(tmp_path, GREY[0].T[..., None], np.diag([-1, -1, 1, 1])).is_2d_image


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.parametrize("length", [2**16 - 700, 2**16, 3 * 2**20])
def test_a_long_header_and_trailing_padding_are_read(tmp_path, syntax, length):
    files = dicom.make_slices(VOXELS, AFFINE)
    for file in files:
        file.file_meta.TransferSyntaxUID = syntax
    files[1].private_block(0x0019, "vendor", create=True).add_new(1, "OB", np.random.default_rng(0).bytes(length))
    files[2].DataSetTrailingPadding = bytes(length)
    dicom.write_files(tmp_path, files)
    assert_reads(tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_uids", [True, False])
def test_random_damage_to_a_header_gives_only_messages_that_name_nobody(tmp_path, has_uids):
    random = np.random.default_rng(0)
    attributes = {} if has_uids else {"SeriesInstanceUID": ""}
    paths = dicom.write_files(tmp_path, dicom.make_stack([0, 5, 10, 15], SliceThickness=5, **attributes))
    content = paths[1].read_bytes()
    messages = []
    for _ in range(60):
        damaged = bytearray(content)
        damaged[random.integers(132, len(content))] = random.integers(256)
        paths[1].write_bytes(damaged)
        inventory = discover_directory(tmp_path)
        messages += map(str, [*inventory.scans, *inventory.skipped, *inventory.failed])
        for scan in inventory.scans:
            try:
                read_series(scan)
            except MedsegError as error:
                messages.append(str(error))
    text = " ".join(messages).lower()
    assert "cannot be read" in text
    assert not [word for word in (*dicom.IDENTIFIERS, tmp_path.name, paths[1].name.lower()) if word in text]


@pytest.mark.parametrize(
    "attributes",
    [{"ImagePositionPatient": [0, 0, np.nan]}, {"ImageOrientationPatient": [0] * 6}, {"PixelSpacing": [np.inf, 1]}],
)
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_degenerate_geometry_fails_only_its_own_series(tmp_path, attributes):
    dicom.write_files(tmp_path / "valid", dicom.make_slices(VOXELS, AFFINE))
    dicom.write_files(
        tmp_path / "invalid", [dicom.copy_with_values(file, **attributes) for file in dicom.make_stack([0, 5, 10])]
    )
    inventory = discover_directory(tmp_path)
    assert [scan.shape for scan in inventory.scans] == [VOXELS.shape]
    assert inventory.failed
