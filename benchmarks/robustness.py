"""python -m benchmarks.robustness BUNDLE DATA: validation Dice, unchanged and under simulated domain shifts."""

from collections.abc import Callable

import fire
import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import voxel_sizes

from benchmarks.changes import BY_MODALITY, Scan
from medseg_networks import load_weights
from medseg_networks.bundle.registry import locate_bundle
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.evaluation.dice import compute_dice
from medseg_networks.transforms.loading import get_affine


def main(bundle: str, data: str) -> None:
    """Print the rows of a Markdown table."""
    get_entry = build_workflow(locate_bundle(bundle), "train", dataset_dir=data).parser.get_parsed_content
    network = get_entry("network").eval()
    modality = get_entry("modality")
    load_weights(network, get_entry("weights"))

    def score_case(case: dict[str, MetaTensor], change: Callable[..., Scan]) -> np.ndarray:
        stored = case["image"].numpy().astype(np.float32), case["label"].numpy()
        image, label, spacing = change(*stored, voxel_sizes(get_affine(case["image"])))
        voxels = torch.tensor(image.copy(), dtype=torch.uint8 if modality == "SM" else torch.float32)
        scan = MetaTensor(voxels, torch.tensor(np.diag([*spacing, 1])))
        mask = get_entry("validate#inferer")(scan[None].to(get_entry("device")), network)[0].cpu().as_tensor()
        return compute_dice(
            mask, torch.tensor(label.copy()), len(get_entry("labels")), get_entry("regions", default=None)
        )

    cases = get_entry("validate#dataset").prepare()
    for name, change in {"unchanged": lambda *scan: scan, **BY_MODALITY[modality]}.items():
        scores = [score_case(case, change) for case in cases]
        print(f"| {name} | {100 * np.nanmean(scores, 0).mean():.1f} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
