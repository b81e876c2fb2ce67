"""Reading LabelMe's JSON files."""

import base64
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from shapely import Point

from medseg_networks.io.annotations.drawing import Drawing, close_ring, compute_run_union, subtract_runs
from medseg_networks.io.annotations.names import BACKGROUND_NAME, normalize_name
from medseg_networks.io.runs import Runs, from_bands, merge_runs, rasterize_polygons
from medseg_networks.io.slides.slide import Shape
from medseg_networks.io.volume import check_image_size

TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def _decode_bitmap(item: Mapping[str, Any], shape: Shape, path: Path) -> Runs:
    """Decode a shape of the type "mask": a PNG whose corner is at the shape's first point."""
    with Image.open(BytesIO(base64.b64decode(item["mask"])), formats=("PNG",)) as image:
        check_image_size(path, image.size)
        canvas = Image.new("L", shape[::-1])
        left, top = map(int, item["points"][0])
        canvas.paste(image.convert("L"), (left, top))
    return from_bands(shape, [np.asarray(canvas).clip(0, 1)]).get(1, merge_runs(shape))


def _rasterize_shape(item: Mapping[str, Any], shape: Shape, path: Path) -> Runs:
    shape_type = item.get("shape_type") or "polygon"
    if shape_type == "mask":
        return _decode_bitmap(item, shape, path)
    points = np.array(item["points"], float)
    if shape_type == "circle":
        points = np.array(Point(points[0]).buffer(float(np.linalg.norm(points[1] - points[0])), 64).exterior.coords)
    elif shape_type == "rectangle" and len(points) == 2:
        points = np.column_stack([points[[0, 1, 1, 0], 0], points[[0, 0, 1, 1], 1]])
    elif shape_type not in ("polygon", "rectangle", "rotation", "oriented_rectangle"):
        raise ValueError(f"the shape type {shape_type} is unknown")
    return rasterize_polygons(shape, [[close_ring(points)]])


def parse_labelme(path: Path, content: Mapping[str, Any]) -> Drawing:
    """Convert the `content` of a LabelMe file. A shape of the class `_background_` erases the shapes before it."""
    shape = (int(content["imageHeight"]), int(content["imageWidth"]))
    check_image_size(path, shape)
    items = [item for item in content["shapes"] if item.get("shape_type") not in TYPES_WITHOUT_AREA]
    runs: dict[str, Runs] = {}
    for item in items:
        name = str(item["label"]).strip()
        pixels = _rasterize_shape(item, shape, path)
        if normalize_name(name) == BACKGROUND_NAME:
            runs = {other: subtract_runs(earlier, pixels) for other, earlier in runs.items()}
        else:
            runs[name] = compute_run_union(shape, [runs.get(name, pixels), pixels])
    unused_count = len(content["shapes"]) - len(items)
    notes = [f"{unused_count} point(s) or line(s) have no area and are not used"] if unused_count else []
    return Drawing(path, {}, shape, runs=runs, notes=notes)
