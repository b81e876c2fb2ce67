"""python -m benchmarks.learning ACDC OUTPUT --nnunet ENVIRONMENT: validation Dice against training time."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import fire
import numpy as np
import torch
from ignite.engine import Events

from benchmarks.chart import Curve, render_chart
from benchmarks.harness import CARDIAC_BUNDLE, describe_machine
from benchmarks.nnunet import NnUNet
from medseg_networks.bundle.custom_spec import COMPACT_RLUNET
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.evaluation.dice import compute_dice
from medseg_networks.io.formats import read_label

DIRECTORY = Path(__file__).parent
# By file name: the curve's title, and its fraction of the time.
RUNS = {
    "rlunet": ("RL-Unet", 1.0),
    "unet": ("MONAI UNet, our recipe", 1.0),
    "nnunet": ("nnU-Net 2D", 1.0),
    "rlunet_half": ("RL-Unet, half the time", 0.5),
}


def train_bundle_curve(data: Path, scratch: Path, minutes: float, overlay: Path | str) -> Curve:
    """Train as `medseg train --minutes` does, so the time includes preprocessing and validation.

    Without an overlay, the network is that of `medseg new`.
    """
    paths = {"weights": scratch / "model.pt", "output_dir": scratch, "cache_dir": scratch / "cache"}
    network = {} if overlay else {f"network_def#{name}": value for name, value in COMPACT_RLUNET.items()}
    workflow = build_workflow(CARDIAC_BUNDLE, "train", overlay, dataset_dir=data, minutes=minutes, **paths, **network)
    workflow.initialize()
    trainer, validator = (workflow.parser.get_parsed_content(id) for id in ("train#trainer", "validate#evaluator"))
    curve: Curve = []

    @validator.on(Events.COMPLETED)
    def record_score() -> None:
        curve.append((trainer.training_state.elapsed_seconds / 60, 100 * validator.state.metrics["val_mean_dice"]))

    trainer.run()
    return curve


def train_nnunet_curve(data: Path, scratch: Path, minutes: float, environment: Path, batch_size: int | None) -> Curve:
    get_entry = build_workflow(CARDIAC_BUNDLE, "train", dataset_dir=data).parser.get_parsed_content
    peer = NnUNet(environment, scratch)
    held_out = get_entry("split").cases("validation")
    labels = get_entry("labels")
    peer.prepare_dataset(get_entry("split").cases("training"), labels, "MR", batch_size)
    (scratch / "scans").mkdir()
    for case in held_out:
        shutil.copy(case["image"], scratch / "scans")
    peer.train(minutes, scratch / "scans", scratch / "masks")

    def compute_score(directory: Path) -> float:
        pairs = ((directory / Path(case["image"]).name, Path(case["label"])) for case in held_out)
        maps = ([torch.tensor(read_label(path).voxels) for path in pair] for pair in pairs)
        return 100 * float(np.nanmean([compute_dice(*pair, len(labels)) for pair in maps], axis=0).mean())

    return sorted((int(directory.name) / 60, compute_score(directory)) for directory in (scratch / "masks").iterdir())


def main(
    data: str, output: str, nnunet: str, minutes: float = 30, nnunet_batch: int | None = None, only: str = ""
) -> None:
    """Write each run's curve into `output`, and then `learning.svg`. Runs that are there already are not repeated.

    Args:
        data: The directory of the ACDC data set.
        output: The output directory.
        nnunet: A virtual environment that has nnunetv2.
        minutes: The duration of each run.
        nnunet_batch: Overrides the batch size of nnU-Net's planner.
        only: The name of a single run.
    """
    directory = Path(output)
    cases = Path(data).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    for name in [only] if only else RUNS:
        if (file := directory / f"{name}.json").exists():
            continue
        with TemporaryDirectory() as scratch:
            run = cases, Path(scratch), minutes * RUNS[name][1]
            if name == "nnunet":
                curve = train_nnunet_curve(*run, Path(nnunet), nnunet_batch)
            else:
                curve = train_bundle_curve(*run, DIRECTORY / "unet.yaml" if name == "unet" else "")
        file.write_text(json.dumps(curve))
    files = {title: directory / f"{name}.json" for name, (title, _) in RUNS.items()}
    curves = {title: json.loads(file.read_text()) for title, file in files.items() if file.exists()}
    (directory / "learning.svg").write_text(render_chart(curves, minutes), "utf-8")
    print(describe_machine())
    for title, curve in curves.items():
        print(f"{title}: Dice {curve[-1][1]:.1f} after {curve[-1][0]:.1f} minutes")


if __name__ == "__main__":
    fire.Fire(main)
