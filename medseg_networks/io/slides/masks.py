"""A slide's mask: read from polygons, a mask image or a table of runs, and written as a pyramidal TIFF."""

from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path

import numpy as np
from imagecodecs import zlibng_encode
from tifffile import TiffFile, TiffWriter

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.drawing import RunLabels, check_mask_shape, create_run_labels
from medseg_networks.io.annotations.json_files import read_drawing
from medseg_networks.io.annotations.mask_images import encode_colors, read_mask_image
from medseg_networks.io.annotations.reader import LabelReader
from medseg_networks.io.raster import PALETTE
from medseg_networks.io.runs import Runs, from_bands, rasterize_region
from medseg_networks.io.slides import rle
from medseg_networks.io.slides.names import CONTOUR_SUFFIXES, TIFF_SUFFIXES, get_slide_name, has_suffix
from medseg_networks.io.slides.slide import Level, Shape, Slide
from medseg_networks.io.slides.tiff import open_tiff_mask
from medseg_networks.io.tiff import translate_decode_errors

TILE_SIZE = 512
PIXELS_PER_READ = 2**24


def open_mask(path: Path, by_color: bool = False) -> Slide:
    """Open a mask image. A TIFF is read as stored, and any other as its values or, `by_color`, its colour codes."""
    if has_suffix(path, TIFF_SUFFIXES):
        return open_tiff_mask(path)
    mask = read_mask_image(path)
    pixels = (mask.colors if by_color else mask.values)[..., None]
    return Slide(path, [Level(pixels.shape[:2], lambda rows, columns: pixels[rows, columns])])


def _decode_band(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] in (3, 4) and pixels.dtype == np.uint8:
        return encode_colors(pixels)
    return pixels[..., :3].max(2) if pixels.shape[2] > 2 else pixels[..., 0]


def read_runs_by_value(mask: Slide) -> dict[int, Runs]:
    """Return the runs of each nonzero value or colour code of an opened `mask`."""
    height, width = mask.shape
    step = max(1, PIXELS_PER_READ // width)
    rows = (slice(top, min(top + step, height)) for top in range(0, height, step))
    return from_bands(mask.shape, (_decode_band(mask.levels[0].read(band, slice(0, width))) for band in rows))


def read_slide_label(path: Path, image: Path, shape: Shape, reader: LabelReader) -> RunLabels:
    """Read a slide's label.

    Args:
        path: a GeoJSON, LabelMe or COCO file, a mask image, or a CSV table of runs.
        image: the slide's file, which selects the entry of a file that labels several slides.
        shape: the slide's height and width.
        reader: gives the labels and the data set's encoding.
    """
    if has_suffix(path, CONTOUR_SUFFIXES):
        return read_drawing(path, image).rasterize(shape, reader.labels, reader.indices, reader.drop_unknown)
    if has_suffix(path, ".csv"):
        encodings = rle.read_encodings(path) or rle.read_encodings(path, rle.PREDICTED)
        if (name := get_slide_name(image)) not in encodings:
            raise MedsegError(f"{path}: has no row for {name}; give a table with the columns id and encoding")
        runs = rle.decode_runs(encodings[name], shape, f"{path}, row {name}")
        return create_run_labels(shape, [(1, runs)], len(reader.labels))
    mask = open_mask(path, reader.numbering.uses_colors)
    check_mask_shape(path, mask.shape, shape)
    runs_by_value = read_runs_by_value(mask)
    indices = reader.numbering.translate_values(list(runs_by_value), str(path), is_image=True)
    return create_run_labels(shape, zip(indices, runs_by_value.values(), strict=True), len(reader.labels))


def read_signature(path: Path) -> str:
    """Return the tag "Software", in which a generated mask has its signature."""
    with translate_decode_errors(path), TiffFile(path) as tiff:
        return tiff.pages.first.software


def _iter_compressed_tiles(mask: Sequence[Runs]) -> Iterator[bytes]:
    """Nearly all tiles are empty, so the empty tile is compressed once."""
    empty = bytes(zlibng_encode(bytes(TILE_SIZE * TILE_SIZE)))
    height, width = mask[0].shape
    touched = np.zeros((ceil(height / TILE_SIZE) + 1, ceil(width / TILE_SIZE)), int)
    for runs in mask:
        columns, tops = np.divmod(runs.starts, height)
        np.add.at(touched, (tops // TILE_SIZE, columns // TILE_SIZE), 1)
        np.add.at(touched, ((runs.stops - 1) % height // TILE_SIZE + 1, columns // TILE_SIZE), -1)
    for (row, column), count in np.ndenumerate(touched.cumsum(0)[:-1]):
        tile = (
            rasterize_region(mask, *(slice(i * TILE_SIZE, (i + 1) * TILE_SIZE) for i in (row, column)))
            if count
            else None
        )
        yield empty if tile is None else bytes(zlibng_encode(tile.tobytes(), 2))


def write_pyramid(path: Path, mask: Sequence[Runs], mpp: tuple[float, float], signature: str) -> None:
    """Write label values with a palette, in levels that halve until one tile holds the whole mask."""
    finest = mask[0].shape
    with TiffWriter(path) as tiff:
        for level in range(1 + max(0, ceil(np.log2(max(finest) / TILE_SIZE)))):
            shape = ceil(finest[0] / 2**level), ceil(finest[1] / 2**level)
            tiff.write(
                _iter_compressed_tiles([runs.resize_to(shape) for runs in mask] if level else mask),
                shape=shape,
                dtype=np.uint8,
                tile=(TILE_SIZE, TILE_SIZE),
                compression="zlib",
                photometric="palette",
                colormap=PALETTE.T.astype(np.uint16) * 257,
                resolution=(1e4 / mpp[1] / 2**level, 1e4 / mpp[0] / 2**level),
                resolutionunit="CENTIMETER",
                subfiletype=min(level, 1),
                software=signature,
                metadata=None,
            )
