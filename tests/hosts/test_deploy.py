"""The Deploy app on the real SDK and its runtime."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest

from medseg_networks import predict, segment
from medseg_networks.demo.phantoms import make_phantom
from tests import dicom
from tests.downloads import make_abdomen
from tests.helpers import make_oblique_affine, read_voxels, save_nifti

HEART = np.asarray(make_phantom(100)[0].dataobj)


@pytest.fixture
def deploy(medseg_in, offline, tmp_path):
    def run(bundle, study):
        command = [medseg_in("deploy"), "deploy", bundle, study, "--output", tmp_path / "deployed"]
        command += ["--check-domain", "False"]  # The scans are generated.
        return subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True, timeout=300)

    return run


@pytest.fixture
def study(tmp_path):
    """A CT, a scout and a cine, oblique and with pixels that are not square, in a directory named for the patient."""
    ct = np.pad(make_abdomen(1)[0], ((9, 20), (9, 9), (0, 0)), constant_values=-1000)
    dicom.write_files(tmp_path / "Zelda/ct", dicom.make_slices(ct, make_oblique_affine((3, 3.5, 5), (10, 5)), "CT"))
    dicom.write_files(
        tmp_path / "Zelda/scout",
        dicom.make_slices(ct[..., :1], np.eye(4), "CT", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
    )
    dicom.write_files(
        tmp_path / "Zelda/cine",
        dicom.make_cine(np.stack([HEART, HEART[::-1]], -1), make_oblique_affine((2, 2.4, 10)), False),
    )
    return tmp_path / "Zelda"


def read_seg_frames(path):
    seg = pydicom.dcmread(path)
    labels = {item.SegmentNumber: item.SegmentLabel for item in seg.SegmentSequence}
    return {
        (
            labels[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber],
            groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID,
        ): pixels.tobytes()
        for groups, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True)
        if pixels.any()
    }


@pytest.mark.parametrize("name", ["rlunet_synapse", "rlunet_acdc", "custom"])
def test_the_seg_is_that_of_medseg_predict(deploy, study, custom_bundle, tmp_path, name):
    bundle = shutil.copytree(custom_bundle, tmp_path / "hearts") if name == "custom" else name
    if name == "custom":
        (bundle / "models/model.ts").write_text("stale")
    result = deploy(bundle, study)
    assert result.returncode == 0, result.stderr
    assert "it is a scout" in result.stderr
    assert not any(telltale in (result.stdout + result.stderr).lower() for telltale in dicom.IDENTIFIERS)
    (record,) = predict(bundle, study, tmp_path / "predicted", output_format="dicom-seg", check_domain=False)
    assert sorted(file.name for file in (tmp_path / "deployed").iterdir()) == record["outputs"]
    for file in record["outputs"]:
        assert read_seg_frames(tmp_path / "deployed" / file) == read_seg_frames(tmp_path / "predicted" / file) != {}


def test_a_gap_a_wrong_scan_and_a_wrong_bundle_fail_and_write_nothing(deploy, study, tmp_path):
    sorted((study / "ct").iterdir())[1].unlink()
    dicom.write_files(tmp_path / "flat", dicom.make_slices(0 * HEART, make_oblique_affine()))
    for bundle, directory, message in [
        ("rlunet_synapse", study, "export the missing slices"),
        ("rlunet_acdc", tmp_path / "flat", "every voxel has the same value"),
        ("rlunet_brats", study, "does not take a single DICOM series"),
    ]:
        result = deploy(bundle, directory)
        assert (result.returncode, message in result.stderr.splitlines()[-1]) == (1, True), result.stderr
    assert not list(tmp_path.glob("deployed/*"))


def test_a_bundle_runs_in_the_sdks_own_bundle_operator(trained, medseg_in, offline, tmp_path):
    scan = save_nifti(tmp_path / "scan.nii", HEART, make_oblique_affine((2, 2.2, 10)))
    programs = medseg_in("deploy").parent
    (cuda_libraries,) = programs.parent.glob("lib/*/site-packages/nvidia/cu13/lib")
    script = Path(__file__).with_name("stock_deploy_app.py")
    command = [programs / "python", script, trained, scan, tmp_path / "mask.nii"]
    variables = offline | {"LD_LIBRARY_PATH": str(cuda_libraries)}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    np.testing.assert_array_equal(read_voxels(tmp_path / "mask.nii"), segment(trained, scan).mask)
