"""The sizes at which an experiment can run."""

from dataclasses import dataclass

from medseg_networks.bundle.configs.syntax import Config, make_component
from medseg_networks.bundle.configs.train import build_optimizer
from medseg_networks.bundle.spec import Recipe
from medseg_networks.errors import check_choice
from medseg_networks.experiments.tables import Table

SCALE_NAMES = ("paper", "compact")
COMPACT_WIDTH = 16

_COMPACT_OPTIONS: Config = {
    "network_def#width": COMPACT_WIDTH,
    "roi_size": [112, 112],
    "batch_size": 8,
    "epochs": 6,
    "steps_per_epoch": 100,
    "start_from": None,
    "precision": "fp32",  # Layers this narrow are slower in bfloat16.
}
# The paper's SGD predicts only background for longer than the whole compact schedule.
_COMPACT_OPTIMIZER: Config = {
    "optimizer": build_optimizer(make_component("Muon")),
    "learning_rate": Recipe.learning_rate,
    "weight_decay": Recipe.weight_decay,
    "warmup": Recipe.warmup,
}
_COMPACT_SLIDES: Config = {"roi_size": [128, 128], "spacing": 4.0, "network_def#decoder_width": COMPACT_WIDTH}


@dataclass(frozen=True)
class Scale:
    """A network size and a schedule.

    Attributes:
        name: one of `SCALE_NAMES`.
        directory_name: the directory of the runs at this scale.
        options: overrides of `paper.json`.
        description: the statement that accompanies every table at this scale.
    """

    name: str
    directory_name: str
    options: Config
    description: str


def create_scale(name: str, table: Table) -> Scale:
    """Return the scale `name` for the rows of `table`."""
    check_choice("--scale", name, SCALE_NAMES)
    if name == "paper":
        return Scale(name, name, {}, "Paper scale: the paper's network and recipe.")
    options = dict(_COMPACT_OPTIONS)
    if table.bundle.startswith("rlunet"):
        options["network_def#swin_start"] = False
    if table.bundle == "convwin_hubmap":
        options |= _COMPACT_SLIDES
    description = (
        f"Compact scale: width {COMPACT_WIDTH} instead of 96, smaller images, a short schedule, no pretraining{{}}. "
        "The rows compare with one another, not with the published scores."
    )
    if table.compares_learning_rates:
        return Scale(name, "compact-sgd", options, description.format(""))
    return Scale(name, name, options | _COMPACT_OPTIMIZER, description.format(", the Muon optimizer"))
