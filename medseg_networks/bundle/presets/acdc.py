"""Cardiac short-axis cine MR: the ACDC challenge."""

from medseg_networks.bundle.configs.syntax import make_component
from medseg_networks.bundle.presets.paper_augmentations import FLIP_AND_ROTATE
from medseg_networks.bundle.spec import RLUNET_PAPER, BundleSpec, PaperSpec, Recipe


def _format_patients(*numbers: int) -> tuple[str, ...]:
    return tuple(f"patient{number:03}" for number in numbers)


RLUNET_ACDC = BundleSpec(
    name="rlunet_acdc",
    summary="Right ventricle, myocardium and left ventricle in short-axis cardiac cine MR",
    labels=("background", "right ventricle", "myocardium", "left ventricle"),
    modality="MR",
    plane="acquired",
    thick_slices=True,
    spacing=1.5,
    intensity_range=(0.5, 99.0),
    percentiles=True,
    min_piece=0.25,
    roi_size=(160, 160),
    network="RLUNet",
    network_options={"width": 16, "depths": [1, 1, 2, 2], "window": 5, "stem": "conv"},
    # Short-axis stacks come in any in-plane rotation and as mirror images.
    recipe=Recipe(epochs=120, rotation_degrees=180.0, bend=0.02, mirror=True),
    paper=PaperSpec(make_component("RLUNetLoss1"), (FLIP_AND_ROTATE,)),
    options={"overlap": 0.5, "locate_spacing": 40.0},
    official_labels=r"patient\d{3}_frame\d\d_gt\.nii.*",
    skip=("*_4d",),
    validation_patients=_format_patients(19, 21, 29, 33, 41, 50, 61, 71, 76, 80),
    test_patients=_format_patients(
        *(2, 3, 8, 9, 12, 14, 17, 24, 42, 48, 49, 53, 55, 64, 67, 79, 81, 88, 92, 95),
        *range(101, 151),  # the challenge's own test set, which the official download includes
    ),
    changelog={
        "0.4.0": "For medseg-networks 0.6. A coarse pass locates the heart, and the weights support quality control.",
        "0.3.2": "For medseg-networks 0.5.",
        "0.3.1": "For medseg-networks 0.4.",
        "0.3.0": "Mirrored windows and no stray components. Time limits, folds, curves and SEG labels.",
        "0.2.0": "Evaluation, the paper's recipe, several GPUs and resuming.",
        "0.1.0": "First release.",
    },
    metadata={
        "eval_metrics": {"validation_mean_dice": 0.913, "test_mean_dice": 0.915, "challenge_mean_dice": 0.917},
        "data_source": "ACDC, the Automated Cardiac Diagnosis Challenge; see docs/data_license.txt",
        "references": [
            RLUNET_PAPER,
            "Bernard et al., IEEE Transactions on Medical Imaging 37(11), 2018.",
        ],
    },
)
