"""Synthetic volumes that imitate short-axis cardiac MR."""

from pathlib import Path

import nibabel as nib
import numpy as np
from skimage.filters import gaussian

from medseg_networks.bundle.presets.acdc import RLUNET_ACDC

LABELS = RLUNET_ACDC.labels


def make_phantom(seed: int) -> tuple[nib.Nifti1Image, nib.Nifti1Image]:
    """Generate a scan with a ring-shaped myocardium, its cavity and a crescent-shaped right ventricle.

    Args:
        seed: Determines the shape, the spacing, the geometry and the noise.

    Returns:
        The scan and its label map.
    """
    random = np.random.default_rng(seed)
    shape = (*random.integers(80, 100, 2), 8)
    pixel_size = random.uniform(1.8, 2.2)
    spacing = (pixel_size, pixel_size, 10.0)
    x, y, z = np.meshgrid(*((np.arange(n) - n / 2) * mm for n, mm in zip(shape, spacing, strict=True)), indexing="ij")
    position = x + 1j * y
    offset = (position - complex(*random.uniform(-15, 15, 2))) / (random.uniform(20, 27) * (1 - z / 160))
    label = np.zeros(shape, np.uint8)
    label[abs(offset - 1.2 * np.exp(2j * np.pi * random.random())) < 1.2] = 1
    label[abs(offset) < 1.4] = 2
    label[abs(offset) < 1] = 3

    texture = gaussian(random.normal(size=shape), (4, 4, 1))
    body = (abs(position) < 85) * (0.4 + 0.1 * texture / texture.std())
    tissue = np.where(label > 0, np.array([0, 0.8, 0.2, 0.9])[label], body)
    scan = abs(gaussian(tissue, (0.7, 0.7, 0)) + random.normal(0, 0.05, shape)) * random.uniform(300, 1200)
    affine = np.diag([-spacing[0], -spacing[1], spacing[2], 1])
    return nib.Nifti1Image(scan.astype(np.int16), affine), nib.Nifti1Image(label, affine)


def write_phantoms(directory: Path, count: int, first_seed: int = 0) -> None:
    """Write `phantom<seed>.nii.gz` and `phantom<seed>_gt.nii.gz` for consecutive seeds.

    Args:
        directory: The output directory, which is created.
        count: The number of phantoms.
        first_seed: The seed of the first phantom.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(first_seed, first_seed + count):
        for image, suffix in zip(make_phantom(seed), ("", "_gt"), strict=True):
            image.to_filename(directory / f"phantom{seed}{suffix}.nii.gz")
