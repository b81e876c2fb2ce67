"""Imitations of other scanners, protocols and stains. They fraction no code with the training augmentations.

Each takes an image (channels, slices, rows, columns), its label and its spacing. Slides have no slice axis.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import ndimage
from skimage import color

Scan = tuple[np.ndarray, np.ndarray, np.ndarray]

# Usual HU without contrast agent, of the Synapse bundles' labels from 1 on.
UNENHANCED_HU = (42, 15, 32, 32, 55, 42, 46, None)


def remove_contrast(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    """Cap each organ at its unenhanced HU, and other soft tissue at that of muscle. The noise is kept."""
    smooth = ndimage.gaussian_filter(image, (0, 0, 1.5, 1.5))
    unenhanced = np.where(smooth < 240, np.minimum(smooth, 55), smooth)
    for value, limit in enumerate(UNENHANCED_HU, 1):
        unenhanced[label == value] = np.minimum(smooth[label == value], limit or 55)
    return unenhanced + (image - smooth).clip(-15, 15), label, spacing


def merge_slices(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    return ndimage.convolve1d(image, [0.25, 0.5, 0.25], 1)[:, ::2], label[:, ::2], spacing * (2, 1, 1)


def crop_field_of_view(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    rows, columns = (slice(side // 8, -side // 8) for side in label.shape[-2:])
    return image[..., rows, columns], label[..., rows, columns], spacing


def pad_field_of_view(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    margins = ((0, 0), (0, 0), (40, 120), (120, 40))
    return np.pad(image, margins, constant_values=-1024), np.pad(label, margins), spacing


def scale_spacing(factor: float, image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    return image, label, spacing * (1, factor, factor)


def add_noise(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    noise = np.random.default_rng(0).standard_normal(image.shape, np.float32)
    return image + 0.05 * np.percentile(image - image.min(), 99) * noise * (image != 0), label, spacing


def flip_axis(axis: int, image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    return np.flip(image, axis), np.flip(label, axis), spacing


def rotate_slices(degrees: float, image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    return ndimage.rotate(image, degrees, (2, 3), order=1), ndimage.rotate(label, degrees, (2, 3), order=0), spacing


def apply_bias_field(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    """Simulate a coil in one corner: the signal falls to a third in the opposite one."""
    rows, columns = np.meshgrid(*(np.linspace(0, 1, side) for side in label.shape[-2:]), indexing="ij")
    return image / (1 + rows**2 + columns**2), label, spacing


def add_bright_tail(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    """Simulate raw scanner units, with a long bright tail."""
    fraction = image / image.max((1, 2, 3), keepdims=True)
    return 900 * (fraction + fraction**6), label, spacing


def apply_gamma(power: float, image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    return image.max() * (image / image.max()) ** power, label, spacing


def replace_stain(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    """Render the density of the PAS dye in the colour of eosin."""
    dyes = color.separate_stains(image / np.float32(255), color.hpx_from_rgb, channel_axis=0)
    dyes[2] = 0
    return 255 * color.combine_stains(dyes, color.rgb_from_hed, channel_axis=0), label, spacing


def blur_slices(image: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> Scan:
    return ndimage.gaussian_filter(image, 1, axes=(-2, -1)), label, spacing


BY_MODALITY: dict[str, dict[str, Callable[..., Scan]]] = {
    "CT": {
        "without contrast": remove_contrast,
        "slices twice as thick": merge_slices,
        "field of view cut by a quarter": crop_field_of_view,
        "field of view widened off centre": pad_field_of_view,
        "a fifth smaller": partial(scale_spacing, 0.8),
        "a quarter larger": partial(scale_spacing, 1.25),
        "noise of 5 %": add_noise,
    },
    "MR": {
        "mirrored": partial(flip_axis, 2),
        "slices reversed": partial(flip_axis, 1),
        "rotated by 30°": partial(rotate_slices, 30),
        "bias field to a third": apply_bias_field,
        "raw intensities": add_bright_tail,
        "noise of 5 %": add_noise,
    },
    "US": {
        "mirrored": partial(flip_axis, 2),
        "brighter": partial(apply_gamma, 0.6),
        "darker": partial(apply_gamma, 1.6),
        "bias field to a third": apply_bias_field,
        "noise of 5 %": add_noise,
    },
    "SM": {
        "eosin's colour for PAS": replace_stain,
        "half the stain": partial(apply_gamma, 0.5),
        "twice the stain": partial(apply_gamma, 2),
        "out of focus": blur_slices,
    },
}
