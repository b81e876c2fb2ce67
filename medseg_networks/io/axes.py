"""Choosing the axis to slice along, and an in-plane order that does not depend on how a volume was stored."""

from itertools import permutations

import numpy as np
from nibabel.affines import voxel_sizes

from medseg_networks.errors import check_choice

WORLD_PLANES = ("sagittal", "coronal", "axial")
ANISOTROPY_RATIO = 1.2


def compute_slice_orientation(affine: np.ndarray, shape: tuple[int, ...], plane: str) -> np.ndarray:
    """Return the nibabel orientation that makes a volume (slices, rows, columns), by flips and transposition.

    `plane` is "axial", "coronal", "sagittal" or "acquired". Each axis ends up running towards the right, anterior
    or superior, whichever it is nearest to.
    """
    check_choice("plane", plane, ("acquired", *WORLD_PLANES))
    spacing = voxel_sizes(affine)
    directions = np.round(affine[:3, :3] / spacing, 4).T
    # An axis at exactly 45° is as near to one world axis as to another. Break such ties by the directions alone.
    unsigned = [row * np.sign(row[np.flatnonzero(row)[0]]) for row in directions]
    ranked = sorted(range(3), key=lambda axis: tuple(unsigned[axis]))
    nearest_axes = max(permutations(ranked), key=lambda axes: np.abs(directions[axes, range(3)]).sum().round(4))

    slice_axis = (
        _find_acquired_axis(spacing, np.array(shape))
        if plane == "acquired"
        else nearest_axes[WORLD_PLANES.index(plane)]
    )
    if slice_axis is None:
        slice_axis = nearest_axes[2]
    orientation = np.empty((3, 2))
    for index, axis in enumerate([slice_axis, *(axis for axis in nearest_axes if axis != slice_axis)]):
        sign = np.sign(directions[axis, nearest_axes.index(axis)]) or np.sign(directions[axis] @ unsigned[axis])
        orientation[axis] = index, sign
    return orientation


def _find_acquired_axis(spacing: np.ndarray, shape: np.ndarray) -> int | None:
    """Return an axis of one voxel, else the clearly coarsest one, else the clearly shortest one."""
    for measure in ((shape == 1).astype(float), spacing, 1 / shape):
        _, second, first = np.sort(measure)
        if first > ANISOTROPY_RATIO * second:
            return int(measure.argmax())
    return None
