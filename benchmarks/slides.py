"""python -m benchmarks.slides SLIDE [--labels LABELS] [--mpp N]

SLIDE is a real kidney slide that fits in memory. It is also segmented with MONAI's `PatchInferer`, and its tissue is
repeated to make the large slides.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from math import ceil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import fire
import imagecodecs
import numpy as np
import tifffile
import torch
from monai.inferers import AvgMerger, PatchInferer, SlidingWindowSplitter
from PIL import Image
from torch.nn import functional as F

from benchmarks.harness import (
    MEDSEG,
    MEDSEG_COMMAND,
    GetEntry,
    measure_peak_memory,
    print_table_header,
    print_timings,
    time_jobs,
)
from medseg_networks import load_weights
from medseg_networks.bundle.evaluate import evaluate_directories
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.io.slides.opening import open_slide, resolve_mpp
from medseg_networks.io.slides.slide import Slide
from medseg_networks.io.slides.tissue import is_tissue
from medseg_networks.io.slides.view import View

BUNDLE = get_shipped_directory("convwin_hubmap")
MPP = 0.5
TILE = 256
PATCH = 8192
LARGE = (30_000, 40_000)


def build_slide_pipeline(slide: Path, output: Path, mpp: float | None = None) -> GetEntry:
    options = {"dataset_dir": slide, "output_dir": output, "overwrite": True, "mpp": mpp}
    return build_workflow(BUNDLE, "inference", logs=False, **options).parser.get_parsed_content


def run_patch_inferer(slide: Slide, get_entry: GetEntry, output: Path) -> None:
    """Use MONAI's fastest method, which holds the image in memory. Only the mask is written."""
    network = get_entry("network").eval()
    device = get_entry("device")
    load_weights(network, get_entry("weights"))
    image = torch.from_numpy(slide.levels[0].read(slice(0, slide.shape[0]), slice(0, slide.shape[1])))
    image = F.interpolate(
        image.permute(2, 0, 1)[None], View(slide, get_entry("spacing")).shape, mode="bilinear", antialias=True
    )
    splitter = SlidingWindowSplitter(get_entry("roi_size"), get_entry("overlap"), pad_mode="constant")
    with torch.no_grad():
        scores = PatchInferer(splitter, AvgMerger, batch_size=16)(1 - image.to(device) / 255, network)
    mask = F.interpolate(scores[:, 1:] - scores[:, :1], slide.shape, mode="bilinear")[0, 0] > 0
    output.mkdir(exist_ok=True)
    tifffile.imwrite(output / Path(slide.source).name, mask.byte().cpu().numpy(), tile=(512, 512), compression="zlib")


def compare_with_patch_inferer(slide: Slide, labels: str | None, scratch: Path, rounds: int, mpp: float | None) -> None:
    get_entry = build_slide_pipeline(Path(slide.source), scratch / MEDSEG, mpp)
    jobs = {
        MEDSEG: get_entry("evaluator").run,
        "PatchInferer": partial(run_patch_inferer, slide, get_entry, scratch / "PatchInferer"),
    }
    seconds = time_jobs(jobs, rounds)
    dice = {}
    for pipeline in jobs if labels else ():
        with redirect_stdout(StringIO()):
            scores = evaluate_directories(
                scratch / pipeline, Path(str(labels)), scratch / "scores" / pipeline, BUNDLE.name
            )
        dice[pipeline] = f"Dice {100 * scores['summary']['mean']['dice']['mean']:.2f}"
    print_table_header()
    print_timings(f"{slide.size_text}, file to file", seconds, dice)


def find_tissue_patch(slide: Slide) -> Image.Image:
    """A square of `PATCH` pixels of `MPP` from where the slide has most tissue."""
    coarse = View(slide, PATCH * MPP / 8)
    fine = View(slide, MPP)
    tissue = torch.from_numpy(is_tissue(coarse.read(*(slice(0, side) for side in coarse.shape)))).float()
    density = F.avg_pool2d(tissue[None], 8, 1)[0]
    corner = np.minimum(
        np.multiply(np.unravel_index(int(density.argmax()), density.shape), PATCH // 8), np.subtract(fine.shape, PATCH)
    )
    return Image.fromarray(fine.read(*map(slice, corner.tolist(), (corner + PATCH).tolist())))


def write_large_slide(path: Path, patch: Image.Image, shape: tuple[int, int], steps: tuple[int, ...]) -> Path:
    """Write JPEG tiles as scanners do: the patch repeated within an ellipse, on slide background."""
    background = imagecodecs.jpeg_encode(np.full((TILE, TILE, 3), 230, np.uint8))

    def iter_tiles(step: int) -> Iterator[bytes]:
        count = PATCH // step // TILE
        tile_grid = np.asarray(patch.reduce(step)).reshape(count, TILE, count, TILE, 3).swapaxes(1, 2)
        encoded = [[imagecodecs.jpeg_encode(np.ascontiguousarray(tile), 80) for tile in row] for row in tile_grid]
        for row, column in np.ndindex(*(ceil(side // step / TILE) for side in shape)):
            block = (np.array([row, column]) * step // max(steps) + 0.5) * max(steps) * TILE  # the same in every level
            yield encoded[row % count][column % count] if np.hypot(*(2 * block / shape - 1)) < 1 else background

    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for step in steps:
            size = {"shape": (shape[0] // step, shape[1] // step, 3), "resolution": (1e4 / MPP / step,) * 2}
            storage = {"tile": (TILE, TILE), "compression": "jpeg", "subfiletype": int(step > 1), "metadata": None}
            tiff.write(iter_tiles(step), dtype=np.uint8, resolutionunit="CENTIMETER", **size, **storage)
    return path


def get_completion_time(scores: torch.Tensor) -> float:
    scores[0, 0, 0, 0].item()  # waits for a GPU
    return perf_counter()


def measure_network_fraction(slide: Path, output: Path) -> tuple[float, float]:
    """The seconds from file to files in a running program, and the fraction of them in which a `forward` is running."""
    get_entry = build_slide_pipeline(slide, output)
    events = []
    get_entry("network").register_forward_pre_hook(lambda *_: events.append((perf_counter(), 1)))
    get_entry("network").register_forward_hook(lambda _, __, scores: events.append((get_completion_time(scores), -1)))
    (seconds,) = time_jobs({"": get_entry("evaluator").run}, 1, warmup_rounds=0)[""]
    times, changes = np.array(sorted(events)).T
    return seconds, np.diff(times)[changes.cumsum()[:-1] > 0].sum() / seconds


def time_predict_command(slide: Path, output: Path, rounds: int) -> tuple[float, int]:
    """Return the median seconds and the peak memory of `medseg predict`."""
    command = [MEDSEG_COMMAND, "predict", BUNDLE, slide, "--output", output, "--overwrite"]
    peaks = []
    timings = time_jobs({MEDSEG: lambda: peaks.append(measure_peak_memory(command))}, rounds, warmup_rounds=0)
    return median(timings[MEDSEG]), max(peaks)


def benchmark_large_slides(slide: Slide, scratch: Path, rounds: int) -> None:
    patch = find_tissue_patch(slide)
    tenth = (round(LARGE[0] / 10**0.5), round(LARGE[1] / 10**0.5))
    print("\n| slide | `medseg predict` | peak | in a running program | in the network |\n|---|---|---|---|---|")
    for shape, steps in [(tenth, (1, 4, 16)), (LARGE, (1, 4, 16)), (tenth, (1,)), (LARGE, (1,))]:
        path = write_large_slide(scratch / "large.tif", patch, shape, steps)
        process_seconds, peak = time_predict_command(path, scratch / "large", rounds)
        measurements = [measure_network_fraction(path, scratch / "large") for _ in range(rounds)]
        seconds, fraction = np.median(measurements, axis=0)
        name = f"{shape[1]:,}×{shape[0]:,}, {'pyramid' if steps[1:] else 'no pyramid'}"
        cells = [name, f"{process_seconds:.1f} s", f"{peak / 1e9:.2f} GB", f"{seconds:.1f} s", f"{fraction:.0%}"]
        print("|", " | ".join(cells), "|", flush=True)


def main(slide: str, labels: str | None = None, mpp: float | None = None, rounds: int = 3) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    opened = resolve_mpp(open_slide(Path(slide).resolve()), mpp)
    with TemporaryDirectory() as scratch:
        compare_with_patch_inferer(opened, labels, Path(scratch), rounds, mpp)
        benchmark_large_slides(opened, Path(scratch), rounds)


if __name__ == "__main__":
    fire.Fire(main)
