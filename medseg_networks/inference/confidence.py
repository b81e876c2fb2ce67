"""Estimating Dice without labels: the soft Dice between the probabilities and the mask that they give."""

from collections.abc import Mapping, Sequence

import numpy as np
import shapely
import torch
from scipy import ndimage
from scipy.special import expit
from shapely import Polygon
from torch import Tensor

from medseg_networks.utils.overlap import compute_dice_from_counts

Structure = tuple[int, ...]  # the sorted label values of a label or a region

SUBSAMPLE_FROM_PIXELS = 2**18  # A frame with more pixels is sampled at every second row and column.
MIN_MARGIN = -4.0  # A pixel further below the decision boundary counts as background, so the scan's size has no effect.


def compute_soft_dice(predicted_count: np.ndarray, inside_sum: np.ndarray, outside_sum: np.ndarray) -> np.ndarray:
    """Return the expected Dice, from the sums of the probabilities inside and outside the predicted pixels."""
    return np.nan_to_num(compute_dice_from_counts(inside_sum, inside_sum + outside_sum, predicted_count))


class SoftDice:
    """Accumulates the soft Dice of each structure of one frame, from a stream of logits.

    Args:
        regions: the labels of each of the network's outputs, the outermost first; None if the outputs are classes.
        pixel_count: the frame's size, in the network's pixels.
    """

    def __init__(self, regions: Mapping[str, Sequence[int]] | None, pixel_count: int) -> None:
        self._regions = [tuple(sorted(values)) for values in (regions or {}).values()]
        self._stride = 2 if pixel_count > SUBSAMPLE_FROM_PIXELS else 1
        self._sums: list[Tensor] = []

    def add_logits(self, logits: Tensor) -> None:
        """Add (N, channels, H, W). A region is predicted where its logit is positive."""
        sampled = logits[..., :: self._stride, :: self._stride]
        margins = sampled.amax(1) if self._regions else sampled[:, 1:].amax(1) - sampled[:, 0]
        pixels = sampled.movedim(1, 0)[:, margins > MIN_MARGIN]
        convert = self._compute_region_probabilities if self._regions else self._compute_class_probabilities
        probabilities, predicted = convert(pixels)
        inside = (probabilities * predicted).sum(1)
        self._sums.append(torch.stack([predicted.sum(1), inside, probabilities.sum(1) - inside]))

    @staticmethod
    def _compute_class_probabilities(pixels: Tensor) -> tuple[Tensor, Tensor]:
        return pixels.softmax(0)[1:], pixels[1:] == pixels.amax(0)

    @staticmethod
    def _compute_region_probabilities(pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The regions, and then the label that each but the innermost has in addition to the next."""
        probabilities = pixels.sigmoid()
        predicted = (pixels > 0).flip(0).cumsum(0).flip(0) > 0
        return (
            torch.cat([probabilities, probabilities[:-1] * (1 - probabilities[1:])]),
            torch.cat([predicted, predicted[:-1] & ~predicted[1:]]),
        )

    def compute_scores(self, mask: Tensor) -> dict[Structure, float | None]:
        """Return each structure's soft Dice, or None if it is absent from the frame's final `mask`."""
        sums = torch.stack(self._sums).sum(0).cpu().numpy()
        pairs = zip(self._regions, self._regions[1:], strict=False)
        shells = [tuple(set(outer) - set(inner)) for outer, inner in pairs]
        structures = [*self._regions, *shells] or [(value,) for value in range(1, sums.shape[1] + 1)]
        labels = mask.cpu().numpy()
        return {
            structure: float(score) if score or any((labels == value).any() for value in structure) else None
            for structure, score in zip(structures, compute_soft_dice(*sums), strict=True)
        }


class ObjectSoftDice:
    """Accumulates the soft Dice of each object of a slide, from bands of rows. Memory grows with the object count.

    Args:
        step: the height and width of a band's pixel, in pixels of level 0.
        label_count: the number of labels, without the background.
    """

    def __init__(self, step: Sequence[float], label_count: int) -> None:
        self._step = step
        self._top = 0
        self._fragments: list[list[np.ndarray]] = [[np.empty((5, 0))] for _ in range(label_count)]

    def add_margins(self, margins: np.ndarray) -> None:
        """Add the next rows: each label's logit less the highest other, (labels, rows, columns)."""
        for margin, fragments in zip(margins, self._fragments, strict=True):
            if margin.size and (maxima := margin.max(0)).max() > 0:
                # Keeping one empty column after each run keeps the runs apart.
                columns = np.flatnonzero(np.convolve(maxima > MIN_MARGIN, [1, 1])[:-1])
                fragments.append(self._measure_fragments(margin[:, columns], columns))
        self._top += margins.shape[1]

    def _measure_fragments(self, margin: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """For each connected component in a band: x and y of one pixel, its size, and the sums inside and outside.

        Components that are joined by uncertain pixels share those in proportion to their sizes.
        """
        fragment_ids, _ = ndimage.label(margin > 0)
        group_ids, group_count = ndimage.label(margin > MIN_MARGIN)
        inside = np.flatnonzero(margin > 0)
        outside = np.flatnonzero((margin > MIN_MARGIN) & (margin <= 0))
        indices = fragment_ids.ravel()[inside] - 1
        sizes = np.bincount(indices)
        inside_sums = np.bincount(indices, expit(margin.ravel()[inside]))
        pixels = np.empty(len(sizes), int)
        pixels[indices] = inside
        groups = group_ids.ravel()[pixels]
        group_sums = np.bincount(group_ids.ravel()[outside], expit(margin.ravel()[outside]), group_count + 1)
        outside_sums = group_sums[groups] * sizes / np.bincount(groups, sizes)[groups]
        rows, column_indices = np.divmod(pixels, margin.shape[1])
        x = (columns[column_indices] + 0.5) * self._step[1]
        y = (self._top + rows + 0.5) * self._step[0]
        return np.stack([x, y, sizes, inside_sums, outside_sums])

    def compute_scores(self, outlines: Sequence[Sequence[Polygon]]) -> list[list[float]]:
        """Return the soft Dice of each of the traced polygons, by label."""
        scores = []
        for polygons, fragments in zip(outlines, self._fragments, strict=True):
            x, y, *sums = np.hstack(fragments)
            points = shapely.STRtree(shapely.points(x, y))
            owners, indices = points.query(np.array(polygons, object), "dwithin", distance=min(self._step) / 4)
            totals = (np.bincount(owners, values[indices], len(polygons)) for values in sums)
            scores.append(compute_soft_dice(*totals).tolist())
        return scores
