"""Voxels with their geometry, whatever file they came from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import apply_orientation, inv_ornt_aff, ornt_transform

from medseg_networks.errors import MedsegError
from medseg_networks.io.axes import compute_slice_orientation

MAX_VOXELS = 2**30
MAX_IMAGE_PIXELS = 2**26
GRID_TOLERANCE_VOXELS = 0.1
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
ANY_ORIENTATION = "any"
UNKNOWN_SPACING_NOTE = "its header has no spacing, so voxels of 1 mm are assumed and sizes are counted in voxels"
AXIS_DIRECTIONS = dict(zip("RASLPI", np.vstack([np.eye(3), -np.eye(3)]) + 0.0, strict=True))


def format_dimensions(values: Any) -> str:
    """Return a shape or a spacing as text, such as "0.8×0.8×5"."""
    return "×".join(f"{value:.4g}" for value in values)


def check_size(source: object, shape: Sequence[int]) -> None:
    """Reject a scan by the `shape` in its header, before memory is allocated for it."""
    if min(shape, default=0) < 1 or prod(map(int, shape)) > MAX_VOXELS:
        raise MedsegError(f"{source}: has shape {tuple(shape)}, but the limit is 1 to {MAX_VOXELS:,} voxels; crop it")


def check_image_size(source: object, size: Sequence[int]) -> None:
    """Reject a 2D image or a slice by the `size` in its header, before memory is allocated for it."""
    if prod(size) > MAX_IMAGE_PIXELS:
        raise MedsegError(f"{source}: has {tuple(size)} pixels, but the limit is {MAX_IMAGE_PIXELS:,}; crop it")


def count_frames(source: object, shape: Sequence[int], channels: int, cine: bool) -> int:
    """Return how many volumes of `channels` an array holds. Only a fourth axis can be time, and only if `cine`."""
    check_size(source, shape)
    volume_count = prod(shape[3:])
    if volume_count == channels:
        return 1
    if cine and channels == 1 and volume_count == shape[3]:
        return volume_count
    fix = "save each frame or channel as a 3D file" if channels == 1 else f"give all {channels} sequences"
    raise MedsegError(f"{source}: has shape {tuple(shape)}, so {volume_count} frames or channels; {fix}")


def check_affine(source: object, affine: np.ndarray) -> None:
    """Reject an `affine` that is not a finite, invertible 4×4 matrix."""
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise MedsegError(f"{source}: the orientation matrix is degenerate or not 4×4; export it again")


def is_axis_code(text: object) -> bool:
    """Return whether `text` gives the direction of each of three axes, as "RAS" and "LPS" do."""
    return (
        isinstance(text, str)
        and len(text) == 3
        and all(re.search(pair, text, re.IGNORECASE) for pair in ("[RL]", "[AP]", "[SI]"))
    )


class VoxelBuffer:
    """Voxels (X, Y, …) that are read plane by plane, in the narrowest of uint8, int16 and float32 that holds them.

    Memory is allocated when the first plane arrives, so a file that has no valid plane allocates none.
    """

    def __init__(self, shape: Sequence[int], stored_dtype: np.dtype | None = None) -> None:
        self.shape = tuple(shape)
        self.planes = np.zeros(0, np.uint8 if stored_dtype == np.uint8 else np.int16)

    def write_planes(self, start: int, values: np.ndarray) -> None:
        """Store `values` (X, Y, planes), beginning at the plane index `start`."""
        if not self.planes.size:
            self.planes = np.zeros((*self.shape[:2], prod(self.shape[2:])), self.planes.dtype, order="F")
        region = np.s_[:, :, start : start + values.shape[2]]
        with np.errstate(invalid="ignore", over="ignore"):
            self.planes[region] = values
            if self.planes.dtype not in (np.float32, values.dtype) and not (self.planes[region] == values).all():
                self.planes = self.planes.astype(np.float32)
                self.planes[region] = values

    @property
    def voxels(self) -> np.ndarray:
        """The voxels, without the fourth axis if its size is 1."""
        return self.planes.reshape(self.shape[:3] if self.shape[3:] == (1,) else self.shape, order="F")


@dataclass(frozen=True)
class Grid:
    """The positions of the voxels of the file `source`."""

    shape: tuple[int, ...]
    affine: np.ndarray
    source: str

    def check_same_as(self, other: "Grid") -> None:
        """Reject this grid unless its voxels coincide with those of `other`."""
        corners = np.array(list(product(*((0, size - 1) for size in other.shape))))
        drift = apply_affine(np.linalg.inv(other.affine) @ self.affine, corners) - corners
        if self.shape != other.shape or np.abs(drift).max() > GRID_TOLERANCE_VOXELS:
            raise MedsegError(
                f"{self.source}: its grid ({self}) is not that of {other.source} ({other}); resample it onto that one"
            )

    def __str__(self) -> str:
        spacing = voxel_sizes(self.affine)
        axes = (self.affine[:3, :3] / spacing).T.round(2).tolist()
        origin = self.affine[:3, 3].round(2).tolist()
        return f"{format_dimensions(self.shape)} voxels of {format_dimensions(spacing)} mm from {origin} along {axes}"


@dataclass(frozen=True)
class Volume:
    """Voxels (X, Y, Z) or (X, Y, Z, channels or frames) in the stored order, and the map from indices to RAS mm.

    Attributes:
        source: what messages call it.
        measured: False if the file states no spacing, so that the affine's scale is only assumed.
        modality: "CT", "MR" or "US" if the file states it, else "".
        notes: what was repaired or assumed in reading it.
        is_2d_image: whether it is a raster image or an ultrasound frame, with x to the right and y downwards.
        oriented: False if the header states no orientation, so that the affine's directions are only assumed.
    """

    voxels: np.ndarray
    affine: np.ndarray
    source: Path | str
    measured: bool = True
    frames: int = 1
    modality: str = ""
    notes: tuple[str, ...] = ()
    is_2d_image: bool = False
    oriented: bool = True

    @property
    def grid(self) -> Grid:
        return Grid(self.voxels.shape[:3], self.affine, str(self.source))

    def reorient_axes(self, orientation: np.ndarray) -> "Volume":
        """Return the same voxels with their axes permuted and flipped by a nibabel `orientation`."""
        affine = self.affine @ inv_ornt_aff(orientation, self.grid.shape)
        return replace(self, voxels=apply_orientation(self.voxels, orientation), affine=affine)

    def assign_orientation(self, axis_code: str) -> "Volume":
        """Return the same voxels and spacing, with axes that run in the directions of `axis_code`, such as "RAS"."""
        affine = np.eye(4)
        affine[:3, :3] = np.column_stack([AXIS_DIRECTIONS[letter] for letter in axis_code.upper()])
        affine[:3, :3] *= voxel_sizes(self.affine)
        return replace(self, affine=affine, oriented=True)

    def align_to(self, other: "Volume") -> np.ndarray:
        """Return these voxels in the axis order of `other`, which must have the same grid."""
        start = compute_slice_orientation(self.affine, self.grid.shape, "axial")
        end = compute_slice_orientation(other.affine, other.grid.shape, "axial")
        aligned = self.reorient_axes(ornt_transform(start, end))
        aligned.grid.check_same_as(other.grid)
        return aligned.voxels


def from_image(pixels: np.ndarray, source: Path | str, notes: tuple[str, ...] = ()) -> Volume:
    """Return a 2D image (height, width) or (height, width, 3) as a volume of one slice, with the axes of ITK."""
    voxels = pixels.swapaxes(0, 1)[:, :, None]
    return Volume(voxels, LPS_TO_RAS, source, measured=False, notes=notes, is_2d_image=True)


def from_array(array: np.ndarray, affine: np.ndarray | None, colour: bool = False) -> Volume:
    """Convert a caller's array.

    Args:
        array: (X, Y, Z) or (X, Y, Z, frames or sequences); without an affine, (height, width) or (height, width, 3).
        affine: the 4×4 map from indices to RAS mm, or None for a 2D image.
        colour: whether a 2D image keeps its three channels.
    """
    source = "the array"
    check_size(source, array.shape)
    if array.dtype.kind not in "uif":
        raise MedsegError(f"{source}: holds {array.dtype}; give real numbers")
    voxels = np.array(array, array.dtype if array.dtype in (np.uint8, np.int16) else np.float32)
    if affine is None:
        if array.ndim < 2 or array.shape[2:] not in ((), (3,)):
            raise MedsegError(f"{source}: has shape {array.shape}, so it is no 2D image; give its affine")
        return from_image(voxels if array.ndim == 2 or colour else (voxels @ LUMA).round(), source)
    check_affine(source, affine := np.array(affine, float))
    if array.ndim not in (2, 3, 4):
        raise MedsegError(f"{source}: has shape {array.shape}; give (X, Y, Z), or (X, Y, Z, frames or sequences)")
    return Volume(np.atleast_3d(voxels), affine, source)
