"""python -m benchmarks.evaluation [PREDICTION LABEL]: `medseg evaluate` and MedPy on a CT with eight organs."""

import json
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from medpy.metric import dc, hd95
from scipy.ndimage import gaussian_filter, zoom

from benchmarks.harness import MEDSEG, MEDSEG_COMMAND, print_table_header, print_timings, time_jobs

SHAPE = (512, 512, 150)
SPACING = (0.76, 0.76, 3.0)
ORGANS = [  # centre and radii in mm
    ((200, 190, 225), (12, 12, 200)),
    ((130, 260, 230), (15, 20, 25)),
    ((270, 150, 170), (28, 30, 55)),
    ((120, 150, 160), (28, 30, 55)),
    ((120, 200, 330), (75, 85, 70)),
    ((230, 225, 230), (60, 14, 20)),
    ((300, 150, 320), (35, 45, 45)),
    ((255, 255, 320), (50, 40, 50)),
]


def write_organs(path: Path, seed: int) -> Path:
    """Write ellipsoids of about the organs' sizes, with a surface perturbation that depends on `seed`."""
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(32, 32, 30)), 1).astype(np.float32)
    perturbation = zoom(noise / noise.std(), np.divide(SHAPE, noise.shape), order=1)
    grid = [index.astype(np.float32) * mm for index, mm in zip(np.indices(SHAPE, sparse=True), SPACING, strict=True)]
    labels = np.zeros(SHAPE, np.uint8)
    for value, (centre, radii) in enumerate(ORGANS, 1):
        distance = sum(((axis - mm) / radius) ** 2 for axis, mm, radius in zip(grid, centre, radii, strict=True))
        labels[distance < 1 + 0.15 * perturbation] = value
    nib.Nifti1Image(labels, np.diag([*SPACING, 1])).to_filename(path)
    return path


def benchmark_evaluation(paths: Sequence[Path], scratch: Path) -> None:
    """Score a prediction against a label. medseg's time is a whole process, with surface Dice and the report."""
    medpy_scores = []

    def run_medpy() -> None:
        images = [nib.load(path) for path in paths]
        masks = [np.ascontiguousarray(image.dataobj) for image in images]
        for value in range(1, len(ORGANS) + 1):
            pair = [mask == value for mask in masks]
            medpy_scores.append((dc(*pair), hd95(*pair, images[0].header.get_zooms())))

    command = [MEDSEG_COMMAND, "evaluate", *paths, "--output", scratch / "scores", "--bundle", "none"]
    run_medseg = partial(subprocess.run, command, check=True, capture_output=True)
    timings = time_jobs({MEDSEG: run_medseg, "MedPy": run_medpy}, rounds=1, warmup_rounds=0)
    (case,) = json.loads((scratch / "scores/metrics.json").read_bytes())["cases"]
    scores = [(score["dice"], score["hd95"]) for score in case["structures"].values()]
    dice_difference, hd95_difference = np.abs(np.subtract(scores, medpy_scores)).max(0)
    print_table_header()
    note = f"largest differences: Dice {dice_difference:.1g}, HD95 {hd95_difference:.1g} mm"
    print_timings("scoring 8 organs", timings, {"MedPy": note})


def main() -> None:
    with TemporaryDirectory() as directory:
        paths = [Path(argument) for argument in sys.argv[1:]] or [
            write_organs(Path(directory, f"{name}.nii.gz"), seed) for seed, name in enumerate(("prediction", "label"))
        ]
        benchmark_evaluation(paths, Path(directory))


if __name__ == "__main__":
    main()
