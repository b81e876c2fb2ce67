"""Scoring a slide's mask by its pixels and by its objects, at the resolution of level 0."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import nan, prod
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.sparse import coo_array

from medseg_networks.datasets.case import Case
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.pairs import Pair, Preview, ScoredCase
from medseg_networks.evaluation.structure_maps import PairReaders, StructureMap
from medseg_networks.io.annotations.drawing import subtract_runs
from medseg_networks.io.annotations.json_files import read_drawing
from medseg_networks.io.annotations.numbering import AUTO_SCHEME, Schemes
from medseg_networks.io.masks import get_contours_path
from medseg_networks.io.runs import Runs, to_label_map
from medseg_networks.io.slides.kaggle import SHAPES
from medseg_networks.io.slides.masks import open_mask, read_slide_label
from medseg_networks.io.slides.names import CONTOUR_SUFFIXES, SLIDE_SUFFIXES, has_suffix
from medseg_networks.io.slides.opening import open_slide
from medseg_networks.io.slides.slide import Shape
from medseg_networks.io.slides.view import View
from medseg_networks.rendering.overlay import to_data_url
from medseg_networks.utils.overlap import compute_dice_from_counts

PREVIEW_SIZE = 1000
MAX_PREVIEW_READ_PIXELS = 2**27
COLOURS = {"label only": "#0050ff", "prediction only": "#ff8000", "both": "#00b050"}


@dataclass(frozen=True)
class ObjectScore:
    """The scores of one structure in one slide. Its `status` is one of `STATUSES`."""

    status: str
    dice: float
    precision: float
    recall: float
    matched_objects: int
    missed_objects: int
    invented_objects: int
    label_pixels: int
    predicted_pixels: int


def compare_objects(truth: Runs, predicted: Runs) -> ObjectScore:
    """Score one structure. Two objects match if their IoU exceeds 0.5, which allows each at most one match."""
    label_count, label_components = truth.label_components()
    predicted_count, predicted_components = predicted.label_components()
    label_runs, predicted_runs, lengths = truth.find_overlaps(predicted)
    indices = (label_components[label_runs], predicted_components[predicted_runs])
    intersections = coo_array((lengths, indices), shape=(label_count, predicted_count))
    intersections.sum_duplicates()
    label_sizes = np.bincount(label_components, truth.stops - truth.starts)[intersections.row]
    predicted_sizes = np.bincount(predicted_components, predicted.stops - predicted.starts)[intersections.col]
    unions = label_sizes + predicted_sizes - intersections.data
    match_count = int((2 * intersections.data > unions).sum())
    return ObjectScore(
        status=(("absent", "invented"), ("missed", "found"))[label_count > 0][predicted_count > 0],
        dice=float(compute_dice_from_counts(lengths.sum(), truth.area, predicted.area)),
        precision=match_count / predicted_count if predicted_count else nan,
        recall=match_count / label_count if label_count else nan,
        matched_objects=match_count,
        missed_objects=label_count - match_count,
        invented_objects=predicted_count - match_count,
        label_pixels=truth.area,
        predicted_pixels=predicted.area,
    )


def _get_mask_files(pair: Pair) -> list[Path]:
    return [Path(str(pair.case.label)), Path(str(pair.prediction))]


def _get_slide_path(case: Case) -> Path:
    """Return the slide's path or a substitute with its name, which selects its entry in a file for several slides."""
    return Path(str(case.image or f"{case.name}.tif"))


def _find_slide_shape(pair: Pair) -> Shape:
    """Return the slide's size from any file of the case that states it. Run-length encodings and contours need not."""
    if pair.case.image:
        return open_slide(Path(str(pair.case.image))).shape
    files = _get_mask_files(pair)
    contour_sets = [
        read_drawing(file, _get_slide_path(pair.case)) for file in files if has_suffix(file, CONTOUR_SUFFIXES)
    ]
    shapes = [open_mask(file).shape for file in files if has_suffix(file, SLIDE_SUFFIXES)]
    stated_shapes = [*shapes, *(contours.shape for contours in contour_sets), SHAPES.get(pair.case.name)]
    if shape := next(filter(None, stated_shapes), None):
        return shape
    if len(contour_sets) < len(files):
        raise MedsegError(f"{files[0]}: the runs of {pair.case.name} need its size; put the slide beside the labels")
    heights, widths = zip(*(contours.extent for contours in contour_sets), strict=True)
    return max(heights), max(widths)


def _render_background(case: Case, shape: Shape, downsampling: float) -> Image.Image:
    """Return the slide, faded, if it is available and quick to read, or else a blank image."""
    background = Image.new("RGB", shape[::-1], "#eeeeee")
    if case.image:
        with suppress(MedsegError):
            view = View(replace(open_slide(Path(str(case.image))), mpp=(1.0, 1.0)), downsampling)
            if prod(view.level.shape) <= MAX_PREVIEW_READ_PIXELS:
                thumbnail = Image.fromarray(view.read(slice(0, shape[0]), slice(0, shape[1])))
                return Image.blend(background, thumbnail, 0.6)
    return background


class SlideScoring:
    """Dice, and the precision and recall of objects, for each structure of a slide. The methods are a `Scorer`'s.

    Args:
        labels: the name of each label value, from the background's 0 on.
        label_schemes, label_scheme, label_map, prediction_map: as for `Scoring`.
    """

    metrics = ("dice", "precision", "recall")
    counts = ("matched_objects", "missed_objects", "invented_objects")

    def __init__(
        self,
        labels: Sequence[str],
        label_schemes: Schemes | None = None,
        label_scheme: str = AUTO_SCHEME,
        label_map: StructureMap | None = None,
        prediction_map: StructureMap | None = None,
    ) -> None:
        self.labels = labels
        # A class that is spelled differently is an error, and must not count as missed.
        self._readers = PairReaders(labels, label_schemes, label_scheme, label_map, prediction_map, drop_unknown=False)

    def describe_rules(self, results: Sequence[ScoredCase] = ()) -> dict[str, Any]:
        return {
            "protocol": "slides",
            "rules": "Dice is over a slide's pixels. An object is a connected component of a mask, and is matched if "
            "its IoU with an object of the other mask exceeds 0.5. A score of 0 / 0 does not count.",
        }

    def get_prediction_path(self, case: Case, directory: Path) -> Path:
        return get_contours_path(directory, case.name)

    def score_pair(self, pair: Pair) -> ScoredCase:
        scores = map(compare_objects, *self._read_masks(pair))
        return ScoredCase(pair, dict(zip(self.labels[1:], scores, strict=True)), "pixels")

    def add_absent_structures(self, results: Sequence[ScoredCase]) -> list[ScoredCase]:
        return list(results)

    def render_preview(self, pair: Pair) -> Preview:
        masks = self._read_masks(pair)
        height, width = masks[0][0].shape
        downsampling = max(height / PREVIEW_SIZE, width / PREVIEW_SIZE, 1)
        shape = (max(1, round(height / downsampling)), max(1, round(width / downsampling)))
        image = _render_background(pair.case, shape, downsampling)
        truth, predicted = (to_label_map(mask, shape) for mask in masks)
        regions = (truth > 0, predicted > 0, (truth == predicted) & (truth > 0))
        for colour, region in zip(COLOURS.values(), regions, strict=True):
            image.paste(colour, mask=Image.fromarray(region))
        return Preview(to_data_url(image), COLOURS)

    def _read_masks(self, pair: Pair) -> list[list[Runs]]:
        """Return the runs of each structure, for the label and for the prediction, without the ignored pixels."""
        shape = _find_slide_shape(pair)
        slide = _get_slide_path(pair.case)
        label_file, prediction_file = _get_mask_files(pair)
        label = read_slide_label(label_file, slide, shape, self._readers.label)
        prediction_reader = self._readers.select_prediction_reader(prediction_file)
        prediction = read_slide_label(prediction_file, slide, shape, prediction_reader)
        return [label.structures, [subtract_runs(runs, label.ignored) for runs in prediction.structures]]
