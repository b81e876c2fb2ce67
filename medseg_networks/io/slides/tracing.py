"""Tracing the contours of a slide's objects from class scores that arrive band by band."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np
import shapely
from contourpy import contour_generator
from shapely import Polygon

from medseg_networks.errors import MedsegError
from medseg_networks.io.runs import Runs, rasterize_polygons
from medseg_networks.io.slides.geojson import get_rings
from medseg_networks.io.slides.slide import Slide
from medseg_networks.io.slides.view import View

PRECISION = 0.01  # of a pixel of level 0, as in QuPath
MIN_TISSUE_MM2 = 0.02  # Stained area below both limits is dust.
MIN_TISSUE_FRACTION = 0.01


@dataclass(frozen=True)
class SlidePrediction:
    """The `contours` of the labels from 1 on, in pixels of level 0, with a small RGB `overview` of their slide."""

    slide: Slide
    contours: list[list[Polygon]]
    tissue_mm2: float
    overview: np.ndarray
    confidences: list[list[float]] = field(default_factory=list)  # the estimated Dice of each of the `contours`

    @cached_property
    def mask(self) -> list[Runs]:
        return [rasterize_polygons(self.slide.shape, map(get_rings, polygons)) for polygons in self.contours]

    def check_tissue(self) -> None:
        """Reject a slide that shows only background."""
        assert self.slide.mpp
        if self.tissue_mm2 < min(
            MIN_TISSUE_MM2, MIN_TISSUE_FRACTION * prod(self.slide.shape) * prod(self.slide.mpp) / 1e6
        ):
            raise MedsegError(
                f"{self.slide.source}: shows no stained tissue; give a brightfield image of it, in colour"
            )


class Tracer:
    """Traces the zero level of each label's logit margin between the pixels of `view`, so contours are not stepped.

    Each band is traced together with the last row of the previous one, so the parts of an object share an edge.
    """

    def __init__(self, view: View, classes: int) -> None:
        self._view = view
        self._top = 0
        # The first and the last row and column are repeated on the slide's border, so that contours reach it.
        self._y, self._x = (
            np.concatenate([[0], (np.arange(count) + 0.5) * step, [side]])
            for count, step, side in zip(view.shape, view.step, view.slide.shape, strict=True)
        )
        self._previous_row: np.ndarray | None = None
        self._parts: list[list[Polygon]] = [[] for _ in range(1, classes)]

    def add_band(self, margins: np.ndarray) -> None:
        """Trace the next rows. `margins` (labels, rows, columns) is by how much each label outscores all others."""
        top = self._top
        self._top += margins.shape[1]
        above = margins[:, :1] if self._previous_row is None else self._previous_row
        below = [margins[:, -1:]] if self._top == self._view.shape[0] else []
        margins = np.concatenate([above, margins, *below], axis=1)
        self._previous_row = margins[:, -1:].copy()
        for margin, parts in zip(margins, self._parts, strict=True):
            has_label = np.pad((margin > 0).any(0), 1, "edge")
            # Columns that neither have the label nor adjoin it are omitted, which changes no contour.
            columns = np.flatnonzero(np.convolve(has_label, [1, 1, 1], "same"))
            if len(columns):
                values = margin[:, (columns - 1).clip(0, margin.shape[1] - 1)]
                y = self._y[top : top + len(margin)]
                generator = contour_generator(self._x[columns], y, values, fill_type="OuterOffset")
                for points, offsets in zip(*generator.filled(0, np.inf), strict=True):
                    shell, *holes = np.split(points, offsets[1:-1])
                    parts.append(Polygon(shell, holes))

    def build_polygons(self, min_area: float) -> list[list[Polygon]]:
        """Return each label's objects from the top down. One under `min_area` µm² is kept only on the border."""
        slide = self._view.slide
        assert slide.mpp
        border = shapely.box(0, 0, slide.shape[1], slide.shape[0]).exterior
        contours = []
        for parts in self._parts:
            valid = shapely.make_valid(parts, method="structure", keep_collapsed=False)
            objects = shapely.get_parts(shapely.disjoint_subset_union_all(shapely.set_precision(valid, PRECISION)))
            areas = shapely.area(objects) * slide.mpp[0] * slide.mpp[1]
            kept = objects[(areas > 0) & ((areas >= min_area) | shapely.intersects(objects, border))]
            contours.append(sorted(shapely.orient_polygons(kept), key=lambda polygon: polygon.bounds[1::-1]))
        return contours
