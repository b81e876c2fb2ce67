"""A bundle's inference in MONAI Label, for volumes, 2D images and slides."""

from pathlib import Path
from typing import Any

import numpy as np
from monailabel.tasks.infer.bundle import BundleInferTask
from monailabel.utils.others.generic import name_to_device

from medseg_networks import LoadImageSlided, load_weights
from medseg_networks.errors import MedsegError
from medseg_networks.inference.predictor import BasePredictor
from medseg_networks.io.raster import PALETTE
from medseg_networks.io.slides.regions import crop_slide
from medseg_networks.io.slides.slide import Slide


class InferenceTask(BundleInferTask):
    """Runs the bundle at `path` in Label's own pipeline. `options` override those that its `inference.json` defines."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self._options = options
        super().__init__(path, {}, load_strict=True)

    def _load_bundle_config(self, path: str, config: str) -> Any:
        parser = super()._load_bundle_config(path, config)
        parser.update({name: value for name, value in self._options.items() if name in parser})
        return parser

    def _get_network(self, device: str, data: Any) -> Any:
        try:
            return super()._get_network(device, data)
        except Exception:
            load_weights(self.network, self.get_path())  # Raises a MedsegError that names the cause.
            raise


def _read_region(request: dict[str, Any], mpp: float | None) -> Slide:
    """Open the requested region lazily. Label gives `location` at level 0 and `size` at `level`, both as (x, y)."""
    slide = LoadImageSlided("image", request.get("mpp") or mpp)({"image": Path(request["image"])})["image"]
    level = request.get("level") or 0
    if not 0 <= level < len(slide.levels):
        raise MedsegError(f"{slide.source}: level must be from 0 to {len(slide.levels) - 1}, got {level}")
    size = np.multiply(request.get("size") or (0, 0), slide.levels[level].downsample).round().tolist()
    return crop_slide(slide, request.get("location") or (0, 0), size)


class SlideInferenceTask(InferenceTask):
    """Segments the whole region in one pass. Label would split it, and the objects in it, into tiles."""

    def __call__(self, request: dict[str, Any], callbacks: Any = None) -> tuple[None, dict[str, Any]]:
        get_entry = self.bundle_config.get_parsed_content
        device = name_to_device(request.get("device"))
        region = _read_region(request, get_entry("mpp"))
        predictor = BasePredictor(self._get_network(device, None), get_entry("inferer"), dict, dict, device)
        prediction = predictor.infer({"image": region})["pred"]
        labels = get_entry("labels")[1:]
        location = list(request.get("location") or (0, 0))
        elements = [
            {"label": label, "contours": [np.add(p.exterior.coords, location).round(2).tolist() for p in polygons]}
            for label, polygons in zip(labels, prediction.contours, strict=True)
        ]
        colours = dict(zip(labels, map(tuple, PALETTE[1:].tolist()), strict=False))
        annotation = {"location": location, "size": region.shape[::-1], "elements": elements, "labels": colours}
        return None, {"annotation": annotation}
