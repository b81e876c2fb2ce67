"""Cohorts on a Dask scheduler and worker processes on 127.0.0.1."""

import json
import os
import signal
from pathlib import Path
from unittest.mock import patch

import dask
import numpy as np
import pytest
from distributed import LocalCluster

from medseg_networks import predict
from medseg_networks.bundle.cluster import LOCAL_DASK_CONFIG
from tests import dicom
from tests.helpers import assert_user_error, read_voxels, run_cli
from tests.results.helpers import SCAN, VOXELS, list_masks, read_rows, read_statuses, save_phantom


def kill_worker(sample):
    """A last postprocessing step. It kills its process for a scan that has a `.kill-once` or `.kill` file."""
    scan = Path(sample["image"].meta["filename_or_obj"])
    if scan.with_suffix(".kill-once").exists() or scan.with_suffix(".kill").exists():
        scan.with_suffix(".kill-once").unlink(missing_ok=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


@pytest.fixture
def cohort(tmp_path):
    for seed in range(6):
        save_phantom(tmp_path / f"cohort/{seed}.nii", seed)
    return tmp_path / "cohort"


@pytest.mark.slow
def test_local_workers_give_the_masks_of_one_process(trained, cohort, tmp_path):
    dicom.write_files(tmp_path / "export", dicom.make_slices(VOXELS, SCAN.affine))
    predict(trained, [cohort, tmp_path / "export"], tmp_path / "expected")
    (cohort / "6.nii").touch()
    environment = dict(os.environ)
    result = run_cli("predict", trained, "cohort", "export", "--output", "out", "--workers", 2, cwd=tmp_path)
    assert result.stderr.endswith("medseg: 1 of 8 scans were rejected, for the reasons above\n")
    assert dict(os.environ) == environment
    assert list_masks(tmp_path / "out") == list_masks(tmp_path / "expected")
    for name in list_masks(tmp_path / "out"):
        np.testing.assert_array_equal(read_voxels(tmp_path / "out" / name), read_voxels(tmp_path / "expected" / name))
    assert len(read_rows(tmp_path / "out/volumes.csv")) == 21
    record = json.loads((tmp_path / "out/0_seg.json").read_text())
    assert predict(trained, cohort / "0.nii", tmp_path / "out") == [record]


@pytest.mark.slow
def test_killed_workers_lose_no_case_and_a_rerun_resumes(trained, cohort, tmp_path):
    steps = json.loads((trained / "configs/inference.json").read_text())["postprocessing"]["transforms"]
    overlay = tmp_path / "overlay.json"
    killer = {"_target_": f"{__name__}.kill_worker", "_mode_": "callable"}
    overlay.write_text(json.dumps({"postprocessing#transforms": [*steps, killer]}))
    (cohort / "1.kill-once").touch()
    (cohort / "4.kill").touch()
    output = tmp_path / "out"
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        patch.dict(os.environ),
        dask.config.set(LOCAL_DASK_CONFIG),
        LocalCluster(n_workers=2, threads_per_worker=2, **addresses) as cluster,
    ):
        with assert_user_error("1 of 6 scans were rejected"):
            predict(trained, cohort, output, overlay, scheduler=cluster.scheduler_address)
        assert not (cohort / "1.kill-once").exists()
        assert read_statuses(output) == dict.fromkeys("01235", "segmented") | {"4": "rejected"}
        assert "its worker died" in read_rows(output / "cases.csv")[4]["reason"]
        earlier = [json.loads(path.read_text()) for path in sorted(output.glob("*_seg.json"))]
        (cohort / "4.kill").unlink()
        records = predict(trained, cohort, output, overlay, scheduler=cluster.scheduler_address)
    assert records[:4] + records[5:] == earlier
    assert read_statuses(output) == dict.fromkeys("012345", "segmented")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--workers", "0"], "workers must be an integer of at least 1, got 0"),
        (["--workers", "2", "--scheduler", "tcp://127.0.0.1:1"], "give only one of them"),
    ],
)
def test_invalid_cluster_options_are_rejected(trained, tmp_path, arguments, expected):
    result = run_cli("predict", trained, tmp_path, "--output", tmp_path / "out", *arguments)
    assert result.returncode == 1
    assert expected in result.stderr
