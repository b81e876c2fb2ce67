"""Images of contours on a slide."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from shapely import Polygon, box, intersects

from medseg_networks.io.raster import PALETTE
from medseg_networks.io.slides.geojson import get_rings


def draw_contours(image: Image.Image, contours: Sequence[Sequence[Polygon]], step: Any, corner: Any = (0, 0)) -> None:
    """Draw contours on an image of a region of a slide.

    Args:
        image: an RGB or RGBA image. It is modified in place.
        contours: the polygons of each label from 1 on.
        step: the (height, width) of one of the image's pixels, in the polygons' units.
        corner: the (row, column) of the image's first pixel, in its own pixels.
    """
    draw = ImageDraw.Draw(image)
    visible = box(*np.multiply(corner, step)[::-1], *(np.add(corner, image.size[::-1]) * step)[::-1])
    for label, polygons in enumerate(contours, 1):
        for ring in chain.from_iterable(map(get_rings, compress(polygons, intersects(visible, polygons)))):
            points = (ring / step[::-1] - corner[::-1]).ravel().tolist()
            draw.line(points, "white", 3)  # A line of one colour is invisible in some stain.
            draw.line(points, tuple(PALETTE[label].tolist()), 1)
