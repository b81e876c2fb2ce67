"""Recognising and reading the JSON label formats: GeoJSON, LabelMe and COCO."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io.annotations.coco import CocoFile
from medseg_networks.io.annotations.drawing import Drawing
from medseg_networks.io.annotations.labelme import parse_labelme
from medseg_networks.io.slides.geojson import parse_geojson

LABELME = "LabelMe"
COCO = "COCO"
GEOJSON = "GeoJSON"


@contextmanager
def _translate_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except MedsegError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else format_error(error)
        raise MedsegError(f"{path}: is not GeoJSON, LabelMe or COCO polygons ({cause}); export it again") from error


def _get_content_format(content: object) -> str:
    keys = content.keys() if isinstance(content, dict) else set()
    return LABELME if "shapes" in keys else COCO if {"images", "annotations"} <= keys else GEOJSON


def detect_json_format(path: Path) -> str | None:
    """Return `LABELME` or `COCO` if the file at `path` is valid JSON of that form, and else None."""
    if path.suffix.lower() == ".json":
        with suppress(OSError, ValueError, RecursionError):
            if (json_format := _get_content_format(json.loads(path.read_bytes()))) != GEOJSON:
                return json_format
    return None


@lru_cache(maxsize=4)
def _parse_file(path: Path, *_version: int) -> Drawing | CocoFile:
    """The cache keeps a COCO file from being parsed again for each image."""
    content = json.loads(path.read_bytes())
    json_format = _get_content_format(content)
    if json_format == COCO:
        return CocoFile(path, content)
    return parse_labelme(path, content) if json_format == LABELME else parse_geojson(path, content)


def open_json_labels(path: Path) -> Drawing | CocoFile:
    """Return the drawing in a GeoJSON or LabelMe file, or the index of a COCO file."""
    with _translate_parse_errors(path):
        status = path.stat()
        return _parse_file(path, status.st_mtime_ns, status.st_size)


def read_drawing(path: Path, image: Path | None = None) -> Drawing:
    """Read the shapes that were drawn on one image.

    Args:
        path: a GeoJSON, LabelMe or COCO file.
        image: the image's file, which selects the entry of a COCO file.
    """
    content = open_json_labels(path)
    if isinstance(content, Drawing):
        return content
    if image is None:
        raise MedsegError(f"{path}: is a COCO file, which labels many images; give it together with the images")
    with _translate_parse_errors(path):
        return content.create_drawing(image)
