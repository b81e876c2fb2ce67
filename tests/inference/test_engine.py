"""The engine's threads, and what it does when a case or the process fails."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from medseg_networks import LoadImageVolumed, MedsegError, SaveImageMaskd, SliceWindowInferer, predict
from medseg_networks.inference.predictor import BasePredictor
from tests.helpers import assert_user_error, read_voxels, save_nifti
from tests.results.helpers import VOXELS, read_rows, read_statuses, save_phantom


@pytest.fixture
def scans(tmp_path):
    for name in "abc":
        save_phantom(tmp_path / f"in/{name}.nii.gz")
    return tmp_path / "in"


def test_reading_and_writing_overlap_the_network(trained, scans, tmp_path, monkeypatch):
    """While the network has the second case, the third is being read and the first written."""
    barrier = threading.Barrier(3, timeout=60)

    def wait_in_call(owner, method, call_index):
        original = getattr(owner, method)
        indices = iter(range(3))

        def call_method(*arguments):
            if next(indices) == call_index:
                barrier.wait()
            return original(*arguments)

        monkeypatch.setattr(owner, method, call_method)

    wait_in_call(LoadImageVolumed, "__call__", 2)
    wait_in_call(BasePredictor, "infer", 1)
    wait_in_call(SaveImageMaskd, "__call__", 0)
    assert len(predict(trained, scans, tmp_path)) == 3


def test_unexpected_exception_ends_only_its_case(trained, scans, tmp_path, monkeypatch):
    load = LoadImageVolumed.__call__
    monkeypatch.setattr(
        LoadImageVolumed, "__call__", lambda self, data: 1 / 0 if data["case"] == "a" else load(self, data)
    )
    with assert_user_error("1 of 3 scans"):
        predict(trained, scans, tmp_path)
    assert read_statuses(tmp_path) == {"a": "rejected", "b": "segmented", "c": "segmented"}
    assert read_rows(tmp_path / "cases.csv")[0]["reason"].startswith("failed with ZeroDivisionError")


def test_scan_that_the_inferer_rejects_is_listed_with_its_geometry(trained, tmp_path, monkeypatch):
    def reject_scan(*_):
        raise MedsegError("a: shows other anatomy")

    monkeypatch.setattr(BasePredictor, "infer", reject_scan)
    with assert_user_error("1 of 1 scans"):
        predict(trained, save_nifti(tmp_path / "a.nii", VOXELS[:60, :70], np.diag([2, 2.5, 10, 1])), tmp_path)
    (row,) = read_rows(tmp_path / "cases.csv")
    assert (row["reason"], row["shape"], row["spacing_mm"]) == ("shows other anatomy", "60x70x8", "2x2.5x10")


def test_dicom_output_of_a_nifti_scan_is_rejected_before_inference(trained, scans, tmp_path, monkeypatch):
    predict(trained, scans / "a.nii.gz", tmp_path)
    monkeypatch.setattr(SliceWindowInferer, "__call__", lambda *_: pytest.fail("segmented"))
    with assert_user_error("3 of 3 scans"):
        predict(trained, scans, tmp_path, output_format="rtstruct")
    assert list(read_statuses(tmp_path).values()) == ["segmented", "rejected", "rejected"]


@pytest.mark.slow
def test_kill_leaves_whole_files_and_the_next_run_finishes(trained, tmp_path):
    for number in range(20):
        save_phantom(tmp_path / f"in/{number}.nii")
    output = tmp_path / "out"
    command = [Path(sys.executable).with_name("medseg"), "predict", trained, tmp_path / "in", "--output", output]
    process = subprocess.Popen(command)
    while process.poll() is None and not (output / "3_seg.nii.gz").exists():
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -9
    assert all(read_voxels(file).any() for file in output.glob("[!.]*.gz"))
    earlier = [json.loads(file.read_text()) for file in output.glob("[0-2]_seg.json")]
    assert not (output / "19_seg.json").exists()
    records = predict(trained, tmp_path / "in", output)
    assert len(earlier) == 3
    assert all(record in records for record in earlier)
    assert len(read_rows(output / "volumes.csv")) == 60
