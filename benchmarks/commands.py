"""python -m benchmarks.commands CT ACDC BRATS BUSI: each command for a usual input and for ten times as much."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import fire
import nibabel as nib
import numpy as np

from benchmarks.harness import MEDSEG_COMMAND, measure_peak_memory
from tests.dicom import make_slices, write_files

Task = tuple[str, list[object]]  # a name, and the arguments of `medseg`


def copy_directories(sources: Sequence[Path], directory: Path) -> Path:
    """Copy each of `sources` into `directory`."""
    for source in sources:
        shutil.copytree(source, directory / source.name)
    return directory


def write_dicom_series(ct: Path, directory: Path, factor: int) -> Path:
    """Write the CT with each slice divided into `factor` thinner ones."""
    image = nib.load(ct)
    voxels = np.asarray(image.dataobj, np.int16).repeat(factor, 2)
    write_files(directory, make_slices(voxels, image.affine @ np.diag([1, 1, 1 / factor, 1]), "CT"))
    return directory


def iter_tasks(ct: Path, acdc: Path, brats: Path, busi: Path, scratch: Path, factor: int) -> Iterator[Task]:
    """Yield the commands in an order in which the later ones read the output of the earlier ones."""
    series = write_dicom_series(ct, scratch / "dicom", factor)
    for name in ("nifti", "dicom-seg", "rtstruct"):
        arguments = ["predict", "rlunet_synapse", series, "--format", name, "--output", scratch / name]
        yield f"the CT as DICOM, to `{name}`", arguments
    tumours = sorted(brats.iterdir())[:factor]
    yield "one BraTS case", ["predict", "rlunet_brats", *tumours, "--output", scratch / "brats"]
    images = sorted(busi.rglob("*).png"))[: 50 * factor]
    yield "50 BUSI images", ["predict", "rlunet_busi", *images, "--output", scratch / "busi"]
    hearts = copy_directories(sorted(acdc.glob("patient*"))[: 10 * factor], scratch / "acdc")
    masks = scratch / "masks"
    scores = scratch / "scores"
    yield "10 ACDC patients", ["predict", "rlunet_acdc", hearts, "--output", masks]
    yield "`report` of those", ["report", masks]
    yield "`evaluate` of those", ["evaluate", masks, hearts, "--output", scores]
    yield (
        "`compare` of two such evaluations",
        [
            *("compare", scores, shutil.copytree(scores, scratch / "other_scores")),
            *("--output", scratch / "comparison"),
        ],
    )
    yield "`check` of those", ["check", hearts]
    yield "`new` for those", ["new", scratch / "bundle", "--data", hearts]


def main(ct: str, acdc: str, brats: str, busi: str) -> None:
    """Print a Markdown table of the seconds and the peak memory of each whole process.

    Args:
        ct: An abdominal CT as NIfTI.
        acdc: The directory of ACDC's 100 training patients.
        brats: A directory with at least ten BraTS cases.
        busi: The directory of the BUSI data set.
    """
    cells: dict[str, list[str]] = {}
    for factor in (1, 10):
        with TemporaryDirectory() as scratch:
            for name, arguments in iter_tasks(Path(ct), Path(acdc), Path(brats), Path(busi), Path(scratch), factor):
                start = perf_counter()
                peak = measure_peak_memory([MEDSEG_COMMAND, *arguments])
                cells.setdefault(name, []).append(f"{perf_counter() - start:.1f} s, {peak / 1e9:.2f} GB")
    print("| task | usual | ten times that |\n|---|---|---|")
    for name, row in cells.items():
        print("|", " | ".join([name, *row]), "|")


if __name__ == "__main__":
    fire.Fire(main)
