"""Inference from file to file, with each pipeline's default settings."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from nibabel.processing import resample_to_output

from benchmarks.harness import (
    CARDIAC_BUNDLE,
    CT_BUNDLE,
    MEDSEG,
    MEDSEG_COMMAND,
    PIPELINES,
    STOCK,
    ULTRASOUND_BUNDLE,
    build_pipeline,
    list_config_files,
    measure_peak_memory,
    print_timings,
    time_jobs,
)
from benchmarks.nnunet import FAST_SPACING, NnUNet
from medseg_networks import Predictor
from medseg_networks.bundle.presets.synapse import RLUNET_SYNAPSE
from medseg_networks.datasets.case import Case
from medseg_networks.evaluation.dice import compute_dice
from medseg_networks.io.formats import get_stem
from medseg_networks.utils.device import best_device

COHORT_SIZE = 10
IMAGE_COUNT = 500
THINNING = 6
PREDICT = "`medseg predict`"
LESS_MIRRORING = ({"mirror_axes": [0]}, {"mirror_axes": []})
Options = Mapping[str, object]
Commands = Mapping[str, Callable[[], int]]  # each runs a process and returns its peak memory


def compute_mean_dice(cases: Sequence[Case], mask_directory: Path) -> float:
    """Return the mean over the cases and their structures, in percent."""
    scores = []
    for case in cases:
        paths = [mask_directory / f"{get_stem(Path(case['image']))}_seg.nii.gz", case["label"]]
        mask, truth = (torch.from_numpy(np.asarray(nib.load(path).dataobj, np.uint8)) for path in paths)
        scores.append(np.nanmean(compute_dice(mask, truth, 255)))
    return 100 * float(np.mean(scores))


def build_evaluator_jobs(
    bundle: Path, scans: Sequence[object], scratch: Path, variants: Sequence[Options] = ()
) -> dict[str, Callable[[], None]]:
    """Return each pipeline, and medseg with each of `variants`, as a function that writes masks under `scratch`."""
    pipelines: dict[str, tuple[str, Options]] = {name: (name, {}) for name in PIPELINES}
    pipelines |= {f"{MEDSEG} with {variant}": (MEDSEG, variant) for variant in variants}
    jobs = {}
    for name, (pipeline, variant) in pipelines.items():
        options = {"dataset_dir": scans, "output_dir": str(scratch / bundle.name / name), "overwrite": True, **variant}
        jobs[name] = build_pipeline(bundle, pipeline, "inference", options)("evaluator").run
    return jobs


def time_in_process(
    task: str, bundle: Path, cases: Sequence[Case], scratch: Path, rounds: int, variants: Sequence[Options] = ()
) -> None:
    """Time the pipelines from file to file, without imports and start-up."""
    timings = time_jobs(build_evaluator_jobs(bundle, [case["image"] for case in cases], scratch, variants), rounds)
    notes = {name: f"Dice {compute_mean_dice(cases, scratch / bundle.name / name):.2f}" for name in timings}
    print_timings(f"{task}, in a running program", timings, notes)


def time_array_to_mask(scan: Path, rounds: int) -> None:
    """Time a `Predictor` on a scan in memory, with every check and measurement."""
    image = nib.load(scan)
    job = partial(Predictor(CT_BUNDLE), np.array(image.dataobj), image.affine)
    print_timings("the CT, array to mask", time_jobs({MEDSEG: job}, rounds))


def build_commands(bundle: Path, scans: Sequence[object], scratch: Path) -> Commands:
    """Return the command lines that segment `scans`."""

    def build_bundle_command(pipeline: str) -> list[object]:
        options = {
            "config_file": list_config_files(bundle, pipeline, "inference"),
            "bundle_root": bundle,
            "dataset_dir": [str(scan) for scan in scans],
            "output_dir": scratch / bundle.name / pipeline,
            "overwrite": True,
        }
        return [sys.executable, "-m", "monai.bundle", "run", *(f"--{name}={value}" for name, value in options.items())]

    predict = [MEDSEG_COMMAND, "predict", bundle, *scans, "--overwrite", "--output", scratch / bundle.name / MEDSEG]
    return {
        PREDICT: partial(measure_peak_memory, predict),
        "medseg by `monai.bundle run`": partial(measure_peak_memory, build_bundle_command(MEDSEG)),
        STOCK: partial(measure_peak_memory, build_bundle_command(STOCK)),
    }


def time_processes(task: str, commands: Commands, rounds: int, slow_commands: Commands) -> None:
    """Time whole processes. `slow_commands` run only once."""
    peaks: dict[str, list[int]] = defaultdict(list)

    def record_peak(name: str, command: Callable[[], int]) -> None:
        peaks[name].append(command())

    timings = {}
    for group, round_count in ((commands, rounds), (slow_commands, 1)):
        jobs = {name: partial(record_peak, name, command) for name, command in group.items()}
        timings |= time_jobs(jobs, round_count, warmup_rounds=0)
    print_timings(task, timings, {name: f"{max(sizes) / 1e9:.2f} GB" for name, sizes in peaks.items()})


def copy_scan(scan: Path, directory: Path, count: int) -> list[Path]:
    """Make `count` copies, with the file names that nnU-Net requires."""
    directory.mkdir()
    return [shutil.copyfile(scan, directory / f"ct{index}_0000.nii.gz") for index in range(count)]


def prepare_nnunet_2d(environment: Path, case: Case, scratch: Path) -> Callable[[], int]:
    """Return the command that segments the case with the untrained 2D network that nnU-Net plans for it."""
    peer = NnUNet(environment, scratch / "nnunet")
    peer.prepare_dataset([case], RLUNET_SYNAPSE.labels, "CT", None)
    peer.train()
    copy_scan(Path(case["image"]), scratch / "nnunet/scans", 1)
    return partial(peer.predict, scratch / "nnunet/scans", scratch / "nnunet/masks", best_device().type, False)


def prepare_nnunet_fast(environment: Path, case: Case, scratch: Path) -> Callable[[], int]:
    """The same with the shape of TotalSegmentator's `--fast`. Resampling to its 3 mm and back is not timed."""
    directory = scratch / "nnunet_fast"
    directory.mkdir()
    for key in ("image", "label"):
        resample_to_output(nib.load(case[key]), FAST_SPACING, 0, "nearest").to_filename(directory / f"{key}.nii.gz")
    peer = NnUNet(environment, directory, "3d_fullres")
    coarse = Case(image=directory / "image.nii.gz", label=directory / "label.nii.gz")
    peer.prepare_dataset([coarse], RLUNET_SYNAPSE.labels, "CT", None)
    peer.use_fast_shape()
    peer.train()
    copy_scan(directory / "image.nii.gz", directory / "scans", 1)
    return partial(peer.predict, directory / "scans", directory / "masks", best_device().type, False)


def write_variants(scan: Path, directory: Path) -> dict[str, Path]:
    """Write a CT with thinner slices, and one that is extended by mirror images of its first slices, as legs."""
    image = nib.as_closest_canonical(nib.load(scan))
    voxels = np.asarray(image.dataobj).astype(np.int16)
    count = voxels.shape[2]
    legs = np.pad(voxels[..., : count // 10], ((0, 0), (0, 0), (2 * count - count // 10, 0)), "symmetric")
    thin_affine = image.affine @ np.diag([1, 1, 1 / THINNING, 1])
    variants = {
        f"in {THINNING} times as many slices": nib.Nifti1Image(voxels.repeat(THINNING, 2), thin_affine),
        "three times as long": nib.Nifti1Image(np.concatenate([legs, voxels], 2), image.affine),
    }
    paths = {name: directory / f"variant{index}.nii.gz" for index, name in enumerate(variants)}
    for name, variant in variants.items():
        variant.to_filename(paths[name])
    return paths


def benchmark_ct(case: Case, scratch: Path, rounds: int, nnunet: Path | None) -> None:
    """Time one CT, its variants, and a cohort of its copies."""
    scan = Path(case["image"])
    commands = dict(build_commands(CT_BUNDLE, [scan], scratch))
    for name, path in write_variants(scan, scratch).items():
        commands[f"{PREDICT}, {name}"] = build_commands(CT_BUNDLE, [path], scratch)[PREDICT]
    cohort = copy_scan(scan, scratch / "cohort", COHORT_SIZE)
    slow_commands = {STOCK: commands.pop(STOCK)}
    slow_commands[f"{PREDICT}, {COHORT_SIZE} copies"] = build_commands(CT_BUNDLE, cohort, scratch)[PREDICT]
    if nnunet:
        slow_commands["nnU-Net 2D"] = prepare_nnunet_2d(nnunet, case, scratch)
        slow_commands["nnU-Net 3D at 3 mm"] = prepare_nnunet_fast(nnunet, case, scratch)
    time_processes("one CT", commands, rounds, slow_commands)


def benchmark_loaded_ct(case: Case, scratch: Path, rounds: int) -> None:
    """Time one CT in a running program."""
    time_in_process("the CT", CT_BUNDLE, [case], scratch, rounds)
    time_array_to_mask(Path(case["image"]), rounds)


def benchmark_cardiac_scans(data: Path, scratch: Path, rounds: int) -> None:
    """Time the validation scans of ACDC."""
    cases = build_pipeline(CARDIAC_BUNDLE, MEDSEG, "train", {"dataset_dir": str(data)})("split").cases("validation")
    scans = [case["image"] for case in cases]
    time_in_process(f"{len(scans)} cardiac scans", CARDIAC_BUNDLE, cases, scratch, rounds, LESS_MIRRORING)
    time_processes(f"{len(scans)} cardiac scans", build_commands(CARDIAC_BUNDLE, scans, scratch), rounds, {})
    import_monai = {"`import monai`": partial(measure_peak_memory, [sys.executable, "-c", "import monai"])}
    time_processes(
        "one cardiac scan", {**build_commands(CARDIAC_BUNDLE, scans[:1], scratch), **import_monai}, rounds, {}
    )


def benchmark_ultrasound(data: Path, scratch: Path, rounds: int) -> None:
    """Time the first images of BUSI. They include training images, so no Dice is given."""
    images = sorted(data.rglob("*).png"))[:IMAGE_COUNT]
    jobs = build_evaluator_jobs(ULTRASOUND_BUNDLE, list(map(str, images)), scratch)
    print_timings(f"{len(images)} ultrasound images, in a running program", time_jobs(jobs, rounds, warmup_rounds=0))
