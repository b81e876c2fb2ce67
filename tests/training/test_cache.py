import os
import shutil
import time

import numpy as np
import psutil
import pytest
import torch
from monai.transforms import Compose, RandFlipd

from medseg_networks import LoadImageVolumed, ModelSpace, SlicesFirstd, ToModelSpaced, VolumeCache
from medseg_networks.utils.cache_store import CacheLease, evict_entries
from tests.helpers import assert_user_error, parse_configs, run_cli, run_python, save_nifti

KEYS = ("image", "label")


def build_cache(directory, case, spacing=1.5, **options):
    space = ModelSpace(spacing, (0, 100), percentiles=False)
    return VolumeCache(
        [case],
        Compose([LoadImageVolumed(KEYS), SlicesFirstd(KEYS, "axial"), ToModelSpaced(space)]),
        directory,
        **options,
    )


@pytest.fixture
def case(tmp_path):
    return {key: save_nifti(tmp_path / f"{key}.nii", np.full((8, 8, 2), 2, np.uint8)) for key in KEYS}


def test_a_case_is_prepared_once_in_any_directory(tmp_path, case, monkeypatch):
    first = build_cache(tmp_path / "cache", case)[0]
    (tmp_path / "moved").mkdir()
    moved = {key: shutil.move(path, tmp_path / "moved") for key, path in case.items()}
    monkeypatch.setattr("medseg_networks.transforms.loading.read_scan", None)
    assert torch.equal(build_cache(tmp_path / "cache", moved)[0]["image"], first["image"])


def test_new_contents_or_settings_are_prepared_again(tmp_path, case):
    assert build_cache(tmp_path / "cache", case)[0]["label"].max() == 2
    save_nifti(case["label"], np.ones((8, 8, 2), np.uint8))
    assert build_cache(tmp_path / "cache", case)[0]["label"].max() == 1
    assert build_cache(tmp_path / "cache", case, spacing=3.0)[0]["label"].shape == (2, 1, 4, 4)


def test_entries_are_private_and_mapped_rather_than_read(tmp_path, case):
    entry = build_cache(tmp_path / "cache", case)[0]
    (file,) = (tmp_path / "cache").glob("*.pt")
    assert file.parent.stat().st_mode & 0o077 == 0
    assert entry["image"].shape == (2, 1, 8, 8)
    assert str(file) not in [opened.path for opened in psutil.Process().open_files()]
    if psutil.LINUX:
        assert str(file) in [mapped.path for mapped in psutil.Process().memory_maps()]


@pytest.mark.slow
def test_another_process_finds_the_same_entries(tmp_path, untrained, phantoms):
    options = {"dataset_dir": str(phantoms), "cache_dir": str(tmp_path / "cache")}
    parse_configs(untrained, "train", **options).get_parsed_content("train#dataset").prepare()
    result = run_python(
        *("-m", "monai.bundle", "run", "fill", "--config_file", untrained / "configs/train.json"),
        *("--fill", "$@train#dataset.prepare()", *(f"--{key}={value}" for key, value in options.items())),
    )
    assert result.returncode == 0, result.stderr
    assert len(list((tmp_path / "cache").glob("*.pt"))) == 3


def test_a_random_transform_is_not_frozen_into_the_cache():
    with assert_user_error("RandFlipd is random"):
        VolumeCache([], Compose([RandFlipd("image")]))


def test_a_cases_names_are_never_taken_for_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache = VolumeCache([], Compose([]), tmp_path / "cache")
    case = dict.fromkeys(("case", "patient", "group", "series"), ".")
    before = cache._compute_entry_name(case)
    (tmp_path / "new.txt").touch()
    assert cache._compute_entry_name(case) == before


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_truncated_entry_is_prepared_again(tmp_path, case, fraction):
    expected = build_cache(tmp_path / "cache", case)[0]["image"].clone()
    (path,) = (tmp_path / "cache").glob("*.pt")
    os.truncate(path, int(fraction * path.stat().st_size))
    assert torch.equal(build_cache(tmp_path / "cache", case)[0]["image"], expected)


def write_entry(directory, digit, idle_days):
    directory.mkdir(exist_ok=True)
    path = directory / f"{digit * 64}.pt"
    path.write_bytes(bytes(100_000))
    os.utime(path, (0, time.time() - idle_days * 24 * 3600))
    return path


def test_least_recently_used_entries_are_evicted(tmp_path, case):
    directory = tmp_path / "cache"
    build_cache(directory, case)[0]
    (reused,) = directory.glob("*.pt")
    os.utime(reused, (0, time.time() - 9 * 24 * 3600))
    older, newer = (write_entry(directory, digit, days) for digit, days in (("a", 2), ("b", 1)))
    build_cache(directory, case, max_gb=150_000 / 1e9)[0]
    assert [path.exists() for path in (reused, older, newer)] == [True, False, True]


def test_idle_entries_expire_below_the_size_limit(tmp_path):
    expired, recent = (write_entry(tmp_path, digit, days) for digit, days in (("a", 31), ("b", 29)))
    evict_entries(tmp_path)
    assert (expired.exists(), recent.exists()) == (False, True)


def test_entries_above_the_limit_last_only_while_in_use(tmp_path, case):
    cache = build_cache(tmp_path / "cache", case, max_gb=0)
    cache.prepare()
    build_cache(tmp_path / "cache", case, spacing=3.0, max_gb=0).prepare()
    assert len(list((tmp_path / "cache").glob("*.pt"))) == 1
    del cache
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_cache_command_clears_only_unused_entries(tmp_path):
    leased, abandoned = (write_entry(tmp_path, digit, 0) for digit in "ab")
    (tmp_path / "model.pt").write_text("not an entry")
    active_lease, expired_lease = (CacheLease(tmp_path) for _ in range(2))
    active_lease.add_entry(leased)
    expired_lease.add_entry(abandoned)
    expired_lease._lock.release()  # as when its process is killed
    assert "2 entries, 0.2 MB; 1 in use" in run_cli("cache", "--directory", tmp_path).stdout
    assert "deleted 1 entries, 0.1 MB" in run_cli("cache", "--directory", tmp_path, "--clear").stdout
    assert {path.name for path in tmp_path.glob("*.pt")} == {leased.name, "model.pt"}
