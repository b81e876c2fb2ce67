"""Glomeruli in PAS-stained kidney slides: Kaggle's "HuBMAP: Hacking the Kidney"."""

from medseg_networks.bundle.configs.syntax import make_component, make_monai_component
from medseg_networks.bundle.spec import CONVWIN_PAPER, IMAGENET_RATE, BundleSpec, PaperSpec, Recipe, make_dice_ce_loss
from medseg_networks.datasets.layouts import SLIDES
from medseg_networks.io.slides.kaggle import SHAPES

VALIDATION = ("0486052bb",)
TEST = ("2f6ecfcdf", "aaa6a05cc")
PAPER_TILES = 5867

CONVWIN_HUBMAP = BundleSpec(
    name="convwin_hubmap",
    summary="Glomeruli in whole slides of PAS-stained kidney",
    labels=("background", "glomerulus"),
    modality="SM",
    layout=SLIDES,
    spacing=3.0,
    min_area=5000.0,
    roi_size=(160, 160),
    network="ConvWinUNet",
    network_options={
        "width": 24,
        "depths": [1, 1, 1, 1],
        "decoder_depths": [1, 1, 1, 1],
        "window": 5,
        "stem": "mobilenet",
    },
    recipe=Recipe(
        epochs=40,
        learning_rate=IMAGENET_RATE,
        val_interval=10,
        foreground_share=0.5,
        rotation_degrees=180.0,
        zoom_out=(0.45, 1.6),
        mirror=True,
    ),
    loss=make_dice_ce_loss(batch=True),
    paper=PaperSpec(
        make_component("WeightedLoss", ce=1.0, dice=0, ssim=1.0),
        (make_component("RandWarpBatchd", roi_size="@roi_size", degrees=180.0, zoom_out="@zoom_out", mirror=True),),
        batch_size=16,
        imagenet=False,
        network={"depths": "base", "window": 8, "decoder_width": 64, "decoder_depths": [1, 1, 1, 1], "outputs": 4},
        optimizer=make_monai_component("torch.optim.Adam"),
        options={
            "spacing": 1.0,  # 1024 pixels of 0.5 µm in 512
            "roi_size": [512, 512],
            "epochs": 200,
            "steps_per_epoch": PAPER_TILES // 16,
            "learning_rate": 1e-3,
            "max_grad_norm": None,
            "foreground_share": 0.0,
            "min_area": 0.0,
            "validation_patients": [],
            "test_patients": [*VALIDATION, *TEST, "54f2eec69", "cb2d976f4"],
        },
    ),
    options={"hue_probability": 0.5},
    official_labels=rf"({'|'.join(SHAPES)})([_.].+)",
    validation_patients=VALIDATION,
    test_patients=TEST,
    changelog={
        "0.3.0": "For medseg-networks 0.6. Quality control, and new weights for more stains and scales.",
        "0.2.0": "A MobileNet stem that starts from ImageNet, 3 µm per pixel, and new weights.",
        "0.1.1": "For medseg-networks 0.4.",
        "0.1.0": "First release.",
    },
    metadata={
        "eval_metrics": {"test_mean_dice": 0.896, "other_hospital_mean_dice": 0.699},
        "data_source": "HuBMAP: Hacking the Kidney; see docs/data_license.txt",
        "references": [CONVWIN_PAPER, "Jain et al., Communications Biology 6:717, 2023."],
    },
)
