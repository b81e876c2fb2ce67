"""The scores of a structure that the prediction, the label or both lack."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf, nan

METRICS = ("dice", "hd95", "surface_dice")
DIAGONAL = inf  # A placeholder for the scan's diagonal, the upper bound of any distance.


@dataclass(frozen=True)
class Protocol:
    """A set of scoring rules.

    Attributes:
        rules: the description in reports.
        scores: the `METRICS` for each status: "missed" (a false negative structure), "invented" (a false positive one)
            and "absent" (a true negative one). NaN does not count in a mean.
        in_voxels: whether distances are in voxels instead of mm.
        surface_dice: whether surface Dice is computed.
    """

    rules: str
    scores: Mapping[str, tuple[float, float, float]]
    in_voxels: bool = False
    surface_dice: bool = True


PROTOCOLS = {
    "standard": Protocol(
        "A missed or invented structure scores Dice 0, surface Dice 0 and the scan's diagonal as HD95. "
        "One that is correctly absent does not count.",
        {"missed": (0, DIAGONAL, 0), "invented": (0, DIAGONAL, 0), "absent": (nan, nan, nan)},
    ),
    "brats": Protocol(
        "The BraTS challenge's rules: a missed or invented region scores Dice 0 and HD95 373.13. "
        "One that is correctly absent scores Dice 1 and HD95 0.",
        {"missed": (0, 373.13, 0), "invented": (0, 373.13, 0), "absent": (1, 0, 1)},
    ),
    "transunet": Protocol(
        "The rules behind published Synapse scores, only for comparison with those. HD95 is in voxels. An invented "
        "organ scores Dice 1, a missed or correctly absent one Dice 0, and all three HD95 0.",
        {"missed": (0, 0, nan), "invented": (1, 0, nan), "absent": (0, 0, nan)},
        in_voxels=True,
        surface_dice=False,
    ),
}
