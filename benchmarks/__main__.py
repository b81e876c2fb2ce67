"""python -m benchmarks CT LABEL ACDC BUSI --nnunet ENVIRONMENT"""

import logging
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import fire

from benchmarks.harness import describe_machine, print_table_header
from benchmarks.inference import benchmark_cardiac_scans, benchmark_ct, benchmark_loaded_ct, benchmark_ultrasound
from benchmarks.networks import benchmark_networks
from benchmarks.training import benchmark_training
from medseg_networks.datasets.case import Case
from medseg_networks.errors import check_choice
from medseg_networks.utils.device import best_device, select_dtype


def main(ct: str, label: str, acdc: str, busi: str, nnunet: str = "", rounds: int = 3, only: str = "") -> None:
    """Print a Markdown table of the timings of medseg and its peers.

    Args:
        ct: An abdominal CT as .nii.gz.
        label: Its organs, numbered as `rlunet_synapse` numbers them.
        acdc: The directory of the ACDC data set.
        busi: The directory of the BUSI data set.
        nnunet: A virtual environment that has nnunetv2. Without it, that peer is omitted.
        rounds: The number of timed repetitions.
        only: Some of loaded, ct, hearts, images, networks and training, joined by +.
    """
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    case = Case(image=str(Path(ct).resolve()), label=str(Path(label).resolve()))
    acdc_directory = Path(acdc).resolve()
    nnunet_environment = Path(nnunet).resolve() if nnunet else None
    with TemporaryDirectory() as directory:
        scratch = Path(directory)
        benchmarks = {
            "loaded": lambda: benchmark_loaded_ct(case, scratch, rounds),
            "ct": lambda: benchmark_ct(case, scratch, rounds, nnunet_environment),
            "hearts": lambda: benchmark_cardiac_scans(acdc_directory, scratch, rounds),
            "images": lambda: benchmark_ultrasound(Path(busi).resolve(), scratch, rounds),
            "networks": lambda: benchmark_networks(rounds),
            "training": lambda: benchmark_training(acdc_directory, scratch, rounds, best_device().type == "cuda"),
        }
        selected = only.split("+") if only else list(benchmarks)
        for name in selected:
            check_choice("only", name, tuple(benchmarks))
        print(f"{describe_machine()}, {select_dtype(best_device())}; median (range) of {rounds} rounds\n")
        print_table_header()
        for name in selected:
            benchmarks[name]()


if __name__ == "__main__":
    fire.Fire(main)
