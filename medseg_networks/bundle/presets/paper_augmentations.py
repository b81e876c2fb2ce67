"""The augmentations that several of the papers' experiments share."""

from medseg_networks.bundle.configs.syntax import Config, make_component

FLIP_AND_ROTATE = make_component("RandFlipRotateBatchd", roi_size="@roi_size", degrees=20, prob=1.0)
TONE = make_component("RandToneBatchd", keys="image", factors=[0.9, 1.0, 1.3])


def make_rotate_and_shift(**more: float) -> Config:
    return make_component(
        "RandTurnShiftBatchd", roi_size="@roi_size", angles=[0, 30, 45, 90, 120, 150], shift=15, **more
    )
