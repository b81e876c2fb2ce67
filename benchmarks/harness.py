"""Building the compared pipelines, timing them, and printing the results."""

import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from threading import Event, Thread
from time import perf_counter
from typing import Any

import monai
import psutil
import torch
from monai.bundle import ConfigParser

from medseg_networks.bundle.description import read_config
from medseg_networks.bundle.registry import get_shipped_directory

CARDIAC_BUNDLE = get_shipped_directory("rlunet_acdc")
ULTRASOUND_BUNDLE = get_shipped_directory("rlunet_busi")
CT_BUNDLE = get_shipped_directory("rlunet_synapse")
MEDSEG = "medseg"
STOCK = "stock MONAI"
PIPELINES = (MEDSEG, STOCK)
MEDSEG_COMMAND = Path(sys.executable).with_name("medseg")
MEMORY_SAMPLING_SECONDS = 0.05

Timings = dict[str, list[float]]  # the seconds of each round, by job
GetEntry = Callable[..., Any]


def describe_machine() -> str:
    """Name the device and the versions that the timings depend on."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, MONAI {monai.__version__}"


def list_config_files(bundle: Path, pipeline: str, config_names: str) -> list[str]:
    """Return the files to merge. `config_names` is a workflow and its overlays, separated by spaces."""
    names = config_names.split()
    files = [bundle / "configs" / f"{name}.json" for name in names]
    if pipeline == STOCK:
        files.append(Path(__file__).with_name(f"stock_{names[0]}.yaml"))
        if names[0] == "inference" and read_config(files[0])["spacing"] is None:
            files.append(Path(__file__).with_name("stock_images.yaml"))
    return [str(file) for file in files]


def build_pipeline(bundle: Path, pipeline: str, config_names: str, options: Mapping[str, Any]) -> GetEntry:
    """Return a function that gives the pipeline's components by their config ids."""
    parser = ConfigParser()
    parser.read_config(list_config_files(bundle, pipeline, config_names))
    parser.update({"bundle_root": str(bundle), **options})
    return parser.get_parsed_content


def time_jobs(jobs: Mapping[str, Callable[[], object]], rounds: int, warmup_rounds: int = 1) -> Timings:
    """Time the jobs round-robin, so that a drift of the machine affects all alike."""
    timings: Timings = {name: [] for name in jobs}
    for _ in range(rounds + warmup_rounds):
        for name, job in jobs.items():
            start = perf_counter()
            job()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            timings[name].append(perf_counter() - start)
    return {name: seconds[warmup_rounds:] for name, seconds in timings.items()}


def measure_peak_memory(command: Sequence[object], environment: Mapping[str, str] | None = None) -> int:
    """Run a command, and return the peak resident memory of its process tree in bytes."""
    arguments = [str(argument) for argument in command]
    process = subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    finished = Event()
    samples = [0]

    def sample_memory(root: psutil.Process) -> None:
        while not finished.wait(MEMORY_SAMPLING_SECONDS):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(member.memory_info().rss for member in (root, *root.children(recursive=True))))

    Thread(target=sample_memory, args=(psutil.Process(process.pid),)).start()
    try:
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, process.args)
    finally:
        finished.set()
    return max(samples)


def print_table_header() -> None:
    """Begin the Markdown table that `print_timings` continues."""
    print("| task | pipeline | seconds | ratio | note |\n|---|---|---|---|---|")


def print_timings(task: str, timings: Timings, notes: Mapping[str, str] | None = None, item_count: int = 1) -> None:
    """Print each job's median and range per item, and the ratio of its median to the first job's."""
    baseline = median(next(iter(timings.values())))
    for index, (name, seconds) in enumerate(timings.items()):
        spread = f" ({min(seconds) / item_count:.3g}–{max(seconds) / item_count:.3g})" if len(seconds) > 1 else ""
        cells = [
            "" if index else task,
            name,
            f"{median(seconds) / item_count:.4g}{spread}",
            f"{median(seconds) / baseline:.2f}×",
            (notes or {}).get(name, ""),
        ]
        print("|", " | ".join(cells), "|", flush=True)
