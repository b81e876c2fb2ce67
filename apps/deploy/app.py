"""A MONAI Deploy app: a DICOM study in, and a DICOM SEG out for each series that fits the bundle.

The environment variable MEDSEG_OPTIONS may hold a JSON object of overrides for the bundle's `inference.json`.
"""

import json
import logging
import os
from pathlib import Path

from monai.deploy.core import AppContext, Application
from operators import SegmentationOperator, SegWriter, SeriesSource

from medseg_networks import MedsegError, Predictor, SaveImageMaskd, find_images
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.datasets.layouts import get_layout

logger = logging.getLogger(__name__)

OUTPUT_FORMAT = "dicom-seg"


def _find_bundle(model_path: Path) -> Path:
    """The packager puts a model into a subdirectory of the model path."""
    configs = sorted(model_path.glob("configs/inference.json")) or sorted(model_path.rglob("configs/inference.json"))
    if len(configs) != 1:
        raise MedsegError(f"{model_path}: contains {len(configs)} bundles; give one bundle's directory as --model")
    return configs[0].parents[1]


class SegmentationApp(Application):
    """Segments the series of a study that fit a bundle.

    Args:
        context: Has the paths of the study, the output directory and the bundle.

    Attributes:
        cases: The series to segment.
        failures: The message of each rejected series.
    """

    def __init__(self, context: AppContext) -> None:
        super().__init__()
        bundle = _find_bundle(Path(context.model_path))
        get_entry = build_workflow(bundle, "inference", logs=False).parser.get_parsed_content
        self._predictor = Predictor(bundle, **json.loads(os.environ.get("MEDSEG_OPTIONS", "{}")))
        if self._predictor.kind.is_streamed or not get_layout(get_entry("layout")).dicom:
            raise MedsegError(f"{context.model_path}: this bundle does not take a single DICOM series")
        self._writer = SaveImageMaskd(
            "pred",
            context.output_path,
            output_format=OUTPUT_FORMAT,
            labels=self._predictor.labels,
            model=f"{get_entry('_meta_#name')} {get_entry('_meta_#version')}",
        )
        discovery = find_images(context.input_path, ["*"], get_entry("layout"), get_entry("modality"), OUTPUT_FORMAT)
        self.cases = list(discovery)
        self.failures = [str(failed) for failed in discovery.failed]
        for skipped in discovery.skipped:
            logger.info("skipped %s", skipped)

    def compose(self) -> None:
        segmentation = SegmentationOperator(self, self._predictor, self.failures)
        self.add_flow(SeriesSource(self, self.cases), segmentation, {("case", "case")})
        self.add_flow(segmentation, SegWriter(self, self._writer), {("prediction", "prediction")})


def segment_study(context: AppContext) -> None:
    """Run the app, and raise a `MedsegError` afterwards if a series was rejected or none was found."""
    app = SegmentationApp(context)
    if app.cases:
        app.run()
    if app.failures or not app.cases:
        raise MedsegError("; ".join(app.failures) or "no series fits this bundle; see above why each was skipped")
