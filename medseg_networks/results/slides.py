"""The results of a batch of slides or tiles."""

from collections.abc import Mapping, Sequence
from itertools import chain
from math import prod
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image
from shapely import Polygon

from medseg_networks.datasets.case import Case
from medseg_networks.io.slides import rle
from medseg_networks.io.slides.slide import Slide
from medseg_networks.io.slides.tracing import SlidePrediction
from medseg_networks.io.slides.view import View
from medseg_networks.rendering.contours import draw_contours
from medseg_networks.rendering.overlay import build_legend, to_data_url
from medseg_networks.results.batch import Batch, CaseDescription, describe_quality
from medseg_networks.results.records import NOTHING_FOUND, OK, TRUNCATED, Row
from medseg_networks.results.views import SLIDE_TABLES

CROP_COUNT = 12
CROP_SIZE = 176
CROP_FIELD_FACTOR = 1.6  # A crop's side, in multiples of a large object's.
OVERVIEW_SIZE = 900
MAX_REREAD_PIXELS = 2**24
BORDER_TOLERANCE_PIXELS = 0.5


def _measure_object(prediction: SlidePrediction, polygon: Polygon) -> Row:
    assert prediction.slide.mpp
    height, width = prediction.slide.shape
    left, top, right, bottom = polygon.bounds
    is_truncated = min(left, top, width - right, height - bottom) < BORDER_TOLERANCE_PIXELS
    centroid = polygon.centroid
    return {
        "area_um2": round(polygon.area * prod(prediction.slide.mpp), 1),
        "x": round(centroid.x),
        "y": round(centroid.y),
        "status": TRUNCATED if is_truncated else OK,
    }


def measure_objects(prediction: SlidePrediction, labels: Sequence[str]) -> tuple[list[Row], list[Row]]:
    """Measure the objects of a slide.

    Args:
        prediction: the slide's contours.
        labels: the name of each label.

    Returns:
        The slide's rows of `slides.csv` and of `objects.csv`, without their case.
    """
    sizes = []
    objects: list[Row] = []
    tissue_mm2 = prediction.tissue_mm2
    for index, (label, polygons) in enumerate(zip(labels[1:], prediction.contours, strict=True)):
        confidences = prediction.confidences[index] if prediction.confidences else []
        rows = [
            {"structure": label, "number": number, **_measure_object(prediction, polygon)}
            for number, polygon in enumerate(polygons, 1)
        ]
        for row, confidence in zip(rows, confidences, strict=False):
            row["confidence"] = round(confidence, 3)
        objects += rows
        sizes.append(
            {
                "structure": label,
                "count": len(rows),
                "mean_area_um2": round(fmean(row["area_um2"] for row in rows), 1) if rows else None,
                "tissue_mm2": round(tissue_mm2, 4),
                "count_per_mm2": round(len(rows) / tissue_mm2, 3) if tissue_mm2 else None,
                "confidence": round(fmean(confidences), 3) if confidences else None,
            }
        )
    return sizes, objects


def _render_layers(prediction: SlidePrediction, image: Image.Image, step: Any, corner: Any = (0, 0)) -> Row:
    overlay = Image.new("RGBA", image.size)
    draw_contours(overlay, prediction.contours, step, corner)
    return {"scan": to_data_url(image), "overlay": to_data_url(overlay, "png")}


def _render_overview(prediction: SlidePrediction) -> Row:
    slide = prediction.slide
    assert slide.mpp
    pixels = prediction.overview
    if max(pixels.shape) < OVERVIEW_SIZE / 2 and prod(slide.shape) <= MAX_REREAD_PIXELS:
        view = View(slide, slide.mpp[1] * max(1, max(slide.shape) / OVERVIEW_SIZE))
        pixels = view.read(slice(0, view.shape[0]), slice(0, view.shape[1]))
    image = Image.fromarray(pixels)
    image.thumbnail((OVERVIEW_SIZE, OVERVIEW_SIZE))
    layers = _render_layers(prediction, image, np.divide(slide.shape, image.size[::-1]))
    return {"name": "overview", "start": 0, "slices": [{"title": "", **layers}]}


def _render_crops(prediction: SlidePrediction, objects: Sequence[Row]) -> Row:
    """Render objects at one scale, from the smallest to the largest."""
    assert prediction.slide.mpp
    areas = [polygon.area for polygon in chain.from_iterable(prediction.contours)]
    field = max(CROP_FIELD_FACTOR * float(np.percentile(areas, 90)) ** 0.5, CROP_SIZE / 2)
    view = View(prediction.slide, field * prediction.slide.mpp[1] / CROP_SIZE)
    slices = []
    by_area: np.ndarray = np.argsort(areas)
    ranks: np.ndarray = np.linspace(0, len(areas) - 1, CROP_COUNT).round().astype(int)
    for index in by_area[np.unique(ranks)]:
        row = objects[index]
        axes = zip((row["y"], row["x"]), view.step, view.shape, strict=True)
        start = [max(0, min(int(centre / step) - CROP_SIZE // 2, size - CROP_SIZE)) for centre, step, size in axes]
        stop = [min(first + CROP_SIZE, size) for first, size in zip(start, view.shape, strict=True)]
        pixels = view.read(*map(slice, start, stop))
        title = f"no. {row['number']}, {row['area_um2']:,.0f} µm²"
        slices.append({"title": title, **_render_layers(prediction, Image.fromarray(pixels), view.step, start)})
    return {"name": "objects", "start": 0, "slices": slices}


class SlideResults(Batch):
    """Writes the records, `cases.csv`, `slides.csv`, `objects.csv`, `report.html` and, for one label, `rle.csv`."""

    tables = SLIDE_TABLES

    def describe_geometry(self, case: Case, image: Any) -> Row:
        if not isinstance(image, Slide) or not image.mpp:
            return {}
        return {"shape": list(image.shape[::-1]), "spacing_mm": [mpp / 1000 for mpp in image.mpp[::-1]]}

    def describe_case(self, case: Case, data: Mapping[str, Any]) -> CaseDescription:
        prediction: SlidePrediction = data["pred"]
        slide = prediction.slide
        sizes, objects = measure_objects(prediction, self.labels)
        entries = {
            "width": slide.shape[1],
            "height": slide.shape[0],
            "mpp": slide.mpp,
            **self.describe_geometry(case, slide),
            "repairs": [*slide.notes, *([] if objects else [NOTHING_FOUND])],
            **describe_quality(data),
            "sizes": sizes,
        }
        views = [_render_overview(prediction), *([_render_crops(prediction, objects)] if objects else [])]
        preview = {"views": views, "legend": build_legend(self.labels, range(len(self.labels)))}
        encoding = rle.encode_runs(prediction.mask[0]) if len(prediction.mask) == 1 else None
        return CaseDescription(entries, preview, part={"objects": objects, "rle": encoding})
