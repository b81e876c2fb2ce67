"""The papers' networks compared with Swin-Unet, with random weights."""

from functools import partial

import torch

from benchmarks.harness import print_timings, time_jobs
from medseg_networks import ConvWinUNet, RLUNet
from medseg_networks.inference.volumes import SliceWindowInferer
from medseg_networks.transforms.model_space import ModelSpace
from medseg_networks.utils.device import best_device

SLICES = 20
SIZE = (224, 224)
CLASSES = 9


def benchmark_networks(rounds: int) -> None:
    """Swin-Unet runs as its authors run it, in float32 and one slice at a time. The others run as in the inferer."""
    device = best_device()
    slices = torch.rand(SLICES, 1, *SIZE, device=device)
    inferer = SliceWindowInferer(ModelSpace(1, (0, 1), False), SIZE, verify=False)
    swin = RLUNet(1, CLASSES, block="swin", decoder="mirror").to(device).eval()
    runners = {
        name: (inferer.wrap_network(kind(1, CLASSES).to(device).eval(), name), inferer.get_batch_size(device))
        for name, kind in (("RL-Unet", RLUNet), ("ConvWin-UNet", ConvWinUNet))
    }

    @torch.no_grad()
    def run_batches(network: torch.nn.Module, batch_size: int) -> None:
        for batch in slices.split(batch_size):
            network(batch)

    jobs = {name: partial(run_batches, *runner) for name, runner in (runners | {"Swin-Unet": (swin, 1)}).items()}
    print_timings("a slice of 224², at the papers' size", time_jobs(jobs, rounds), item_count=SLICES)
