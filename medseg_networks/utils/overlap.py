"""The Dice coefficient, from voxel counts."""

import numpy as np
from numpy.typing import ArrayLike


def compute_dice_from_counts(intersection: ArrayLike, label_size: ArrayLike, predicted_size: ArrayLike) -> np.ndarray:
    """Return 2 · `intersection` / (`label_size` + `predicted_size`) elementwise, or NaN where both sizes are 0."""
    with np.errstate(invalid="ignore"):
        return 2 * np.asarray(intersection) / (np.asarray(label_size) + np.asarray(predicted_size))
