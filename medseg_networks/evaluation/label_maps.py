"""Reading a label and its prediction onto one grid, in one numbering."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.scans import find_single_case
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.pairs import Pair
from medseg_networks.evaluation.structure_maps import PairReaders
from medseg_networks.evaluation.volume_scores import LabelMaps
from medseg_networks.io.annotations.numbering import MAX_LABEL_VALUE, Numbering, round_label_values
from medseg_networks.io.annotations.reader import LabelMap, find_common_grid, read_values
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import get_format, read_scan, to_paths
from medseg_networks.io.volume import Grid, Volume
from medseg_networks.utils.constants import IGNORE_LABEL

MAX_VALUE_COUNT = 256

Read = Callable[[LabelSource, Grid | None, Series | None], LabelMap]


def _find_series(case: Case) -> Series | None:
    """Return the case's DICOM series, whose slice positions a SEG or an RTSTRUCT refers to."""
    if isinstance(case.image, Series):
        return case.image
    if not case.image:
        return None
    image = None if get_format(to_paths(case.image)[0]) else find_single_case(case.image, skip=["*"]).image
    return image if isinstance(image, Series) else None


def _find_scan_grid(case: Case, series: Series | None) -> Grid | None:
    if series:
        return Grid(tuple(series.shape), series.affine, series.name)
    return read_scan(to_paths(case["image"])[0]).grid if case.image else None


def _read_on_one_grid(pair: Pair, read_label: Read, read_prediction: Read) -> tuple[LabelMap, np.ndarray]:
    """Return the label, and the prediction on its grid. A source without a grid takes the other's, or the scan's."""
    label_source = pair.create_label_source()
    prediction_source = pair.create_prediction_source()
    series = None if label_source.has_grid and prediction_source.has_grid else _find_series(pair.case)
    if label_source.has_grid:
        label = read_label(label_source, None, series)
        grid = None if prediction_source.has_grid else label.volume.grid
        prediction = read_prediction(prediction_source, grid, series).volume
    else:
        grid = None
        if not prediction_source.has_grid:
            grid = _find_scan_grid(pair.case, series) or find_common_grid([label_source, prediction_source])
        prediction = read_prediction(prediction_source, grid, series).volume
        label = read_label(label_source, prediction.grid, series)
        label = replace(label, volume=replace(label.volume, measured=prediction.measured))
    if not label.volume.measured and label.volume.grid.shape == prediction.grid.shape:
        return label, prediction.voxels
    return label, prediction.align_to(label.volume)


def read_named_maps(pair: Pair, readers: PairReaders) -> LabelMaps:
    """Read a pair as the label indices of `readers`."""
    prediction_reader = readers.select_prediction_reader(to_paths(pair.prediction)[0])
    label, predicted = _read_on_one_grid(pair, readers.label.read_label_map, prediction_reader.read_label_map)
    if predicted.max() == IGNORE_LABEL:  # A voxel that a model leaves undecided is not part of any structure.
        predicted = predicted * (predicted != IGNORE_LABEL)
    unlabelled = np.flatnonzero(~label.labelled).tolist()
    if label.volume.voxels.max() < IGNORE_LABEL:
        return LabelMaps(label.volume, predicted, readers.label.labels, None, unlabelled)
    ignored = label.volume.voxels == IGNORE_LABEL
    volume = replace(label.volume, voxels=label.volume.voxels * ~ignored)
    return LabelMaps(volume, predicted * ~ignored, readers.label.labels, ignored, unlabelled)


def _read_stored_values(source: LabelSource, grid: Grid | None, _series: Series | None) -> LabelMap:
    if source.is_drawing or not get_format(source.files[0]):
        raise MedsegError(f"{source.files[0]}: has named structures and no label values; give the names as labels")
    return LabelMap(read_values(source, grid), np.ones(1, bool))


def _list_values(volumes: Sequence[Volume]) -> list[int]:
    """Return 0 and the valid label values in `volumes`."""
    present = np.unique(np.concatenate([np.unique(each.voxels[each.voxels != 0]) for each in volumes]))
    rounded = round_label_values(present)
    values = sorted({0, *(int(value) for value in rounded if 0 <= value <= MAX_LABEL_VALUE and value % 1 == 0)})
    if len(values) > MAX_VALUE_COUNT:
        raise MedsegError(
            f"{volumes[0].source}: it and its prediction have {len(values)} values, but the limit is "
            f"{MAX_VALUE_COUNT}; check that both are masks"
        )
    return values


def read_unnamed_maps(pair: Pair) -> LabelMaps:
    """Read a pair in which each stored value N is the structure "label N"."""
    label, predicted = _read_on_one_grid(pair, _read_stored_values, _read_stored_values)
    volumes = [label.volume, replace(label.volume, voxels=predicted, source=to_paths(pair.prediction)[0])]
    if all(volume.voxels.dtype == np.uint8 for volume in volumes):
        return LabelMaps(label.volume, predicted, [f"label {value}" for value in range(MAX_VALUE_COUNT)])
    values = _list_values(volumes)
    numbering = Numbering(len(values), {"stored": {"values": {value: i for i, value in enumerate(values)}}}, "stored")
    truth, predicted = (numbering.translate_labels(volume.voxels, str(volume.source)) for volume in volumes)
    return LabelMaps(replace(label.volume, voxels=truth), predicted, [f"label {value}" for value in values])
