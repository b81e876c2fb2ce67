"""Running nnU-Net, which is installed in a separate environment."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness import measure_peak_memory
from medseg_networks.datasets.case import Case

DATASET = "Dataset001_Benchmark"
FAST_SPACING = 3.0
FAST_PATCH = [112, 112, 128]
FAST_STAGE_COUNT = 5


class NnUNet:
    """`environment` is a virtual environment that has `nnunetv2`. All of its files go into `scratch`."""

    def __init__(self, environment: Path, scratch: Path, configuration: str = "2d") -> None:
        self.configuration = configuration
        self.programs = environment / "bin"
        self.directories = {f"nnUNet_{name}": scratch / name for name in ("raw", "preprocessed", "results")}

    def run(self, program: str, *arguments: object) -> int:
        """Run one of its programs, and return the peak memory."""
        directories = {name: str(directory) for name, directory in self.directories.items()}
        return measure_peak_memory([self.programs / program, *arguments], os.environ | directories)

    def train(self, *arguments: object) -> None:
        """See `nnunet_trainer.py`."""
        self.run("python", Path(__file__).with_name("nnunet_trainer.py"), self.configuration, *arguments)

    def predict(self, scans: Path, masks: Path, device: str, mirroring: bool) -> int:
        """Run `nnUNetv2_predict` on a directory of `X_0000.nii.gz`, and return the peak memory."""
        options = ["-d", 1, "-c", self.configuration, "-f", "all", "-device", device]
        options += [] if mirroring else ["--disable_tta"]
        return self.run("nnUNetv2_predict", "-i", scans, "-o", masks, *options)

    def prepare_dataset(
        self, cases: Sequence[Case], labels: Sequence[str], modality: str, batch_size: int | None
    ) -> None:
        """Let its planner choose a network for these NIfTI cases, and preprocess them."""
        raw = self.directories["nnUNet_raw"] / DATASET
        for key, directory, suffix in (("image", raw / "imagesTr", "_0000"), ("label", raw / "labelsTr", "")):
            directory.mkdir(parents=True)
            for index, case in enumerate(cases):
                shutil.copyfile(case[key], directory / f"case{index}{suffix}.nii.gz")
        description = {
            "channel_names": {"0": modality},
            "labels": {label: value for value, label in enumerate(labels)},
            "numTraining": len(cases),
            "file_ending": ".nii.gz",
        }
        (raw / "dataset.json").write_text(json.dumps(description))
        self.run("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", self.configuration, "-npfp", 1, "-np", 1)
        if batch_size:
            with self._edit_plan() as plan:
                plan["batch_size"] = batch_size

    def use_fast_shape(self) -> None:
        """Give the planned 3D network the patch and the stages of TotalSegmentator's `--fast` model."""
        with self._edit_plan() as plan:
            plan["patch_size"] = FAST_PATCH
            arguments = plan["architecture"]["arch_kwargs"]
            for name in ("features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage"):
                arguments[name] = arguments[name][:FAST_STAGE_COUNT]
            arguments["n_conv_per_stage_decoder"] = arguments["n_conv_per_stage_decoder"][: FAST_STAGE_COUNT - 1]
            arguments["n_stages"] = FAST_STAGE_COUNT

    @contextmanager
    def _edit_plan(self) -> Iterator[dict[str, Any]]:
        file = self.directories["nnUNet_preprocessed"] / DATASET / "nnUNetPlans.json"
        plans = json.loads(file.read_text())
        yield plans["configurations"][self.configuration]
        file.write_text(json.dumps(plans))
