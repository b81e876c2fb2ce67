"""Generated slides, and plain versions of what the package does with runs."""

import numpy as np
import tifffile
import torch
from scipy.ndimage import gaussian_filter

BACKGROUND, TISSUE, GLOMERULUS = (228, 226, 228), (200, 130, 200), (110, 40, 120)


def make_kidney(seed, shape=(330, 450), radius=18):
    """Dark discs in tissue that leaves the slide background on the left."""
    random = np.random.default_rng(seed)
    y, x = np.indices(shape)
    grid = np.stack(np.meshgrid(range(40, shape[0] - 30, 80), range(130, shape[1] - 30, 80)), -1).reshape(-1, 2)
    mask = np.any(
        [np.hypot(y - row, x - column) < radius for row, column in grid + random.integers(-12, 12, grid.shape)], 0
    )
    colours = np.array([BACKGROUND, TISSUE, GLOMERULUS])[(x > 90).astype(int) + mask]
    return (colours + random.integers(-8, 8, colours.shape)).astype(np.uint8), mask


def make_blobs(seed, shape, sigma=2.0):
    return gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma) > 0


def write_slide(path, pixels, mpp=3.0, levels=(1,), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for step in levels:
            stated = {"resolution": (1e4 / mpp / step,) * 2, "resolutionunit": "CENTIMETER"} if mpp else {}
            rows, columns = (side // step for side in pixels.shape[:2])
            level = pixels[: rows * step, : columns * step].reshape(rows, step, columns, step, -1).mean((1, 3)).round()
            tiff.write(level.astype(np.uint8), subfiletype=int(step > 1), metadata=None, **stated, **options)
    return path


def encode_kaggle_rle(mask):
    changes = np.flatnonzero(np.diff(np.concatenate([[0], mask.T.ravel(), [0]]))) + 1
    return " ".join(f"{first} {stop - first}" for first, stop in changes.reshape(-1, 2))


def make_square(name, x, y, side):
    ring = [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
    properties = {"classification": {"name": name}} if name else {}
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def segment_by_darkness(windows):
    """Stands for a network that finds the discs of `make_kidney`."""
    margin = 20 * (windows.float().mean(1, keepdim=True) - 0.475)
    return torch.cat([torch.zeros_like(margin), margin], 1)
