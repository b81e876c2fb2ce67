"""Scans, and readers of an output directory, for the tests of results."""

import csv

import numpy as np

from medseg_networks.demo.phantoms import make_phantom
from medseg_networks.results.store import ResultStore, write_json
from tests.helpers import save_nifti

SCAN, _ = make_phantom(100)
VOXELS = np.asanyarray(SCAN.dataobj)
ORGANS = ("aorta", "gallbladder", "left kidney", "right kidney", "liver", "pancreas", "spleen", "stomach")


def save_phantom(path, seed=100):
    scan, _ = make_phantom(seed)
    return save_nifti(path, np.asanyarray(scan.dataobj), scan.affine)


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def read_statuses(directory):
    return {row["case"]: row["status"] for row in read_rows(directory / "cases.csv")}


def list_masks(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*_seg.nii.gz"))


def write_record(directory, name, sizes, **entries):
    """Store a segmented case without running a network. It has no mask."""
    record = {
        "case": name,
        "id": name.replace("/", "-"),
        "bundle": "organs",
        "bundle_version": "1.0",
        "weights_sha256": "0",
        "input": {"files": [f"/cohort/{name}.nii"]},
        "grid": "512×512×150 voxels of 0.8×0.8×3 mm from [0, 0, 0]",
        "frames": 1,
        "heartbeat": False,
        "sizes": sizes,
        "outputs": [],
        **entries,
    }
    store = ResultStore(directory)
    store.write_record(record)
    write_json(store.get_part_path(name), {})
    return record


def make_size(structure, volume_ml, frame=1, **entries):
    return {"frame": frame, "structure": structure, "voxels": 1, "volume_ml": volume_ml, "status": "ok", **entries}
