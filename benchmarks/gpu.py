"""python -m benchmarks.gpu: the GPU benchmarks, on generated data."""

import logging
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import fire
import numpy as np

from benchmarks.harness import CT_BUNDLE, MEDSEG, describe_machine, print_table_header, print_timings, time_jobs
from benchmarks.training import benchmark_training
from medseg_networks import Predictor
from medseg_networks.demo.phantoms import write_phantoms
from medseg_networks.utils.device import best_device, select_dtype

CT_SHAPE = (512, 512, 150)
CT_SPACING = (0.75, 0.75, 3.0)
BODY_RADII = (175, 130)  # in mm
PHANTOM_COUNT = 64


def generate_ct() -> tuple[np.ndarray, np.ndarray]:
    """Return the HU and the affine of an elliptic cylinder of soft tissue in air, of the size of an abdomen."""
    x, y = np.ogrid[: CT_SHAPE[0], : CT_SHAPE[1]]
    radius = np.hypot(
        (x - CT_SHAPE[0] / 2) * CT_SPACING[0] / BODY_RADII[0], (y - CT_SHAPE[1] / 2) * CT_SPACING[1] / BODY_RADII[1]
    )
    section = np.select([radius < 0.1, radius < 0.85, radius < 1], [400, 60, -100], -1000).astype(np.int16)
    noise = np.random.default_rng(0).integers(-20, 20, CT_SHAPE, np.int16)
    return np.asfortranarray(section[..., None] + noise), np.diag([*CT_SPACING, 1.0])


def benchmark_ct_array(rounds: int) -> None:
    """Time a loaded `Predictor` from an array in RAM to its mask. The generated CT would fail the anatomy check."""
    predictor = Predictor(CT_BUNDLE, check_domain=False)
    timings = time_jobs({MEDSEG: partial(predictor, *generate_ct())}, rounds)
    print_timings(f"a generated {'×'.join(map(str, CT_SHAPE))} CT, from array to mask", timings)


def run_benchmarks(rounds: int = 5) -> None:
    """Print a Markdown table of paper-size training against eager fp32 with MONAI's loader, and of one CT.

    Args:
        rounds: the number of timed repetitions.
    """
    device = best_device()
    if device.type != "cuda":
        raise SystemExit("this benchmark needs a usable CUDA device")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(f"{describe_machine()}, {select_dtype(device)}; median (range) of {rounds} rounds\n")
    print_table_header()
    with TemporaryDirectory() as scratch:
        write_phantoms(data := Path(scratch, "phantoms"), PHANTOM_COUNT)
        benchmark_training(data, Path(scratch), rounds, paper=True)
    benchmark_ct_array(rounds)


if __name__ == "__main__":
    fire.Fire(run_benchmarks)
