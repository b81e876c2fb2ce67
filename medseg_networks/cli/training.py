"""The command that trains a bundle."""

import shlex
from pathlib import Path
from typing import Any

from medseg_networks.bundle.train import cross_validate_bundle, train_bundle
from medseg_networks.bundle.training_directory import prepare_training_directory
from medseg_networks.cli.arguments import parse_flag, parse_integer, parse_number
from medseg_networks.errors import MedsegError

ALL_FOLDS = "all"


def train(
    bundle: str,
    *,
    data: str = "",
    unlabelled: str = "",
    output: str = "",
    minutes: str = "",
    epochs: str = "",
    fold: str = "",
    train_on_validation: str = "False",
    mpp: str = "",
    overlay: str = "",
    device: str = "",
    resume: str = "False",
) -> None:
    """Train a bundle, and score it on its validation cases. Weights that it had are kept in models/previous.

    Args:
        bundle: A bundle's directory, which is trained in place, or a name from `medseg list`, which is copied first.
        data: The labelled scans, as a directory or a list. A bundle from `medseg new` has a default.
        unlabelled: A directory of scans without labels, to learn from by self-training.
        output: A new directory to copy the bundle to and train in. For a name it defaults to <name>_trained.
        minutes: The time limit of the whole command. The schedule is fitted into it.
        epochs: The number of epochs, in place of the bundle's.
        fold: The fold of a cross-validation to train, from 0 to 4, or all. The bundle averages its finished folds.
        train_on_validation: Train on all but the test cases, for a final model. There is then no validation score.
        mpp: For slides and tiles, the µm per pixel, in place of what their files state.
        overlay: A JSON or YAML file with options that override those of the bundle's train.json.
        device: Such as cpu or cuda:1. By default CUDA if there is a usable GPU.
        resume: Continue an interrupted run. Repeat its other options.
    """
    is_resumed = parse_flag("resume", resume)
    options: dict[str, Any] = {
        "dataset_dir": data or None,
        "unlabelled_dir": unlabelled or None,
        "epochs": parse_integer("epochs", epochs),
        "minutes": parse_number("minutes", minutes),
        "fold": None if fold == ALL_FOLDS else parse_integer("fold", fold),
        "train_on_validation": parse_flag("train-on-validation", train_on_validation) or None,
        "mpp": parse_number("mpp", mpp),
        "device": device or None,
        "resume": is_resumed or None,
    }
    if epochs and minutes:
        raise MedsegError("--minutes and --epochs both set the length of the run; give one")
    if fold and options["train_on_validation"]:
        raise MedsegError("--fold holds out validation cases, and --train-on-validation trains on them; give one")
    with prepare_training_directory(bundle, Path(output) if output else None, is_resumed) as directory:
        run_training = cross_validate_bundle if fold == ALL_FOLDS else train_bundle
        run_training(directory, overlay, **options)
    command = ["medseg", "predict", str(directory), "INPUT", "--output", "DIR"]
    print("Segment with it:", shlex.join([*command, "--overlay", overlay] if overlay else command))
