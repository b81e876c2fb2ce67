"""python -m benchmarks.cluster: the CPU time that the client and the scheduler spend on each case of a cohort."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import fire

from medseg_networks import predict
from medseg_networks.demo.phantoms import make_phantom


def measure_cpu_time(case_count: int, workers: int) -> float:
    """Return the CPU seconds of this process, which holds the client and the scheduler, for one cohort.

    The cases are links to one slice, as the workers' time is not counted.
    """
    with TemporaryDirectory() as name:
        directory = Path(name)
        make_phantom(0)[0].slicer[:, :, :1].to_filename(directory / "slice.nii")
        (directory / "cohort").mkdir()
        for index in range(case_count):
            (directory / f"cohort/{index}.nii").symlink_to(directory / "slice.nii")
        start = process_time()
        predict(
            "rlunet_acdc", directory / "cohort", directory / "out", workers=workers, mirror_axes=[], check_domain=False
        )
        return process_time() - start


def main(workers: int = 2) -> None:
    """Print the rows of a Markdown table: the cases, the CPU seconds, and the milliseconds for each case."""
    logging.disable(logging.WARNING)
    measure_cpu_time(1, workers)  # Imports are not counted.
    for case_count in (200, 2000):
        seconds = measure_cpu_time(case_count, workers)
        print(f"| {case_count:,} | {seconds:.1f} | {1000 * seconds / case_count:.1f} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
