"""Gliomas in four MR sequences: the BraTS challenge."""

from medseg_networks.bundle.configs.syntax import make_component
from medseg_networks.bundle.presets.paper_augmentations import TONE, make_rotate_and_shift
from medseg_networks.bundle.spec import RLUNET_PAPER, BundleSpec, PaperSpec, Recipe


def _format_patients(names: str) -> tuple[str, ...]:
    return tuple(f"Brats18_{name}_1" for name in names.split())


RLUNET_BRATS = BundleSpec(
    name="rlunet_brats",
    summary="Gliomas in skull-stripped, co-registered T1, contrast-enhanced T1, T2 and FLAIR",
    labels=("background", "necrotic core", "edema", "enhancing tumour"),
    regions={"whole tumour": (1, 2, 3), "tumour core": (1, 3), "enhancing tumour": (3,)},
    modality="MR",
    plane="axial",
    spacing=1.5,
    intensity_range=(0.5, 99.8),
    percentiles=True,
    context=(3.0,),
    roi_size=(160, 160),
    network="RLUNet",
    network_options={"width": 16, "depths": [1, 1, 2, 2], "window": 5, "stem": "conv"},
    recipe=Recipe(epochs=30, val_interval=10, mirror=True),
    paper=PaperSpec(
        make_component("RLUNetLoss2"),
        (
            make_rotate_and_shift(crop=0.8, mirror=True),
            TONE,
            make_component("RandGammaBatchd", keys="image", strength=0.3, prob=0.5),
            make_component("RandNoiseBatchd", keys="image", strength=0.05, prob=0.5),
        ),
        options={"validation_patients": [], "test_patients": []},  # leaves the 8:1:1 of held_out_share
    ),
    layout="brats",
    label_schemes={
        "brats2021": {"files": ["*_seg", "brats1[89]_*", "brats20*", "*_segm"], "values": {"1": 1, "2": 2, "4": 3}}
    },
    official_labels=r"brats.+[_-]seg\.nii.*",
    skip=("*-seg",),
    # The cases that the shipped weights did not see.
    validation_patients=_format_patients(
        "2013_23 CBICA_AMH CBICA_APZ CBICA_AQR CBICA_ASE CBICA_ATB TCIA01_425 TCIA03_265"
    ),
    test_patients=_format_patients(
        "2013_11 CBICA_ALU CBICA_APR CBICA_AQP CBICA_ARZ CBICA_ASW TCIA01_201 TCIA02_370 TCIA10_639"
    ),
    held_out_share=0.1,
    options={"threshold": 0.35},  # At 0.5, the regions of validation cases are too small.
    protocol="brats",
    changelog={
        "0.3.0": "For medseg-networks 0.6. The weights record their training data for quality control.",
        "0.2.2": "For medseg-networks 0.5.",
        "0.2.1": "For medseg-networks 0.4.",
        "0.2.0": "New weights that see neighbouring slices. Time limits, folds, curves and SEG labels.",
        "0.1.0": "First release, with interim weights.",
    },
    metadata={
        "eval_metrics": {"test_mean_dice": 0.817},
        "data_source": "BraTS 2018, the Brain Tumor Segmentation challenge; see docs/data_license.txt",
        "references": [
            RLUNET_PAPER,
            "Menze et al., IEEE Transactions on Medical Imaging 34(10), 2015.",
            "Bakas et al., Scientific Data 4:170117, 2017.",
            "Bakas et al., arXiv:1811.02629, 2018.",
        ],
    },
)
