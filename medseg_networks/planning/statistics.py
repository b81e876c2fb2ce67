"""Measuring one case. It is read by the transforms that training runs."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.scans import ANY_MODALITY
from medseg_networks.errors import MedsegError
from medseg_networks.inference.components import MIN_COMPONENT_FRACTION, remove_small_components
from medseg_networks.io.annotations.reader import LabelReader
from medseg_networks.io.annotations.slices import count_runs, find_nonempty_slices
from medseg_networks.io.axes import ANISOTROPY_RATIO
from medseg_networks.io.formats import compute_content_digest
from medseg_networks.io.runs import Runs
from medseg_networks.io.slides.masks import read_slide_label
from medseg_networks.io.slides.opening import open_slide, resolve_mpp
from medseg_networks.transforms.checks import CheckVolumed
from medseg_networks.transforms.labels import LoadLabeld
from medseg_networks.transforms.loading import LoadImageVolumed, get_affine, to_volume
from medseg_networks.transforms.orientation import SlicesFirstd
from medseg_networks.utils.constants import IGNORE_LABEL

VALUE_COUNT = 256
SAMPLED_SLICES = 24
SAMPLED_VOXELS = 5000
MAX_STRAY_VOXELS = 8
MAX_MASK_VALUES = 32
MIN_LABEL_COPY_DICE = 0.9


@dataclass
class CaseStatistics:
    """The measurements of a case. One that has `errors` has no others. Dictionaries are by label index.

    Attributes:
        shape, spacing: (slices, rows, columns). The spacing is in mm, or in µm for a slide.
        has_thick_slices: whether it is a stack of acquired slices, rather than nearly isotropic.
        oriented: whether its header states an orientation.
        digest: a hash of its voxels.
        modality_errors: by modality, why a bundle for that modality would reject it.
        intensities: the percentiles 0.5 and 99.5 of the first channel.
        foreground_values: a sample of the first channel's values within the structures.
        mask_channels: for each channel that looks like a mask, whether it reproduces the label.
        counts: the voxels of each value that occurs, `IGNORE_LABEL` excepted.
        ignored_count: the voxels that are not labelled.
        unlabelled: the structures that the case does not label.
        widths: each structure's typical width in plane, as the diameter of a disc with its ratio of area to perimeter.
        offsets: each structure's position between left and right, from −0.5 to 0.5.
        has_small_components: whether `min_piece` would remove more than 1 % of a structure, stray voxels aside.
        has_isolated_slices: whether it looks as if only a few separate slices were labelled.
        object_areas, border_object_areas: for a slide, the pixels of each object within it, and of each on its border.
    """

    case: Case
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    spacing: tuple[float, ...] = ()
    has_thick_slices: bool = False
    oriented: bool = True
    digest: bytes = b""
    modality_errors: dict[str, str] = field(default_factory=dict)
    intensities: tuple[float, ...] = ()
    foreground_values: np.ndarray = field(default_factory=lambda: np.zeros(0))
    mask_channels: dict[int, bool] = field(default_factory=dict)
    counts: dict[int, int] = field(default_factory=dict)
    ignored_count: int = 0
    unlabelled: list[int] = field(default_factory=list)
    widths: dict[int, float] = field(default_factory=dict)
    offsets: dict[int, float] = field(default_factory=dict)
    has_small_components: bool = False
    has_isolated_slices: bool = False
    object_areas: list[float] = field(default_factory=list)
    border_object_areas: list[float] = field(default_factory=list)


def _find_modality_errors(sample: dict[Any, Any], channels: int) -> dict[str, str]:
    errors = {}
    for modality in ("CT", "MR"):
        try:
            CheckVolumed("image", channels, modality)(sample)
        except MedsegError as error:
            errors[modality] = str(error)
    return errors


def measure_volume(
    case: Case, load_image: LoadImageVolumed, load_label: LoadLabeld, channels: int, spatial_dims: int
) -> CaseStatistics:
    """Measure a volume or a 2D image of `channels` channels, as `load_image` and `load_label` read it."""
    statistics = CaseStatistics(case)
    try:
        sample = CheckVolumed("image", channels, ANY_MODALITY, spatial_dims=spatial_dims)(load_image(case.to_sample()))
        scan = to_volume(sample["image"])
        sample = load_label(sample)
        statistics.modality_errors = _find_modality_errors(sample, channels) if spatial_dims == 3 else {}
    except MedsegError as error:
        return CaseStatistics(case, [str(error)])
    statistics.notes = [*(f"{scan.source}: {note}" for note in scan.notes), *sample["label_notes"].splitlines()]
    statistics.oriented = scan.oriented
    statistics.unlabelled = np.flatnonzero(~np.asarray(sample.get("labelled", [True]))).tolist()
    _, second, coarsest = np.sort(voxel_sizes(scan.affine))
    statistics.has_thick_slices = min(scan.grid.shape) == 1 or coarsest > ANISOTROPY_RATIO * second
    sample = SlicesFirstd(["image", "label"], "acquired" if statistics.has_thick_slices else "axial")(sample)
    image = sample["image"].as_tensor().numpy()
    label = sample["label"].as_tensor().numpy()[0]
    statistics.digest = hashlib.sha256(np.ascontiguousarray(image).data).digest()
    statistics.shape = label.shape
    statistics.spacing = tuple(voxel_sizes(get_affine(sample["image"])).tolist())
    is_ignored = label == IGNORE_LABEL
    statistics.ignored_count = int(np.count_nonzero(is_ignored))
    label = np.where(is_ignored, np.uint8(0), label)
    cleaned = _measure_structures(statistics, label)
    _measure_shapes(statistics, cleaned)
    _measure_intensities(statistics, image[0], cleaned)
    if not load_image.layout.colour and channels > 1:
        statistics.mask_channels = _find_mask_channels(image, label)
    return statistics


def _measure_intensities(statistics: CaseStatistics, image: np.ndarray, label: np.ndarray) -> None:
    values = image[label > 0]
    statistics.foreground_values = values[:: 1 + len(values) // SAMPLED_VOXELS]
    step = 1 + int((image.size / 10**5) ** 0.5)
    statistics.intensities = tuple(np.percentile(image[:, ::step, ::step], (0.5, 99.5)).tolist())


def _measure_structures(statistics: CaseStatistics, label: np.ndarray) -> np.ndarray:
    """Count the structures' voxels and components, and return `label` without stray voxels."""
    foreground = label > 0
    counts: np.ndarray = np.bincount(label[foreground], minlength=VALUE_COUNT)
    statistics.counts = {index: int(counts[index]) for index in np.flatnonzero(counts).tolist()}
    cleaned = label.copy()
    remove_small_components(cleaned, MIN_COMPONENT_FRACTION)
    removed_counts: np.ndarray = counts - np.bincount(cleaned[foreground], minlength=VALUE_COUNT)
    is_scattered: np.ndarray = (removed_counts > 0.01 * counts) & (removed_counts > MAX_STRAY_VOXELS)
    statistics.has_small_components = bool(is_scattered.any()) and not statistics.ignored_count
    cleaned = label if is_scattered.any() else cleaned
    if min(label.shape) > 1 and not statistics.ignored_count:
        _, is_nonempty = find_nonempty_slices(cleaned)
        statistics.has_isolated_slices = 2 <= count_runs(is_nonempty) == is_nonempty.sum()
    if len(strays := np.flatnonzero((counts > 0) & (counts <= MAX_STRAY_VOXELS))) < len(statistics.counts):
        return np.where(np.isin(cleaned, strays), np.uint8(0), cleaned) if len(strays) else cleaned
    return cleaned


def _measure_shapes(statistics: CaseStatistics, label: np.ndarray) -> None:
    """Set the widths and the offsets from some slices. A structure of only a few stray voxels gets neither."""
    indices = np.flatnonzero(label.any((1, 2)))
    sampled: np.ndarray = label[indices[:: 1 + len(indices) // SAMPLED_SLICES]]
    slices: np.ndarray = np.pad(sampled, ((0, 0), (1, 1), (1, 1)))
    _, row_spacing, column_spacing = statistics.spacing
    areas = np.bincount(slices.ravel(), minlength=VALUE_COUNT)
    perimeters = np.zeros(VALUE_COUNT)
    for first, second, length in (
        (slices[:, 1:], slices[:, :-1], column_spacing),
        (slices[..., 1:], slices[..., :-1], row_spacing),
    ):
        is_edge = first != second
        edge_values: np.ndarray = np.concatenate([first[is_edge], second[is_edge]])
        # Counted along the axes, a circle's perimeter is 4/π times too long.
        perimeters += np.bincount(edge_values, minlength=VALUE_COUNT) * length * np.pi / 4
    rows: np.ndarray = np.nonzero(slices)[1] - 0.5
    position_sums = np.bincount(slices[slices > 0], rows, VALUE_COUNT) / label.shape[1]
    for index, count in statistics.counts.items():
        if areas[index] and count > MAX_STRAY_VOXELS:
            statistics.widths[index] = 4 * areas[index] * row_spacing * column_spacing / perimeters[index]
            statistics.offsets[index] = position_sums[index] / areas[index] - 0.5


def _is_mask_like(channel: np.ndarray) -> bool:
    """A mask has a few non-negative integer values."""
    if channel.min() != 0:
        return False
    values = channel[channel != 0]
    distinct = np.unique(values[:: 1 + len(values) // SAMPLED_VOXELS])
    return len(distinct) <= MAX_MASK_VALUES and bool((distinct % 1 == 0).all())


def _find_mask_channels(image: np.ndarray, label: np.ndarray) -> dict[int, bool]:
    """Return, for each channel of `image` that looks like a mask, whether it reproduces a structure or all of them."""
    counts = np.bincount(label[label > 0], minlength=VALUE_COUNT)
    channels = {}
    for index, channel in enumerate(image):
        if _is_mask_like(channel):
            covered = label[channel != 0]
            overlaps = np.bincount(covered[covered > 0], minlength=VALUE_COUNT)
            structure_dice: np.ndarray = 2 * overlaps / (counts + len(covered))
            union_dice = 2 * overlaps.sum() / (counts.sum() + len(covered))
            channels[index] = bool(max(structure_dice.max(), union_dice) > MIN_LABEL_COPY_DICE)
    return channels


def _measure_objects(statistics: CaseStatistics, runs: Runs) -> None:
    height, width = runs.shape
    _, components = runs.label_components()
    columns, tops = np.divmod(runs.starts, height)
    touches_border = (tops == 0) | (runs.stops % height == 0) | (columns == 0) | (columns == width - 1)
    areas = np.bincount(components, runs.stops - runs.starts)
    is_inside = np.bincount(components, touches_border) == 0
    statistics.object_areas += areas[is_inside].tolist()
    statistics.border_object_areas += areas[~is_inside].tolist()


def measure_slide(case: Case, reader: LabelReader, mpp: Any) -> CaseStatistics:
    """Measure a slide from its header and its label. Its file is checked to be complete, but is not decoded."""
    path = Path(case["image"])
    try:
        slide = resolve_mpp(open_slide(path), mpp)
        label = read_slide_label(Path(case["label"]), path, slide.shape, reader)
    except MedsegError as error:
        return CaseStatistics(case, [str(error)])
    assert slide.mpp
    statistics = CaseStatistics(case, shape=(1, *slide.shape), spacing=(0, *slide.mpp))
    statistics.digest = compute_content_digest(path, names=False)
    statistics.notes = [
        *(f"{path}: {note}" for note in slide.notes),
        *(f"{case.label}: {note}" for note in label.notes),
    ]
    statistics.counts = {index: runs.area for index, runs in enumerate(label.structures, 1) if runs.area}
    statistics.ignored_count = label.ignored.area
    for runs in label.structures:
        if runs.area:
            _measure_objects(statistics, runs)
    return statistics
