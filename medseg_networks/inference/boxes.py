"""The part of a volume that windows cover: the body, or within it the structures that a coarse pass has located."""

from collections.abc import Sequence
from functools import reduce
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

BODY_MARGIN = 2  # in the network's pixels
FACE_DEPTH = 2  # A box's outermost voxel is interpolated with the background beyond it, so its face is deeper.


class Box(NamedTuple):
    """A bounding box, in the network's voxels."""

    slices: range
    rows: range
    columns: range

    def crop_slices(self, slices: Tensor) -> Tensor:
        """Return the box's rows and columns of (…, rows, columns)."""
        return slices[..., self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]


def _widen_span(start: int, stop: int, window: int, limits: range) -> range:
    """Clip a span to `limits`, and widen it about its centre to the window if possible."""
    start = max(start, limits.start)
    stop = min(stop, limits.stop)
    length = min(len(limits), max(window, stop - start))
    start = min(max(limits.start, (start + stop - length) // 2), limits.stop - length)
    return range(start, start + length)


def _compute_span(is_inside: Tensor, limits: range, margin: int, window: int) -> range:
    """Scale the extent of `is_inside` to `limits`, add the margin, and widen it to the window."""
    indices = is_inside.nonzero().flatten().tolist() or [0]
    scale = len(limits) / len(is_inside)
    start = limits.start + int(indices[0] * scale) - margin
    stop = limits.start + ceil((indices[-1] + 1) * scale) + margin
    return _widen_span(start, stop, window, limits)


def _compute_plane_spans(is_inside: Tensor, outer: Box, margin: int, window: Sequence[int]) -> tuple[range, range]:
    return (
        _compute_span(is_inside.any(1), outer.rows, margin, window[0]),
        _compute_span(is_inside.any(0), outer.columns, margin, window[1]),
    )


def find_body_box(volume: Tensor, lows: Tensor, whole: Box, window: Sequence[int]) -> Box:
    """Find the bounding box of a volume's voxels above a threshold, with all slices and a margin.

    Args:
        volume: the stored voxels, (C, slices, rows, columns).
        lows: the threshold of each channel, (C, 1, 1).
        whole: the box of the whole volume.
        window: the rows and columns to which the box is widened if the slices are large enough.
    """
    is_body = (reduce(torch.maximum, volume.unbind(1)).cpu() > lows).any(0)  # `amax` is slow on a transposed view
    return Box(whole.slices, *_compute_plane_spans(is_body, whole, BODY_MARGIN, window))


def sample_slice_indices(slice_count: int, step: int) -> range:
    """Return every `step`-th slice, centred in the volume."""
    return range((slice_count - 1) % step // 2, slice_count, step)


def find_structure_box(is_foreground: Tensor, indices: range, outer: Box, margin: int, window: Sequence[int]) -> Box:
    """Find the bounding box of the foreground in a sample of the slices. Without any foreground it is `outer`.

    Args:
        is_foreground: bool (len(indices), rows, columns), within the rows and columns of `outer`.
        indices: the sampled slices. The box extends just beyond the next sample without foreground on either side.
        outer: the box that was searched.
        margin: the pixels that are added in plane.
        window: the rows and columns to which the box is widened if `outer` is large enough.
    """
    found = is_foreground.flatten(1).any(1).nonzero().flatten().tolist()
    if not found:
        return outer
    reach = indices.step + FACE_DEPTH
    slices = _widen_span(indices[found[0]] + 1 - reach, indices[found[-1]] + reach, 0, outer.slices)
    return Box(slices, *_compute_plane_spans(is_foreground.any(0), outer, margin, window))


def touches_inner_face(mask: Tensor, box: Box, outer: Box, whole: Box) -> bool:
    """Return whether a mask has foreground at a face of `box` that lies inside `outer`, so that the box may cut it.

    Args:
        mask: (slices, rows, columns) on the stored grid.
        box: in which the mask was computed.
        outer: contains `box`.
        whole: the box of the whole volume.
    """
    for axis, (span, limits, extent) in enumerate(zip(box, outer, whole, strict=True)):
        scale = mask.shape[axis] / len(extent)
        faces = ((span.start, span.start > limits.start), (span.stop - FACE_DEPTH, span.stop < limits.stop))
        for start, is_inner in faces:
            if is_inner and mask.movedim(axis, 0)[int(start * scale) : ceil((start + FACE_DEPTH) * scale)].any():
                return True
    return False
