"""Chunks of slices and small scans run side by side on a CPU, with the results of a single thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from medseg_networks import Predictor, SliceWindowInferer, predict
from medseg_networks.inference.predictor import BasePredictor
from tests.helpers import assert_user_error, make_volume, read_voxels
from tests.inference.test_inferer import SPACE, classify_by_value
from tests.results.helpers import save_phantom


@pytest.fixture(autouse=True)
def _use_two_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    restored_counts = torch.get_num_threads(), ThreadPoolExecutor().submit(torch.get_num_threads).result()
    torch.set_num_threads(previous_count)
    assert restored_counts == (2, 2)


def test_two_chunks_run_at_once_with_one_thread_each():
    barrier = threading.Barrier(2, timeout=60)
    thread_counts = []

    def wait_for_other_chunk(windows):
        barrier.wait()
        thread_counts.append(torch.get_num_threads())
        return classify_by_value(windows)

    scan = torch.randint(4, (1, 1, 12, 16, 16), dtype=torch.uint8)
    assert torch.equal(SliceWindowInferer(SPACE, (16, 16), batch_size=2)(make_volume(scan), wait_for_other_chunk), scan)
    assert thread_counts == [1] * 6


def test_an_error_in_a_worker_reaches_the_caller():
    inferer = SliceWindowInferer(SPACE, (16, 16), batch_size=2)
    with assert_user_error("not finite"):
        inferer(make_volume(torch.ones(1, 1, 12, 16, 16)), lambda windows: windows * torch.nan)


def test_small_scans_run_side_by_side_and_get_the_results_of_one_thread(trained, tmp_path, monkeypatch):
    paths = [save_phantom(tmp_path / f"in/{index}.nii.gz", seed=index) for index in range(4)]
    torch.set_num_threads(1)
    expected = list(map(Predictor(trained), paths))
    torch.set_num_threads(2)
    barrier = threading.Barrier(2, timeout=60)
    infer = BasePredictor.infer

    def wait_for_other_scan(*arguments):
        barrier.wait()
        return infer(*arguments)

    monkeypatch.setattr(BasePredictor, "infer", wait_for_other_scan)
    records = predict(trained, paths, tmp_path / "out")
    for record, segmentation in zip(records, expected, strict=True):
        np.testing.assert_array_equal(read_voxels(tmp_path / "out" / record["outputs"][0]), segmentation.mask)
        assert record["domain_distance"] == segmentation.domain_distance
