"""What has to be said about a task for the template to make a bundle of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from medseg_networks.bundle.configs.syntax import Config, make_component, make_monai_component

RLUNET_PAPER = "A Multi-Organ Segmentation Network Based on Densely Connected RL-Unet."
CONVWIN_PAPER = (
    "ConvWin-UNet: UNet-like hierarchical vision Transformer combined with convolution for medical image segmentation."
)
FINE_TUNING_RATE = 3e-3
IMAGENET_RATE = 2e-3


def make_dice_ce_loss(batch: bool) -> Config:
    """The loss that goes with the ImageNet start. Unless one Dice is of the whole `batch`, each window has its own."""
    smooth = {"smooth_nr": 1, "smooth_dr": 1}
    return make_monai_component(
        "DiceCELoss", include_background=False, to_onehot_y=True, softmax=True, batch=batch, lambda_ce=0.5, **smooth
    )


@dataclass(frozen=True)
class Recipe:
    """How to train. Each field becomes a top-level option of `train.json`."""

    epochs: int
    steps_per_epoch: int = 100
    batch_size: int = 16
    learning_rate: float = 8e-3
    weight_decay: float = 0.05
    warmup: float = 0.03
    max_grad_norm: float = 1.0
    val_interval: int = 5
    foreground_share: float = 0.5
    rotation_degrees: float = 30.0
    zoom_out: tuple[float, float] = (0.75, 1.35)
    bend: float = 0.04
    mirror: bool = False
    mirror_swaps: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class PaperSpec:
    """How the paper's experiment differs from most, which resize slices to 224² and run SGD for 150 epochs.

    Attributes:
        loss: a component, less its `sigmoid`.
        augmentation: batch transforms, the first of which cuts the window.
        network: arguments of the network other than its defaults.
        optimizer: a component, less its parameters and rates.
        options: further top-level options.
    """

    loss: Config
    augmentation: tuple[Config, ...]
    batch_size: int = 32
    imagenet: bool = True
    network: Mapping[str, Any] = field(default_factory=dict)
    optimizer: Config = field(default_factory=lambda: make_monai_component("torch.optim.SGD", momentum=0.9))
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BundleSpec:
    """One segmentation task.

    Attributes:
        name: the bundle's directory.
        summary: one line for `medseg list`.
        labels: the name of each label value, from the background's 0 on.
        modality: "MR", "CT", "US", or "SM" for slides.
        plane: what to slice along; see `SlicesFirstd`.
        spacing, slice_spacing, intensity_range, percentiles, context: see `ModelSpace`. Slides have only a spacing, in
            µm.
        min_area, min_piece: see `SlideInferer` and `SliceWindowInferer`.
        mask_values: the number that masks have for each label, where that is not its own.
        roi_size: the window, in pixels of `spacing`. A slab has its number of slices first.
        network, network_options: a public class, and its arguments other than the channel counts.
        loss: a component, less its `sigmoid`.
        changelog: what each version of the bundle changed, the current one first.
        regions: if the network scores nested regions, the labels of each, the outermost first.
        layout: how the data set names its files; see `data/layouts.py`.
        label_ending: a scan `X` may also have its label in `X<label_ending>`.
        label_schemes: the data set's other numberings of the labels; see `Numbering`.
        official_labels: a regular expression for the data set's label files, by which `medseg evaluate` knows it.
        skip: further names that are not scans to segment, as patterns.
        thick_slices: see `CheckVolumed`.
        validation_patients, test_patients, held_out_share, groups: see `Split`.
        protocol: how scores treat absent structures; see `evaluation/protocols.py`.
        fine_tunes: whether training starts from `models/start/model.pt`.
        options: other values for top-level options, in whichever configs have them.
        metadata: further entries of `metadata.json`, such as the data's source and the scores.
    """

    name: str
    summary: str
    labels: tuple[str, ...]
    modality: str
    spacing: float | None
    roi_size: tuple[int, ...]
    network: str
    network_options: Mapping[str, Any]
    recipe: Recipe
    paper: PaperSpec
    changelog: Mapping[str, str]
    loss: Config = field(default_factory=lambda: make_component("RLUNetLoss2"))
    plane: str = "acquired"
    slice_spacing: float | None = None
    intensity_range: tuple[float, float] = (0.5, 99.5)
    percentiles: bool = True
    context: tuple[float, ...] = ()
    min_area: float = 0.0
    min_piece: float = 0.0
    mask_values: tuple[int, ...] = ()
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    layout: str | Mapping[str, Any] = "beside"
    label_ending: str = "_gt"
    label_schemes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    official_labels: str = ""
    skip: tuple[str, ...] = ()
    thick_slices: bool = False
    validation_patients: tuple[str, ...] = ()
    test_patients: tuple[str, ...] = ()
    held_out_share: float = 0.0
    groups: tuple[str, ...] | None = None
    protocol: str = "standard"
    fine_tunes: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def version(self) -> str:
        return next(iter(self.changelog))
