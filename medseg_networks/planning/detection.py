"""Detecting from a few cases whether data is slides, 2D images or volumes, and what its channels are."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.channels import infer_channels
from medseg_networks.datasets.inventory import DiscoveredDataset
from medseg_networks.errors import MedsegError
from medseg_networks.io.formats import RASTER, TIFF_STACK, get_format, iter_files, to_paths
from medseg_networks.io.raster import MAX_PIXELS, read_colours
from medseg_networks.io.slides.names import SCANNER_SUFFIXES, TIFF_SUFFIXES, has_suffix
from medseg_networks.io.slides.opening import open_slide, resolve_mpp
from medseg_networks.transforms.loading import LoadImageVolumed

SAMPLED_CASES = 9
MIN_COLOR_DIFFERENCE = 20
MIN_COLORED_FRACTION = 0.2


class _ScanType(NamedTuple):
    """The type of a case's first file. `volume_count` is the size of its fourth axis."""

    is_2d_image: bool = False
    is_color: bool = False
    volume_count: int = 1


def _is_slide(path: Path) -> bool:
    if has_suffix(path, (*SCANNER_SUFFIXES, ".svs", ".geojson")):
        return True
    if has_suffix(path, TIFF_SUFFIXES) and get_format(path) != TIFF_STACK:
        with suppress(MedsegError):
            return prod((slide := open_slide(path)).shape) > MAX_PIXELS or bool(resolve_mpp(slide))
    return False


def contains_slides(data: Path, dataset: DiscoveredDataset) -> bool:
    """Return whether the first cases of `dataset` or, if it has none, the first files under `data` are slides."""
    files = [path for case in dataset.cases[:SAMPLED_CASES] for path in to_paths(case["image"])]
    if not dataset.cases and data.is_dir():
        suffixes = (*SCANNER_SUFFIXES, *TIFF_SUFFIXES, ".geojson")
        files = [file for file in iter_files(data) if has_suffix(file, suffixes)][: 4 * SAMPLED_CASES]
    return any(map(_is_slide, files))


def _read_scan_type(case: Case) -> _ScanType:
    first = to_paths(case["image"])[0]
    if get_format(first) == RASTER:
        differences = np.ptp(read_colours(first)[0][::4, ::4, :3], axis=2)
        return _ScanType(True, bool((differences > MIN_COLOR_DIFFERENCE).mean() > MIN_COLORED_FRACTION))
    sample: dict[Any, Any] = {"image": first if get_format(first) else case.image, "private": case.private}
    meta = LoadImageVolumed("image")(sample)["image"].meta
    return _ScanType(meta["is_2d_image"], False, meta["frames"] if get_format(first) else 1)


def _find_common_scan_type(cases: Sequence[Case]) -> _ScanType:
    types = []
    for case in cases[:: 1 + len(cases) // SAMPLED_CASES]:
        with suppress(MedsegError):  # The error is reported when the case is measured.
            types.append(_read_scan_type(case))
    if not types:
        return _ScanType(is_2d_image=get_format(to_paths(cases[0]["image"])[0]) == RASTER)
    return Counter(types).most_common(1)[0][0]


def infer_layout(dataset: DiscoveredDataset, is_listed: bool) -> tuple[dict[str, Any], list[str] | None]:
    """Derive the options `layout` and `sequence_order`.

    Args:
        dataset: the data set. If its channels cannot be distinguished, it gets an error.
        is_listed: whether it is a list, whose columns give the order of the channels.

    Returns:
        The arguments of `CustomLayout`, and the order of the channels if their files' names do not state it.
    """
    scan_type = _find_common_scan_type(dataset.cases)
    channels = list(infer_channels(dataset.cases))
    scans = [to_paths(case["image"]) for case in dataset.cases]
    file_counts = Counter(len(paths) for paths in scans if get_format(paths[0]))
    count = max(scan_type.volume_count, file_counts.most_common(1)[0][0] if file_counts else 1)
    numbers = [f"{index:04}" for index in range(count)]
    order = numbers if channels == numbers and count > 1 else None
    if len(channels) != count > 1:
        names = [name.lower() for name in dataset.manifest.channels]
        channels = order = names if len(set(names)) == count else numbers
        if scan_type.volume_count == 1 and not is_listed:
            dataset.errors.append(
                f"{scans[0][0]}: the cases have {count} scans each, but their names do not state which is which; give "
                "each channel's files the same ending, as in a_t1 and b_t1, or list them in a CSV file"
            )
    layout = {
        "channels": channels,
        "pictures": scan_type.is_2d_image,
        "colour": scan_type.is_color and count == 1,
        "dicom": not scan_type.is_2d_image or not all(get_format(paths[0]) for paths in scans),
    }
    return layout, order
