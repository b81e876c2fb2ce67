"""Reading a TIFF by region: tiled or striped, with its channels interleaved, in planes or in pages.

tifffile parses and decodes. Its own access to regions needs zarr, which MONAI would then import at every start.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import ceil, prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffPageSeries

from medseg_networks.errors import MedsegError
from medseg_networks.io import colors
from medseg_networks.io.slides.slide import Level, Slide, remove_alpha
from medseg_networks.io.tiff import (
    get_color_space,
    open_complete_tiff,
    read_pixel_format,
    read_voxel_size,
    translate_decode_errors,
)
from medseg_networks.utils.resources import get_cpu_count

MAX_SEGMENT_BYTES = 2**28
MAX_THREADS = 8
SAMPLE_GRID = 4  # The white level is inferred from this many patches along each side of the coarsest level.
SAMPLE_SIDE = 128
ASSOCIATED_IMAGES = re.compile("label|macro|thumbnail|overview", re.IGNORECASE)

Segment = tuple[int, int]  # the index of a page, and that of one of its tiles or strips


class _RegionReader:
    """Reads the pages of one level. It caches the segments of the last region, as the next usually needs some.

    Attributes:
        fill_value: the value of each channel in tiles that the scanner has omitted.
    """

    def __init__(self, path: Path, series: TiffPageSeries) -> None:
        page = series.keyframe
        self.path = path
        self.pages = list[Any](series.pages)
        self.plane_count, _, rows, columns, self.sample_count = page.shaped
        self.shape = (rows, columns)
        self.channel_count = len(self.pages) * self.plane_count * self.sample_count
        self.segment_shape = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, columns)
        self.grid_shape = (ceil(rows / self.segment_shape[0]), ceil(columns / self.segment_shape[1]))
        self.dtype = series.dtype
        self.fill_value: Any = 0
        self._stored_dtype = series.dtype.newbyteorder(page.parent.byteorder)
        is_raw = page.compression == COMPRESSION.NONE and page.predictor == 1 and not page.is_subsampled
        self._is_row_addressable = is_raw and page.bitspersample == 8 * self.dtype.itemsize and not page.is_tiled
        segment_bytes = prod(self.segment_shape) * self.sample_count * self.dtype.itemsize
        if not self._is_row_addressable and segment_bytes > MAX_SEGMENT_BYTES:
            raise MedsegError(
                f"{path}: has a compressed strip or tile of {segment_bytes:,} bytes, but the limit is "
                f"{MAX_SEGMENT_BYTES:,}; save it with small tiles"
            )
        self._decode = page.decode
        self._cache: dict[Segment, np.ndarray | None] = {}
        self._thread_count = min(MAX_THREADS, get_cpu_count())
        self._pool = ThreadPoolExecutor(self._thread_count)

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """Return the stored values (rows, columns, channels) of a region."""
        shape = (rows.stop - rows.start, columns.stop - columns.start, self.channel_count)
        region = np.full(shape, self.fill_value, self.dtype)
        with translate_decode_errors(self.path):
            if self._is_row_addressable:
                with self.path.open("rb") as file:
                    self._copy_rows(file, rows, columns, region)
            else:
                self._copy_segments(rows, columns, region)
        return region

    def read_sample(self) -> np.ndarray:
        """Return patches from all over the level, stacked as one image."""
        spans = []
        for side in self.shape:
            length = min(side, SAMPLE_SIDE)
            starts = np.unique(np.linspace(0, side - length, SAMPLE_GRID).astype(int)).tolist()
            spans.append([slice(start, start + length) for start in starts])
        return np.concatenate([self.read(*region) for region in product(*spans)])

    def _get_channels(self, page: int, plane: int) -> slice:
        first = (page * self.plane_count + plane) * self.sample_count
        return slice(first, first + self.sample_count)

    def _copy_rows(self, file: BinaryIO, rows: slice, columns: slice, region: np.ndarray) -> None:
        pixel_bytes = self.sample_count * self.dtype.itemsize
        for page, plane, row in product(range(len(self.pages)), range(self.plane_count), range(rows.start, rows.stop)):
            strip, strip_row = divmod(row, self.segment_shape[0])
            start = self.pages[page].dataoffsets[plane * self.grid_shape[0] + strip]
            file.seek(start + (strip_row * self.shape[1] + columns.start) * pixel_bytes)
            values = np.frombuffer(file.read(region.shape[1] * pixel_bytes), self._stored_dtype)
            region[row - rows.start, :, self._get_channels(page, plane)] = values.reshape(-1, self.sample_count)

    def _locate_segments(self, rows: slice, columns: slice) -> dict[Segment, tuple[int, int, int]]:
        """Return the segments that overlap a region, each with its top and left edge in the region, and its plane."""
        height, width = self.segment_shape
        grid_rows = range(rows.start // height, ceil(rows.stop / height))
        grid_columns = range(columns.start // width, ceil(columns.stop / width))
        segments = {}
        for page, plane, y, x in product(range(len(self.pages)), range(self.plane_count), grid_rows, grid_columns):
            index = (plane * self.grid_shape[0] + y) * self.grid_shape[1] + x
            segments[page, index] = (y * height - rows.start, x * width - columns.start, plane)
        return segments

    def _copy_segments(self, rows: slice, columns: slice, region: np.ndarray) -> None:
        height, width = self.segment_shape
        segments = self._locate_segments(rows, columns)
        self._cache = cache = {segment: self._cache[segment] for segment in segments if segment in self._cache}

        def copy_batch(batch: list[Segment]) -> None:
            with self.path.open("rb") as file:
                for segment in batch:
                    if segment not in cache:
                        cache[segment] = self._decode_segment(segment, file)
                    if (pixels := cache[segment]) is not None:
                        top, left, plane = segments[segment]
                        target = region[max(top, 0) : top + height, max(left, 0) : left + width]
                        overlap = pixels[max(-top, 0) :, max(-left, 0) :][: target.shape[0], : target.shape[1]]
                        target[..., self._get_channels(segment[0], plane)] = overlap

        batches = (list(segments)[start :: self._thread_count] for start in range(self._thread_count))
        list(self._pool.map(copy_batch, batches))

    def _decode_segment(self, segment: Segment, file: BinaryIO) -> Any:
        """Return a segment's pixels, or None for a tile that the scanner has omitted."""
        page_index, index = segment
        page = self.pages[page_index]
        file.seek(page.dataoffsets[index])
        data = file.read(page.databytecounts[index])
        return self._decode(data, index, jpegtables=page.jpegtables)[0][0] if data else None  # type: ignore[index]


def _count_pixels(series: TiffPageSeries) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _select_main_series(tiff: TiffFile, path: Path) -> tuple[TiffPageSeries, tuple[str, ...]]:
    """Return the largest image, and a note about any smaller ones."""
    main, *others = sorted(tiff.series, key=_count_pixels, reverse=True)
    others = [series for series in others if not ASSOCIATED_IMAGES.search(series.name)]
    if others and _count_pixels(others[0]) > 0.3 * _count_pixels(main):
        raise MedsegError(f"{path}: holds {len(others) + 1} scenes; export each as a separate file")
    plane_count = prod(size for axis, size in zip(main.axes, main.shape, strict=True) if axis in "ZT")
    if None in main.pages or main.is_multifile or plane_count > 1:
        raise MedsegError(f"{path}: is a stack, or one of several files; export one plane as one file")
    return main, (f"its {len(others)} smaller image(s) are left out",) if others else ()


def _compute_downsample(finest: tuple[int, int], shape: tuple[int, int]) -> float:
    """A level's sides are rounded, so their ratio to the finest level's may differ from the true integer factor."""
    ratio = max(finest) / max(shape)
    return round(ratio) if abs(max(finest) / round(ratio) - max(shape)) <= 1 else ratio


def _create_color_level(reader: _RegionReader, pixel_format: colors.PixelFormat, finest: tuple[int, int]) -> Level:
    white = [*pixel_format.get_white(), 0][: reader.channel_count]
    reader.fill_value = white[0] if len(set(white)) == 1 else white  # A scalar fills much faster.

    def read_region(rows: slice, columns: slice) -> np.ndarray:
        return remove_alpha(pixel_format.convert_to_rgb(reader.read(rows, columns)))

    return Level(reader.shape, read_region, _compute_downsample(finest, reader.shape))


def open_tiff(path: Path) -> Slide:
    """Open a colour TIFF of any bit depth and colour space. Its regions are read as uint8 RGB."""
    with open_complete_tiff(path) as tiff:
        series, notes = _select_main_series(tiff, path)
        readers = [_RegionReader(path, level) for level in series.levels]
        page = series.keyframe
        channel_count = readers[0].channel_count
        space = get_color_space(page, channel_count)
        if space in (None, colors.GREY, colors.INVERTED_GREY) or series.dtype.kind not in "uif":
            raise MedsegError(
                f"{path}: has {channel_count} channel(s) of {series.dtype} as {PHOTOMETRIC(page.photometric).name}; "
                "give a brightfield image in colour"
            )
        if space == colors.YCBCR and page.is_subsampled:
            raise MedsegError(f"{path}: has subsampled YCbCr without JPEG compression; save it as RGB")
        assert space
        pixel_format = read_pixel_format(series, space, channel_count, readers[-1].read_sample)
        sizes = read_voxel_size(series)
        levels = [_create_color_level(reader, pixel_format, readers[0].shape) for reader in readers]
        return Slide(path, levels, sizes and (sizes[1], sizes[0]), notes)


def open_tiff_mask(path: Path) -> Slide:
    """Open the finest level of a TIFF. Its regions are read as they are stored."""
    with open_complete_tiff(path) as tiff:
        reader = _RegionReader(path, _select_main_series(tiff, path)[0])
        return Slide(path, [Level(reader.shape, reader.read)])
