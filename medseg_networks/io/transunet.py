"""Synapse as TransUNet's authors prepared it: a slice in each .npz file, or a volume in an .h5 file.

Each holds an "image", windowed from −125…275 HU to 0…1, and a "label". The geometry is lost. Slices run towards the
head, rows towards the patient's left and columns towards the back, and BTCV's usual spacing is assumed.
"""

import zlib
from collections.abc import Sequence
from math import prod
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import h5py
import numpy as np

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io.volume import Volume, check_image_size, check_size

SUFFIXES = (".npy.h5", ".h5", ".npz")
WINDOW = (-125.0, 275.0)
AFFINE = np.array([[0, -0.76, 0, 0], [0, 0, -0.76, 0], [3, 0, 0, 0], [0, 0, 0, 1.0]])
MAX_DEFLATE_RATIO = 1032


def _read_hdf5_array(path: Path, key: str) -> np.ndarray:
    with h5py.File(path, "r") as file:
        dataset = file[key]
        check_size(path, dataset.shape)
        if dataset.nbytes > MAX_DEFLATE_RATIO * path.stat().st_size:
            raise ValueError("it declares more data than it holds")
        return np.asarray(dataset, np.float32)


def _read_npz_array(path: Path, key: str) -> np.ndarray:
    with ZipFile(path) as archive, archive.open(f"{key}.npy") as member:
        is_first_version = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(member)
        check_image_size(path, shape)
        if dtype.kind not in "buif" or prod(shape) * dtype.itemsize > archive.getinfo(member.name).file_size:
            raise ValueError("it is not numeric, or declares more data than it holds")
        member.seek(0)
        return np.lib.format.read_array(member)[None].astype(np.float32, copy=False)


def _read_slices(path: Path, key: str) -> np.ndarray:
    try:
        return _read_hdf5_array(path, key) if path.suffix.lower() == ".h5" else _read_npz_array(path, key)
    except MedsegError:
        raise
    except (OSError, KeyError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise MedsegError(f"{path}: has no readable {key} array ({format_error(error)}); download it again") from error


def read_transunet(paths: Sequence[Path], key: str) -> Volume:
    """Read the "image", in HU, or the "label" of one case's files, as (slices, rows, columns)."""
    parts = [_read_slices(path, key) for path in paths]
    for path, part in zip(paths, parts, strict=True):
        if part.ndim != 3 or part.shape[1:] != parts[0].shape[1:]:
            raise MedsegError(f"{path}: its {key} is not of the shape that TransUNet's files have; download it again")
        if key == "image" and not -0.001 <= part.min() <= part.max() <= 1.001:
            raise MedsegError(f"{path}: is not windowed to 0…1, so it is not TransUNet's; give the original NIfTI scan")
    voxels = np.concatenate(parts)
    if key == "image":
        voxels *= WINDOW[1] - WINDOW[0]
        voxels += WINDOW[0]
    return Volume(voxels, AFFINE.copy(), paths[0], measured=False)
