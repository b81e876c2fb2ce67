"""Segment one scan with a model from `medseg export --format onnx`, without medseg-networks, torch or MONAI.

    pip install onnxruntime nibabel pillow scikit-image
    python onnx_inference.py MODEL.onnx SCAN MASK [--mpp N]

SCAN is a NIfTI volume (4D for several channels, in the model's order), a 2D image, or a tile of a slide. Every setting
comes from the model's `interface` metadata. Unlike `medseg predict`, this script does not check its input.
"""

import argparse
import json
from itertools import product
from typing import Any

import nibabel as nib
import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from skimage.transform import resize

Settings = dict[str, Any]


def scale_intensity(channel: np.ndarray, scaling: Settings) -> np.ndarray:
    """Map the scaling's range to 0…1. The upper percentile counts only the values above the lower one."""
    low, high = scaling["range"]
    if scaling["method"] == "percentiles":
        low = np.percentile(channel, low)
        high = np.percentile(channel[channel > low], high)
    return ((channel - low) / (high - low)).clip(0, 1).astype(np.float32)


def resample_channels(volume: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample (channels, slices, rows, columns) linearly over the same field of view."""
    return np.stack([resize(channel, shape, order=1, mode="edge") for channel in volume])


def prepare_input(volume: np.ndarray, spacing: np.ndarray, settings: Settings) -> np.ndarray:
    """Scale and resample (channels, slices, rows, columns), and append the channels of neighbouring slices."""
    extent = np.array(volume.shape[1:]) * spacing
    slice_spacing = settings.get("slice_spacing") or spacing[0]
    if len(settings["window"]) == 2:  # Thicker slices are kept.
        slice_spacing = max(slice_spacing, spacing[0])
    size = np.round(extent[1:] / settings["spacing"]) if settings["spacing"] else settings["window"][-2:]
    shape = (max(1, round(extent[0] / slice_spacing)), int(size[0]), int(size[1]))
    volume = resample_channels(np.stack([scale_intensity(channel, settings["scaling"]) for channel in volume]), shape)
    steps = [round(offset / slice_spacing) for offset in settings["slice_offsets"]]
    return np.concatenate([volume.take(np.arange(shape[0]) + step, axis=1, mode="clip") for step in steps])


def predict_logits(session: onnxruntime.InferenceSession, volume: np.ndarray, interface: Settings) -> np.ndarray:
    """Average the logits of overlapping windows with Gaussian weights. A 2D window is a slab of one slice."""
    settings = interface["input"]
    window = np.array([1, *settings["window"]][-3:])
    shape = np.array(volume.shape[1:])
    margin = np.maximum(window - shape, 0)
    padded = np.pad(volume, [(0, 0), *((total // 2, total - total // 2) for total in margin)])
    travel = shape + margin - window
    counts = np.ceil(travel / np.maximum(1, window * (1 - settings["overlap"]))).astype(int) + 1
    offsets = [np.linspace(0, last, count).round().astype(int) for last, count in zip(travel, counts, strict=True)]
    distances = np.meshgrid(*((np.arange(side) + 0.5) / side - 0.5 for side in window), indexing="ij")
    weight = np.exp(-32 * np.square(distances).sum(0))
    logits = np.zeros((len(interface["output"]["channels"]), *padded.shape[1:]), np.float32)
    total_weight = np.zeros(padded.shape[1:], np.float32)
    for corner in product(*offsets):
        box = (..., *map(slice, corner, corner + window))
        (output,) = session.run(["pred"], {"image": padded[box].reshape(1, -1, *settings["window"])})
        logits[box] += weight * output.reshape(-1, *window)
        total_weight[box] += weight
    return (logits / total_weight)[(..., *map(slice, margin // 2, margin // 2 + shape))]


def select_labels(logits: np.ndarray, settings: Settings) -> np.ndarray:
    """Take the best class or, for nested regions, the innermost region whose probability exceeds the threshold."""
    if settings["activation"] == "softmax":
        labels = logits.argmax(0)
    else:
        labels = np.zeros(logits.shape[1:], np.uint8)
        for region_logits, label in zip(logits, settings["region_labels"], strict=True):
            labels[region_logits > np.log(settings["threshold"] / (1 - settings["threshold"]))] = label
    return np.array(settings["mask_values"], np.uint8)[labels]


def segment_array(session: onnxruntime.InferenceSession, volume: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """(channels, slices, rows, columns) in the network's orientation → a mask (slices, rows, columns)."""
    interface = read_interface(session)
    logits = predict_logits(session, prepare_input(volume, spacing, interface["input"]), interface)
    return select_labels(resample_channels(logits, volume.shape[1:]), interface["output"])


def read_interface(session: onnxruntime.InferenceSession) -> Settings:
    """Return the model's input and output conventions."""
    return json.loads(session.get_modelmeta().custom_metadata_map["interface"])


def find_slice_axis(plane: str, spacing: np.ndarray, shape: tuple[int, ...]) -> int:
    """For an acquired plane, take the clearly coarsest axis of a RAS volume, else the clearly shortest, else S."""
    if plane != "acquired":
        return ("sagittal", "coronal", "axial").index(plane)
    for measure in (spacing, 1 / np.array(shape)):
        if measure.max() > 1.2 * np.median(measure):
            return int(measure.argmax())
    return 2


def segment_volume(session: onnxruntime.InferenceSession, scan_path: str, mask_path: str) -> None:
    """Write the mask of a NIfTI volume on the volume's own grid."""
    scan = nib.load(scan_path)
    canonical = nib.as_closest_canonical(scan)
    spacing = nib.affines.voxel_sizes(canonical.affine)
    slice_axis = find_slice_axis(read_interface(session)["input"]["plane"], spacing, canonical.shape[:3])
    order = [slice_axis, *(axis for axis in range(3) if axis != slice_axis)]
    voxels = canonical.get_fdata(dtype=np.float32).reshape(*canonical.shape[:3], -1)
    mask = segment_array(session, voxels.transpose(3, *order), spacing[order]).transpose(np.argsort(order))
    to_stored = nib.orientations.ornt_transform(nib.io_orientation(canonical.affine), nib.io_orientation(scan.affine))
    nib.Nifti1Image(nib.apply_orientation(mask, to_stored), scan.affine).to_filename(mask_path)


def segment_image(session: onnxruntime.InferenceSession, image_path: str, mask_path: str, pixel_size: float) -> None:
    """Write the mask of a 2D image or a tile."""
    settings = read_interface(session)["input"]
    image = ImageOps.exif_transpose(Image.open(image_path)).convert("RGB" if len(settings["channels"]) == 3 else "L")

    def reorient_pixels(pixels: np.ndarray) -> np.ndarray:  # its own inverse
        return pixels[::-1, ::-1].swapaxes(0, 1) if settings["kind"] == "image" else pixels

    volume = reorient_pixels(np.atleast_3d(np.asarray(image, np.float32))).transpose(2, 0, 1)[:, None]
    mask = segment_array(session, volume, np.array([1, pixel_size, pixel_size]))
    Image.fromarray(reorient_pixels(mask[0])).save(mask_path)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "scan", "mask"):
        parser.add_argument(name)
    parser.add_argument("--mpp", type=float, help="for a tile of a slide, its µm per pixel")
    arguments = parser.parse_args(command_line)
    session = onnxruntime.InferenceSession(arguments.model)
    kind = read_interface(session)["input"]["kind"]
    if kind == "slide" and not arguments.mpp:
        parser.error("this model requires --mpp")
    if kind == "volume":
        segment_volume(session, arguments.scan, arguments.mask)
    else:
        segment_image(session, arguments.scan, arguments.mask, arguments.mpp or 1)


if __name__ == "__main__":
    main()
