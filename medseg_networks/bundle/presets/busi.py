"""Lesions in breast ultrasound images: the BUSI data set."""

from medseg_networks.bundle.configs.syntax import make_component
from medseg_networks.bundle.presets.paper_augmentations import FLIP_AND_ROTATE
from medseg_networks.bundle.spec import IMAGENET_RATE, RLUNET_PAPER, BundleSpec, PaperSpec, Recipe, make_dice_ce_loss


def _format_patients(**numbers: str) -> tuple[str, ...]:
    return tuple(f"{kind} ({number})" for kind, listed in numbers.items() for number in listed.split())


# About 235 images are near-duplicates of others, some across the classes. They were grouped by their correlation, and
# whole groups were dealt out 70/10/20.
VALIDATION = _format_patients(
    benign="6 9 12 18 21 27 28 37 40 51 65 78 99 123 127 133 137 139 146 149 152 154 157 187 211 230 231 232 252 "
    "254 276 287 295 311 317 323 326 329 334 355 363 376 380 388 409 417 429",
    malignant="16 20 69 74 84 90 95 104 117 124 125 129 137 138 148 157 161 182 202",
    normal="5 11 13 30 51 52 54 72 79 90 92 114 119",
)
TEST = _format_patients(
    benign="2 7 23 25 31 35 36 43 44 49 53 57 59 63 74 77 84 95 96 101 105 118 120 121 124 129 147 153 155 156 "
    "159 162 166 169 172 175 177 178 180 185 194 201 205 212 217 221 223 238 240 241 246 255 257 262 266 "
    "268 277 279 284 285 300 302 315 319 324 337 338 340 341 344 346 369 389 390 391 392 396 413 416 420 "
    "428 431 436",
    malignant="1 4 5 6 7 8 9 14 22 24 27 28 34 43 49 56 60 61 64 66 71 82 92 98 102 107 108 114 123 130 131 132 142 "
    "144 166 171 172 175 176 179 191 199 201 204 209",
    normal="2 4 15 22 24 32 36 40 46 58 59 60 69 71 78 80 85 97 98 102 104 105 106 107 125 127 128",
)

RLUNET_BUSI = BundleSpec(
    name="rlunet_busi",
    summary="Benign and malignant lesions in breast ultrasound images",
    labels=("background", "lesion"),
    modality="US",
    plane="acquired",
    spacing=None,
    intensity_range=(0.5, 99.5),
    percentiles=True,
    min_piece=0.1,
    roi_size=(160, 160),
    network="RLUNet",
    network_options={"width": 16, "depths": [1, 1, 1, 1], "window": 5, "stem": "mobilenet", "refine": True},
    recipe=Recipe(epochs=15, learning_rate=IMAGENET_RATE, foreground_share=0.0, rotation_degrees=20.0, mirror=True),
    loss=make_dice_ce_loss(batch=False),  # One Dice for the whole batch neglects the small lesions.
    paper=PaperSpec(make_component("RLUNetLoss1"), (FLIP_AND_ROTATE,)),
    layout="busi",
    label_ending="_mask",
    official_labels=r"(benign|malignant|normal) \(\d+\)_mask\.png",
    skip=("*_mask_[0-9]*",),
    validation_patients=VALIDATION,
    test_patients=TEST,
    groups=("benign", "malignant"),
    changelog={
        "0.4.0": "For medseg-networks 0.6. The weights record their training data for quality control.",
        "0.3.0": "A MobileNet stem that starts from ImageNet, a Dice for each image, and new weights.",
        "0.2.1": "For medseg-networks 0.4.",
        "0.2.0": "Mirrored windows and no stray components. Time limits, folds, curves and SEG labels.",
        "0.1.0": "First release, with interim weights.",
    },
    metadata={
        "eval_metrics": {"test_mean_dice": 0.768, "other_hospital_mean_dice": 0.71},
        "data_source": "BUSI, the Dataset of Breast Ultrasound Images; see docs/data_license.txt",
        "references": [RLUNET_PAPER, "Al-Dhabyani et al., Data in Brief 28:104863, 2020."],
    },
)
