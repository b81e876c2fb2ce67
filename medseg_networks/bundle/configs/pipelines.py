"""Selecting the config builder for a bundle's pipeline kind."""

from medseg_networks.bundle.configs.base_pipeline import Pipeline
from medseg_networks.bundle.configs.slide_pipeline import SlidePipeline
from medseg_networks.bundle.configs.volume_pipeline import VolumePipeline
from medseg_networks.bundle.spec import BundleSpec
from medseg_networks.datasets.kinds import IMAGE_KIND, SLIDE_KIND, VOLUME_KIND, PipelineKind, select_pipeline_kind

PIPELINES: dict[PipelineKind, type[Pipeline]] = {
    VOLUME_KIND: VolumePipeline,
    IMAGE_KIND: VolumePipeline,
    SLIDE_KIND: SlidePipeline,
}


def create_pipeline(task: BundleSpec) -> Pipeline:
    """Return the builder of the config entries that depend on the task's pipeline kind."""
    kind = select_pipeline_kind(task.layout, task.modality)
    return PIPELINES[kind](task, kind)
