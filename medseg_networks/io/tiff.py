"""What the readers of TIFF images, stacks and slides share: opening a file, its pixel size and its pixel format."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffFile, TiffPageSeries

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io import colors
from medseg_networks.io.diagnostics import capture_log_messages
from medseg_networks.io.units import get_micrometres

SUFFIXES = (".tif", ".tiff")
RESOLUTION_UNITS = {RESUNIT.INCH: "in", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
COLOR_SPACES = {
    PHOTOMETRIC.RGB: colors.RGB,
    PHOTOMETRIC.MINISBLACK: colors.GREY,
    PHOTOMETRIC.MINISWHITE: colors.INVERTED_GREY,
    PHOTOMETRIC.PALETTE: colors.PALETTE_INDEX,
    PHOTOMETRIC.SEPARATED: colors.CMYK,
    PHOTOMETRIC.YCBCR: colors.YCBCR,
    PHOTOMETRIC.CIELAB: colors.CIELAB,
    PHOTOMETRIC.ICCLAB: colors.ICCLAB,
}


@contextmanager
def translate_decode_errors(path: Path) -> Iterator[None]:
    """Raise any decoder's exception as a `MedsegError` about the file at `path`."""
    try:
        yield
    except (MedsegError, MemoryError):
        raise
    except Exception as error:  # Each codec has its own exceptions.
        raise MedsegError(
            f"{path}: is truncated, damaged or in an unsupported format ({format_error(error)}); copy it again"
        ) from error


@contextmanager
def open_complete_tiff(path: Path) -> Iterator[TiffFile]:
    """Open a TIFF, and reject it if it is truncated. tifffile would only log that, and return the remaining pages."""
    with capture_log_messages("tifffile") as messages, translate_decode_errors(path), TiffFile(path) as tiff:
        pages: list[Any] = [page for series in tiff.series for level in series.levels for page in level.pages]
        ends = (max(np.add(page.dataoffsets, page.databytecounts)) for page in pages if page is not None)
        has_lost_pages = any(re.search("invalid.* offset|corrupted|SubIFD", message) for message in messages)
        if has_lost_pages or max(ends, default=np.inf) > tiff.filehandle.size:
            raise MedsegError(f"{path}: is truncated, as parts of it lie beyond its end; copy it again")
        yield tiff


def _get_ome_attributes(series: TiffPageSeries) -> dict[str, str]:
    """Return the attributes of the OME Pixels element of the series' size, or none."""
    page = series.keyframe
    if not (xml := page.parent.ome_metadata):
        return {}
    size = {"SizeX": str(page.imagewidth), "SizeY": str(page.imagelength)}
    elements = (element.attrib for element in ElementTree.fromstring(xml).iterfind(".//{*}Pixels"))
    return next((attributes for attributes in elements if size.items() <= attributes.items()), {})


def read_voxel_size(series: TiffPageSeries) -> tuple[float, float, float | None] | None:
    """Return the µm between columns, rows and pages. It is None if the file states none, and so is the last alone."""
    ome = _get_ome_attributes(series)
    sizes = {
        axis: float(ome[key]) * (get_micrometres(ome.get(f"{key}Unit", "µm")) or np.nan)
        for axis in "XYZ"
        if (key := f"PhysicalSize{axis}") in ome
    }
    if "X" in sizes:
        return sizes["X"], sizes.get("Y", sizes["X"]), sizes.get("Z")
    page = series.keyframe
    imagej = page.parent.imagej_metadata or {}
    imagej_unit = get_micrometres(str(imagej.get("unit", "")))
    unit = imagej_unit or get_micrometres(RESOLUTION_UNITS.get(RESUNIT(page.resolutionunit), ""))
    x_resolution, y_resolution = page.resolution
    if not (unit and "XResolution" in page.tags and x_resolution and y_resolution):
        return None
    depth_unit = get_micrometres(str(imagej.get("zunit", ""))) or imagej_unit
    depth = depth_unit and abs(float(imagej.get("spacing", 1))) * depth_unit  # ImageJ omits a spacing of 1.
    return unit / x_resolution, unit / y_resolution, depth


def get_color_space(page: Any, channel_count: int) -> str | None:
    """Return the colour space of the decoded pixels, or None if it is unsupported or has other channels."""
    space = COLOR_SPACES.get(page.photometric)
    if space == colors.YCBCR and page.compression in JPEG_COMPRESSIONS and page.samplesperpixel > 1:
        space = colors.RGB if page.planarconfig == 1 else space  # The decoder converts interleaved samples.
    if space == colors.GREY and channel_count == 3:  # a page or a plane for each colour
        space = colors.RGB
    return space if space and channel_count - colors.CHANNEL_COUNTS[space] in (0, 1) else None


def read_pixel_format(
    series: TiffPageSeries, space: str, channel_count: int, read_sample: Callable[[], np.ndarray]
) -> colors.PixelFormat:
    """Return the pixel format of a series.

    Args:
        series: the image.
        space: the result of `get_color_space`.
        channel_count: its samples per pixel, times its pages.
        read_sample: returns some pixels (rows, columns, channels). It is called if the white level depends on them.
    """
    page = series.keyframe
    color_count = colors.CHANNEL_COUNTS[space]
    has_alpha = channel_count > color_count and any(kind != EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples)
    bits = int(np.max(page.bitspersample))
    if space == colors.PALETTE_INDEX:
        palette = np.asarray(page.colormap).T
        return colors.PixelFormat(space, 2**bits - 1, has_alpha, (palette >> 8 * int(palette.max() > 255)).astype("u1"))
    white_level = 1.0 if series.dtype.kind == "f" else 2.0**bits - 1
    if bits > 8 and space in (colors.RGB, colors.GREY):
        stated_bits = int(_get_ome_attributes(series).get("SignificantBits", bits))
        white_level = colors.infer_white_level(read_sample()[..., :color_count], stated_bits)
    return colors.PixelFormat(space, white_level, has_alpha)
