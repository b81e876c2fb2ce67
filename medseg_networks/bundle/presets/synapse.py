"""Eight abdominal organs in CT: the Synapse (BTCV) data set, with either network."""

from dataclasses import replace

from medseg_networks.bundle.configs.syntax import Config, make_component
from medseg_networks.bundle.presets.paper_augmentations import FLIP_AND_ROTATE, TONE, make_rotate_and_shift
from medseg_networks.bundle.spec import CONVWIN_PAPER, RLUNET_PAPER, BundleSpec, PaperSpec, Recipe

ORGANS = ("aorta", "gallbladder", "left kidney", "right kidney", "liver", "pancreas", "spleen", "stomach")
IN_BTCV = (8, 4, 3, 2, 6, 11, 1, 7)  # Its other five labels count as background.
SOURCE = "BTCV, the Multi-Atlas Labeling Beyond the Cranial Vault challenge"
DATA_PAPER = "Landman et al., MICCAI Multi-Atlas Labeling Beyond the Cranial Vault workshop and challenge, 2015."
LAST_EPOCH: Config = {"validation_patients": []}
BASELINE_LOSS = make_component("WeightedLoss", ce=0.4, dice=0.6, ssim=0)  # Swin-Unet's, for the first rows of Table 5
SHARED_CHANGELOG = {
    "0.3.1": "For medseg-networks 0.5.",
    "0.3.0": "Windows skip the air round the body.",
    "0.2.0": "Weights for unenhanced CT too; no stray components. Time limits, folds, curves and SEG labels.",
    "0.1.0": "First release, with interim weights.",
}


def _format_patients(*numbers: int) -> tuple[str, ...]:
    return tuple(f"case{number:04}" for number in numbers)


RLUNET_SYNAPSE = BundleSpec(
    name="rlunet_synapse",
    summary="Eight abdominal organs in contrast-enhanced CT",
    labels=("background", *ORGANS),
    modality="CT",
    plane="axial",
    spacing=2.0,
    slice_spacing=4.0,
    context=(4.0, 8.0),
    intensity_range=(-125, 275),
    percentiles=False,
    min_piece=0.25,
    roi_size=(192, 160),
    network="RLUNet",
    network_options={"width": 16, "depths": [1, 1, 2, 2], "window": 5, "stem": "conv"},
    recipe=Recipe(epochs=70, zoom_out=(0.7, 1.4), mirror_swaps=((3, 4),)),
    paper=PaperSpec(
        make_component("RLUNetLoss2"),
        (make_rotate_and_shift(), TONE),
        options=LAST_EPOCH | {"baseline_loss": BASELINE_LOSS},
    ),
    options={"washout_share": 0.25, "locate_spacing": 40.0},
    layout="btcv",
    label_schemes={
        "btcv": {
            "files": ["label[0-9][0-9][0-9][0-9]"],
            "values": {str(value): IN_BTCV.index(value) + 1 if value in IN_BTCV else 0 for value in range(1, 14)},
        }
    },
    official_labels=r"label\d{4}\.nii.*|case\d{4}(_slice\d+\.npz|\.npy\.h5)",
    skip=("label[0-9][0-9][0-9][0-9]*",),
    validation_patients=_format_patients(10, 28),
    test_patients=_format_patients(1, 2, 3, 4, 8, 22, 25, 29, 32, 35, 36, 38),
    changelog={
        "0.4.0": "For medseg-networks 0.6. Neighbouring slices, a coarse pass, quality control and new weights.",
        **SHARED_CHANGELOG,
    },
    metadata={
        "eval_metrics": {
            "test_mean_dice": 0.829,
            "other_hospital_mean_dice": 0.832,
            "decathlon_liver_dice": 0.953,
        },
        "data_source": f"{SOURCE}, and the Medical Segmentation Decathlon's task 8; see docs/data_license.txt",
        "references": [RLUNET_PAPER, DATA_PAPER, "Antonelli et al., Nature Communications 13:4128, 2022."],
    },
)

CONVWIN_SYNAPSE = replace(
    RLUNET_SYNAPSE,
    name="convwin_synapse",
    slice_spacing=None,
    context=(),
    roi_size=(160, 160),
    network="ConvWinUNet",
    network_options={"width": 24, "depths": [1, 1, 2, 2], "decoder_depths": [1, 1, 1, 1], "window": 5, "stem": "conv"},
    paper=PaperSpec(
        make_component("WeightedLoss", ce=0.5, dice=0.5, ssim=0),
        (FLIP_AND_ROTATE,),
        batch_size=24,
        imagenet=False,
        options=LAST_EPOCH | {"max_grad_norm": None},
    ),
    options={"washout_share": 0.25},
    changelog={
        "0.4.0": "For medseg-networks 0.6. The weights record their training data for quality control.",
        **SHARED_CHANGELOG,
    },
    metadata={
        "eval_metrics": {
            "test_mean_dice": 0.829,
            "other_hospital_mean_dice": 0.839,
            "other_hospital_liver_dice": 0.937,
        },
        "data_source": f"{SOURCE}; see docs/data_license.txt",
        "references": [CONVWIN_PAPER, DATA_PAPER],
    },
)
