"""Shared data and assertions of the DICOM tests."""

import numpy as np

from medseg_networks.io.dicom.discovery import discover_series
from medseg_networks.io.dicom.pixels import read_series
from medseg_networks.io.formats import iter_files
from tests.helpers import make_oblique_affine

VOXELS = np.random.default_rng(0).integers(0, 4000, (40, 36, 5), dtype=np.int16)
CINE_VOXELS = np.stack([VOXELS, VOXELS // 2, VOXELS // 3], 3)
AFFINE = make_oblique_affine((0.8, 1.1, 4.0))


def discover_directory(directory, modality=None, **options):
    return discover_series(iter_files(directory), modality, roots=[directory], **options)


def read_only_scan(directory):
    inventory = discover_directory(directory)
    assert (len(inventory.scans), inventory.failed) == (1, []), inventory
    return read_series(inventory.scans[0])


def assert_reads(directory, voxels=VOXELS, affine=AFFINE):
    volume = read_only_scan(directory)
    np.testing.assert_allclose(volume.voxels, voxels, atol=1e-3)
    np.testing.assert_allclose(volume.affine, affine, atol=1e-5)
    return volume
