"""nnunet_trainer.py CONFIGURATION [MINUTES SCANS MASKS]: trains nnU-Net for a given time, or saves it untrained.

It runs in nnU-Net's own environment, and knows nothing of this package.
"""

import os
import sys
from pathlib import Path
from time import perf_counter

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

EVALUATION_COUNT = 3


def write_masks(trainer: nnUNetTrainer, scans: Path, directory: Path) -> None:
    """Without mirroring, which on a CPU would take longer than the training."""
    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(use_mirroring=False, device=trainer.device, allow_tqdm=False)
    plans = trainer.plans_manager, trainer.configuration_manager, [trainer.network.state_dict()], trainer.dataset_json
    predictor.manual_initialization(trainer.network, *plans, type(trainer).__name__, None)
    directory.mkdir(parents=True, exist_ok=True)
    for scan in scans.iterdir():
        image, properties = trainer.plans_manager.image_reader_writer_class().read_images([str(scan)])
        predictor.predict_single_npy_array(image, properties, None, str(directory / scan.name.removesuffix(".nii.gz")))
    trainer.set_deep_supervision_enabled(True)


def create_trainer(configuration: str) -> nnUNetTrainer:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":  # Augmentation workers would only compete with the network for cores.
        os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    trainer = get_trainer_from_args("1", configuration, "all", device=device)
    trainer.on_train_start()
    return trainer


def train(trainer: nnUNetTrainer, minutes: float, scans: Path, masks: Path) -> None:
    """Follow a schedule in training time. Each directory of masks is named by the elapsed seconds."""
    seconds = 60 * minutes
    elapsed = 0.0
    for evaluation in range(1, EVALUATION_COUNT + 1):
        trainer.network.train()
        while elapsed < seconds * evaluation / EVALUATION_COUNT:
            start = perf_counter()
            trainer.lr_scheduler.step(trainer.num_epochs * elapsed / seconds)
            trainer.train_step(next(trainer.dataloader_train))
            elapsed += perf_counter() - start
        write_masks(trainer, scans, masks / f"{elapsed:.0f}")


if __name__ == "__main__":
    run = create_trainer(sys.argv[1])
    if sys.argv[2:]:
        train(run, float(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
    run.on_train_end()
