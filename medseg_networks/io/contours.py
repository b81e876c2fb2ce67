"""Converting a 2D mask to polygons that enclose exactly its pixels' centres."""

from collections.abc import Iterator

import numpy as np
from skimage.measure import find_contours, label, regionprops


def _insert_midpoints(ring: np.ndarray) -> np.ndarray:
    """Return a closed `ring` as an open one that has a vertex wherever it crosses a line between two rows."""
    starts: np.ndarray = ring[:-1]
    midpoints: np.ndarray = (starts + ring[1:]) / 2
    return np.stack([starts, midpoints], axis=1).reshape(-1, 2)


def _find_top_vertex(ring: np.ndarray) -> int:
    return int(np.lexsort(ring.T[::-1])[0])


def _merge_hole(exterior: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Connect `hole` to `exterior` by a channel of zero width, which runs between two rows of pixels."""
    hole = np.roll(hole, -_find_top_vertex(hole), axis=0)
    candidates = np.flatnonzero((exterior[:, 0] == hole[0, 0]) & (exterior[:, 1] < hole[0, 1]))
    index = candidates[exterior[candidates, 1].argmax()]
    return np.concatenate([exterior[: index + 1], hole, hole[:1], exterior[index:]])


def _remove_collinear_vertices(ring: np.ndarray) -> np.ndarray:
    incoming = ring - np.roll(ring, 1, axis=0)
    outgoing = np.roll(ring, -1, axis=0) - ring
    is_corner = incoming[:, 0] * outgoing[:, 1] != incoming[:, 1] * outgoing[:, 0]
    return ring[is_corner | ((incoming * outgoing).sum(1) < 0)]


def trace_keyhole_polygons(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a polygon of (row, column) for each connected component, with its holes cut by the keyhole technique.

    Readers disagree on whether a polygon inside another is a hole, but all fill these alike.
    """
    for component in regionprops(label(mask, connectivity=1)):
        rings = [_insert_midpoints(ring) for ring in find_contours(np.pad(component.image, 1), 0.5)]
        exterior, *holes = sorted(rings, key=lambda ring: tuple(ring[_find_top_vertex(ring)]))
        for hole in holes:
            exterior = _merge_hole(exterior, hole)
        yield _remove_collinear_vertices(exterior) + component.bbox[:2] - 1
