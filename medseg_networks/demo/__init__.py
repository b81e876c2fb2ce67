"""A complete run, from a directory of scans to an overlay image, that needs no data and no download."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from medseg_networks.api import segment
from medseg_networks.bundle.create import create_bundle
from medseg_networks.bundle.train import train_bundle
from medseg_networks.demo.phantoms import LABELS, make_phantom, write_phantoms
from medseg_networks.evaluation.dice import compute_dice
from medseg_networks.rendering.overlay import add_scan_panel, render_overlay
from medseg_networks.utils.files import write_atomically


def _write_overlay(path: Path, scan: np.ndarray, truth: np.ndarray, mask: np.ndarray) -> None:
    middle = np.s_[:, :, scan.shape[2] // 2]
    panels = add_scan_panel(scan[middle], {"truth": truth[middle], "predicted": mask[middle]})
    with write_atomically(path) as temporary_path:
        render_overlay(scan[middle], panels).save(temporary_path)


def run_demo(overlay_path: Path, phantom_count: int) -> dict[str, float]:
    """Create a bundle for generated phantoms, train it, and segment an unseen phantom.

    Args:
        overlay_path: The PNG file for the middle slice with its true and predicted masks.
        phantom_count: The number of phantoms to train and validate on.

    Returns:
        The unseen phantom's Dice for each structure, and under "mean".
    """
    image, label = make_phantom(phantom_count)
    with TemporaryDirectory() as directory:
        bundle = Path(directory, "hearts")
        data = Path(directory, "data")
        write_phantoms(data, phantom_count)
        create_bundle(bundle, data, names=LABELS[1:])
        train_bundle(bundle, epochs=3, steps_per_epoch=50, batch_size=8, cache_dir=Path(directory, "cache"))
        mask = segment(bundle, image).mask
    truth = np.asarray(label.dataobj)
    _write_overlay(overlay_path, np.asarray(image.dataobj), truth, mask)
    scores = compute_dice(torch.from_numpy(mask), torch.from_numpy(truth), len(LABELS))
    return {"mean": float(scores.mean()), **dict(zip(LABELS[1:], scores.tolist(), strict=True))}
