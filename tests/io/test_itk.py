import gzip
import zlib

import numpy as np
import pytest
import SimpleITK

from medseg_networks.io.formats import compute_content_digest, read_scan
from medseg_networks.io.masks import write_mask
from medseg_networks.io.payload import count_payload_bytes
from tests.helpers import assert_user_error, make_oblique_affine, save_nifti

VOXELS = np.arange(60, dtype="<i2").reshape(5, 4, 3)
NRRD = "NRRD0004\ntype: short\ndimension: 3\nsizes: 5 4 3\nendian: little\nencoding: raw\n"
METAIMAGE = "NDims = 3\nDimSize = 5 4 3\nElementType = MET_SHORT\n"
LPS = "space: left-posterior-superior\n"


def write_volume(directory, fields):
    """Write a NRRD file, or a MetaImage file if the `fields` have its syntax."""
    is_metaimage = " = " in fields
    header = f"{METAIMAGE}{fields}ElementDataFile = LOCAL\n" if is_metaimage else f"{NRRD}{fields}\n"
    path = directory / ("a.mha" if is_metaimage else "a.nrrd")
    path.write_bytes(header.encode() + VOXELS.tobytes("F"))
    return path


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr", "a.mha", "a.nrrd"])
def test_attached_and_detached_data_read_alike(tmp_path, name, is_compressed):
    source = save_nifti(tmp_path / "source.nii", VOXELS, make_oblique_affine())
    SimpleITK.WriteImage(SimpleITK.ReadImage(source), tmp_path / name, is_compressed)
    volume = read_scan(tmp_path / name)
    np.testing.assert_array_equal(volume.voxels, VOXELS)
    np.testing.assert_allclose(volume.affine, make_oblique_affine(), atol=1e-4)
    assert (volume.oriented, volume.measured, volume.notes) == (True, True, ())


@pytest.mark.parametrize("data_file", ["LIST\nz0.raw\nz1.raw\nz2.raw", "z%d.raw 0 2 1"])
def test_the_data_files_of_a_header_are_read_hashed_and_required(tmp_path, data_file):
    (path := tmp_path / "a.mhd").write_text(f"{METAIMAGE}ElementDataFile = {data_file}\n")
    for index in range(3):
        (tmp_path / f"z{index}.raw").write_bytes(VOXELS[..., index].tobytes("F"))
    np.testing.assert_array_equal(read_scan(path).voxels, VOXELS)
    digest = compute_content_digest(path)
    (tmp_path / "z1.raw").write_bytes(bytes(38))
    assert compute_content_digest(path) != digest
    with assert_user_error("truncated"):
        read_scan(path)
    (tmp_path / "z1.raw").unlink()
    with assert_user_error("data file that its header names is missing"):
        read_scan(path)


@pytest.mark.parametrize(("unit", "scale"), [("cm", 0.1), ("m", 0.001), ("microns", 1000), ("µm", 1000), ("mm", 1)])
def test_nrrd_units_become_millimetres_in_the_scan_and_its_mask(tmp_path, unit, scale):
    directions = f"space directions: ({2 * scale},0,0) (0,{3 * scale},0) (0,0,{5 * scale})\n"
    units = f'space origin: ({10 * scale},0,0)\nspace units: "{unit}" "{unit}" "{unit}"\n'
    path = write_volume(tmp_path, LPS + directions + units)
    write_mask(tmp_path / "mask.nii.gz", VOXELS.astype(np.uint8), path)
    for file in (path, tmp_path / "mask.nii.gz"):
        np.testing.assert_allclose(read_scan(file).affine[:3], [[-2, 0, 0, -10], [0, -3, 0, 0], [0, 0, 5, 0]])


def test_an_unknown_unit_is_rejected(tmp_path):
    with assert_user_error("no known unit"):
        read_scan(write_volume(tmp_path, 'spacings: 1 1 1\nunits: "ell" "ell" "ell"\n'))


@pytest.mark.parametrize(
    ("fields", "measured", "oriented"),
    [
        ("", False, False),
        (LPS, False, False),
        ("spacings: 2 3 5\n", True, False),
        ("space dimension: 3\nspace directions: (2,0,0) (0,3,0) (0,0,5)\n", True, False),
        ("space: RAS\nspace directions: (2,0,0) (0,3,0) (0,0,5)\n", True, True),
        ("BinaryData = True\n", False, False),
        ("ElementSpacing = 2 3 5\n", True, False),
        ("ElementSpacing = 2 3 5\nTransformMatrix = 1 0 0 0 1 0 0 0 1\n", True, True),
    ],
)
def test_absent_geometry_is_reported(tmp_path, fields, measured, oriented):
    volume = read_scan(write_volume(tmp_path, fields))
    assert (volume.measured, volume.oriented) == (measured, oriented)
    assert ["no spacing" in note for note in volume.notes] == [True] * (not measured)


@pytest.mark.parametrize("seed", range(6))
def test_the_inflated_size_of_any_stream_is_counted_exactly(tmp_path, seed):
    random = np.random.default_rng(seed)
    parts = [random.integers(1 + 50 * seed, size=random.integers(3 * 2**20), dtype="u1").tobytes() for _ in range(3)]
    content = b"".join(gzip.compress(part, 1) for part in parts) if seed % 2 else zlib.compress(b"".join(parts), 1)
    (tmp_path / "data").write_bytes(b"header" + content + bytes(seed))
    assert count_payload_bytes(tmp_path / "data", 6, True, 2**30) == sum(map(len, parts))
