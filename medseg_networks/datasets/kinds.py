"""The registry of pipeline kinds: volumes, 2D images and slides.

A bundle's kind is selected once, by `select_pipeline_kind`. Other code reads the entry's fields, or uses the entry as
the key of a table of its own implementations, and never compares layouts or modalities to infer the kind.
"""

from dataclasses import dataclass, replace

from medseg_networks.datasets.layouts import SLIDES, LayoutName, get_layout
from medseg_networks.io.formats import RASTER

ULTRASOUND = "US"  # Up to release 0.5.0, configs state this modality for 2D images of any origin.


@dataclass(frozen=True)
class PipelineKind:
    """One kind of pipeline. Components are given by their public names, so that the registry imports no torch.

    Attributes:
        name: what messages call the inputs, in the plural.
        reader: the transform that opens an input.
        sampler: the transform that converts a case to the tensors from which training windows are sampled.
        inferer: runs the network over an input.
        writer: the transform that writes a prediction.
        scorer: compares predictions with labels.
        results: stores the records, tables and report of a batch.
        spatial_dims: the number of spatial axes of an input.
        spacing_unit: the unit of the option `spacing`.
        is_streamed: whether an input stays in its file, from which the inferer reads one region at a time.
    """

    name: str
    reader: str
    sampler: str
    inferer: str
    writer: str
    scorer: str
    results: str
    spatial_dims: int
    spacing_unit: str
    is_streamed: bool


VOLUME_KIND = PipelineKind(
    name="volumes",
    reader="LoadImageVolumed",
    sampler="ToModelSpaced",
    inferer="SliceWindowInferer",
    writer="SaveImageMaskd",
    scorer="Scoring",
    results="BatchResults",
    spatial_dims=3,
    spacing_unit="mm",
    is_streamed=False,
)
IMAGE_KIND = replace(VOLUME_KIND, name="2D images", spatial_dims=2)
SLIDE_KIND = PipelineKind(
    name="slides",
    reader="LoadImageSlided",
    sampler="ToAbsorbedd",
    inferer="SlideInferer",
    writer="SaveImageSlided",
    scorer="SlideScoring",
    results="SlideResults",
    spatial_dims=2,
    spacing_unit="µm",
    is_streamed=True,
)


def select_pipeline_kind(layout: LayoutName | None, modality: str | None = None) -> PipelineKind:
    """Select the kind of a bundle or a data set.

    Args:
        layout: its option `layout`.
        modality: its option `modality`. Ultrasound is 2D in any format.

    Returns:
        The registry entry.
    """
    if layout == SLIDES:
        return SLIDE_KIND
    reads_images = layout is not None and RASTER in get_layout(layout).formats
    return IMAGE_KIND if reads_images or modality == ULTRASOUND else VOLUME_KIND
