"""Distances between the surfaces of two masks, in 2D or 3D.

A mask is boolean, is not empty, and has a margin of background. `axes` has a row for each of its axes: one voxel's step
in space. `ignored` marks voxels that are False in both masks because their label is unknown; a boundary with those is
not a surface. Only surface points are processed, so the time does not grow with the volume as a distance map's does.
"""

from functools import cache
from itertools import combinations
from math import nan

import numpy as np
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

ROUNDING = 1e-4  # A header holds float32, which must not decide whether a whole number of voxels is within tolerance.


def _slice_axis(axis: int, extent: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, extent)


def _find_border(mask: np.ndarray, ignored: np.ndarray | None) -> np.ndarray:
    """Return the voxels of `mask` that have a face on the background."""
    not_background = mask if ignored is None else mask | ignored
    interior = mask.copy(order="K")
    for axis in range(mask.ndim):
        lower = _slice_axis(axis, slice(-1))
        upper = _slice_axis(axis, slice(1, None))
        interior[lower] &= not_background[upper]
        interior[upper] &= not_background[lower]
    return mask ^ interior


def _compute_distances(
    points: np.ndarray, targets: np.ndarray, axes: np.ndarray, max_distance: float = np.inf
) -> np.ndarray:
    """Return the distance from each voxel of `points` to the nearest of `targets`; beyond `max_distance`, infinity."""
    indices = np.nonzero(points)
    is_off_target = ~targets[indices]
    tree = KDTree(np.argwhere(targets) @ axes, balanced_tree=False, compact_nodes=False)
    distances = np.zeros(len(is_off_target))
    positions = np.column_stack(indices)[is_off_target] @ axes
    distances[is_off_target] = tree.query(positions, distance_upper_bound=max_distance)[0]
    return distances


def compute_hd95(first: np.ndarray, second: np.ndarray, axes: np.ndarray, ignored: np.ndarray | None = None) -> float:
    """Return the 95th percentile of the distances between border voxels, both directions pooled, as MedPy does.

    The result is NaN if `ignored` leaves a mask without a border.
    """
    borders = [_find_border(mask, ignored) for mask in (first, second)]
    if not all(border.any() for border in borders):
        return nan
    distances = [_compute_distances(points, targets, axes) for points, targets in (borders, borders[::-1])]
    return float(np.percentile(np.concatenate(distances), 95))


def _compute_cell_codes(mask: np.ndarray) -> np.ndarray:
    """Return, for each corner between voxels, the bits of the 4 or 8 voxels around it."""
    codes = mask.view(np.uint8)
    for step, axis in enumerate(reversed(range(mask.ndim))):
        codes = codes[_slice_axis(axis, slice(-1))] * np.uint8(2**2**step) + codes[_slice_axis(axis, slice(1, None))]
    return codes


@cache
def _build_triangle_table() -> np.ndarray:
    """Return two edges of each marching-cubes triangle for each cell code, as (256, triangles, 2, 3)."""
    edges = np.zeros((256, 5, 2, 3))
    for code in range(1, 255):
        cell = np.unpackbits(np.uint8(code)).reshape(2, 2, 2)
        corners, faces, *_ = marching_cubes(cell if cell.sum() <= 4 else 1 - cell, 0.5, method="lorensen")
        edges[code, : len(faces)] = corners[faces[:, 1:]] - corners[faces[:, :1]]
    return edges


def _compute_cell_areas(axes: np.ndarray) -> np.ndarray:
    """Return the area, or in 2D the length, of the surface within a cell for each cell code."""
    if len(axes) == 3:
        edges = _build_triangle_table() @ axes
        return np.linalg.norm(np.cross(edges[:, :, 0], edges[:, :, 1]), axis=2).sum(1) / 2
    height, width = np.linalg.norm(axes, axis=1)
    diagonal = np.hypot(height, width)
    lengths = np.full(16, diagonal / 2)  # With one or three corners inside, the contour cuts off one corner.
    for code in map(sum, combinations((8, 4, 2, 1), 2)):
        lengths[code] = width if code in (12, 3) else height if code in (10, 5) else diagonal
    return lengths


def compute_surface_dice(
    first: np.ndarray, second: np.ndarray, axes: np.ndarray, tolerance: float, ignored: np.ndarray | None = None
) -> float:
    """Return the fraction of both surfaces' area within `tolerance` of the other, as Nikolov et al. define it.

    The result is NaN if `ignored` leaves neither mask a surface.
    """
    cell_areas = _compute_cell_areas(axes)
    codes = [_compute_cell_codes(mask) for mask in (first, second)]
    surfaces = [(code != 0) & (code != len(cell_areas) - 1) for code in codes]
    if ignored is not None:
        is_known = _compute_cell_codes(ignored) == 0
        surfaces = [surface & is_known for surface in surfaces]
    matched_area = 0.0
    total_area = 0.0
    for code, surface, opposite in zip(codes, surfaces, surfaces[::-1], strict=True):
        areas = cell_areas[code[surface]]
        matched_area += areas[np.isfinite(_compute_distances(surface, opposite, axes, tolerance + ROUNDING))].sum()
        total_area += areas.sum()
    return float(matched_area / total_area) if total_area else nan
