"""Removing the small false-positive components that a network predicts far from a structure."""

import numpy as np

from medseg_networks.io.runs import Runs, expand_ranges, label_linked_runs

MIN_COMPONENT_FRACTION = 0.25  # for structures that consist of one component


def _encode_runs(mask: np.ndarray, together: bool) -> tuple[Runs, np.ndarray]:
    """Return the runs along the rows, and their labels. Indices count the voxels of slices padded by one zero."""
    padded = np.zeros(np.add(mask.shape[1:], 2), np.uint8)
    flat = padded.ravel()
    indices = []
    values = []
    for slice_index, plane in enumerate(mask):
        padded[1:-1, 1:-1] = plane > 0 if together else plane
        changes = np.flatnonzero(flat[1:] != flat[:-1]) + 1
        indices.append(changes + slice_index * padded.size)
        values.append(flat[changes])
    changes = np.concatenate(indices)
    labels = np.concatenate(values)
    starts = np.flatnonzero(labels)
    return Runs((mask.shape[2] + 2, len(mask) * len(padded)), changes[starts], changes[starts + 1]), labels[starts]


def remove_small_components(mask: np.ndarray, fraction: float, together: bool = False) -> None:
    """Clear each connected component of a label that is small beside that label's largest.

    Args:
        mask: a 3D label map, which is modified. Voxels are connected by a face, an edge or a corner.
        fraction: the smallest size that is kept, relative to the largest component.
        together: whether all labels count as one.
    """
    runs, labels = _encode_runs(mask, together)
    if not len(labels):
        return
    rows, columns = np.add(mask.shape[1:], 2).tolist()
    widened = Runs(runs.shape, runs.starts - 1, runs.stops + 1)
    first, second = np.hstack(
        [widened.find_overlaps(runs, step * columns)[:2] for step in (1, rows - 1, rows, rows + 1)]
    )
    have_same_label = labels[first] == labels[second]
    _, components = label_linked_runs(len(labels), first[have_same_label], second[have_same_label])
    sizes = np.bincount(components, runs.stops - runs.starts)[components]
    largest_sizes = np.zeros(256)
    np.maximum.at(largest_sizes, labels, sizes)
    is_small = sizes < fraction * largest_sizes[labels]
    _, indices = expand_ranges(runs.starts[is_small], runs.stops[is_small])
    slice_index, row, column = np.unravel_index(indices, (len(mask), rows, columns))
    mask[slice_index, row - 1, column - 1] = 0
