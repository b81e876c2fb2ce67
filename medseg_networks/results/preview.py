"""The slices of a volume that the report shows, in three planes."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import voxel_sizes

from medseg_networks.io.axes import WORLD_PLANES
from medseg_networks.io.volume import Volume
from medseg_networks.rendering.overlay import compute_window, orient_for_display, render_layers
from medseg_networks.results.records import Row

MAIN_SLICE_COUNT = 24  # for each frame, in the plane that the bundle segments
CROSS_SLICE_COUNT = 7  # in each of the two other planes
MIN_ALIGNED_COSINE = 0.9
SAMPLES_PER_AXIS = 48


def _select_even_indices(counts: np.ndarray, limit: int) -> list[int]:
    """Return all indices or, if there are over `limit`, that many from just before the foreground to just after it."""
    found = np.flatnonzero(counts) if len(counts) > limit and counts.any() else range(len(counts))
    first = max(0, found[0] - 1)
    last = min(len(counts) - 1, found[-1] + 1)
    return np.unique(np.linspace(first, last, limit).round().astype(int)).tolist()


def _compute_quantile_indices(counts: np.ndarray, limit: int) -> list[int]:
    """Return up to `limit` indices that divide the foreground into equal parts, or the middle index without one."""
    if not counts.any():
        return [len(counts) // 2]
    return np.unique(np.searchsorted(counts.cumsum(), counts.sum() * (np.arange(limit) + 0.5) / limit)).tolist()


@dataclass(frozen=True)
class _ViewRenderer:
    """`scan` and `mask` are (slices, rows, columns, frames), with each axis towards the right, front or head."""

    scan: np.ndarray | None
    mask: Volume
    window: tuple[float, float]

    def _get_world_axes(self) -> np.ndarray:
        return np.abs(self.mask.affine[:3, :3]).argmax(0)

    def get_plane_name(self, axis: int) -> str:
        if not self.mask.measured or self.mask.is_2d_image:
            return "image"
        direction = np.abs(self.mask.affine[:3, axis]) / voxel_sizes(self.mask.affine)[axis]
        return ("" if direction.max() > MIN_ALIGNED_COSINE else "oblique ") + WORLD_PLANES[direction.argmax()]

    def render_view(self, axis: int, positions: list[tuple[int, int]], start: int) -> Row:
        """Render the slices at `positions` (frame, index) along `axis`, with the head or else the front at the top."""
        in_plane = [other for other in range(3) if other != axis]
        is_transposed = axis > 0 and bool(np.diff(self._get_world_axes()[in_plane])[0] < 0)
        spacing = voxel_sizes(self.mask.affine)[in_plane]
        width_mm, height_mm = (spacing * np.take(self.mask.grid.shape, in_plane))[:: -1 if is_transposed else 1]

        def extract_plane(voxels: np.ndarray, frame: int, index: int) -> np.ndarray:
            plane = np.moveaxis(voxels[..., frame], axis, 0)[index]
            return orient_for_display(plane.T if is_transposed else plane)

        slices = []
        totals = (self.mask.voxels.shape[3], self.mask.voxels.shape[axis])
        for position in positions:
            plane = None if self.scan is None else extract_plane(self.scan, *position)
            layers = render_layers(
                plane, extract_plane(self.mask.voxels, *position), self.window, self.mask.is_2d_image
            )
            parts = zip(("frame", "slice"), position, totals, strict=True)
            title = ", ".join(f"{name} {index + 1} of {total}" for name, index, total in parts if total > 1)
            slices.append({"title": title, **layers})
        aspect = round(float(width_mm / height_mm), 4)
        return {"name": self.get_plane_name(axis), "aspect": aspect, "start": start, "slices": slices}


def render_views(scan: np.ndarray | None, mask: Volume, slice_counts: np.ndarray) -> list[Row]:
    """Render a case for the report. A cine is shown at its largest and smallest frame, and a one-slice clip over time.

    Args:
        scan: the intensities on the grid of `mask`, or None.
        mask: the labels, (slices, rows, columns, frames).
        slice_counts: the number of foreground voxels, (frames, slices).

    Returns:
        One view of a single slice, or else three. Each has its name, aspect ratio, slices and first slice to show.
    """
    window = (0.0, 1.0)
    if scan is not None:
        window = compute_window(scan[tuple(slice(None, None, 1 + size // SAMPLES_PER_AXIS) for size in scan.shape)])
    renderer = _ViewRenderer(scan, mask, window)
    largest_frame = int(slice_counts.sum(1).argmax())
    if slice_counts.shape[1] == 1:
        positions = [(frame, 0) for frame in _select_even_indices(slice_counts[:, 0], MAIN_SLICE_COUNT)]
    else:
        frames = dict.fromkeys([largest_frame, int(slice_counts.sum(1).argmin())])
        positions = [
            (frame, i) for frame in frames for i in _select_even_indices(slice_counts[frame], MAIN_SLICE_COUNT)
        ]
    counts = [slice_counts[position] for position in positions]
    views = [renderer.render_view(0, positions, int(np.argmax(counts)) if any(counts) else len(counts) // 2)]
    if slice_counts.shape[1] > 1:
        shown = [index for frame, index in positions if frame == largest_frame]
        footprint = sum((mask.voxels[index, :, :, largest_frame] > 0).astype(np.uint8) for index in shown)
        for axis in (2, 1):
            indices = _compute_quantile_indices(np.sum(footprint, axis=2 - axis), CROSS_SLICE_COUNT)
            views.append(renderer.render_view(axis, [(largest_frame, index) for index in indices], len(indices) // 2))
    return views
