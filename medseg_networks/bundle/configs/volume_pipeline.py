"""The config entries of bundles for volumes and 2D images."""

from typing import Any

from medseg_networks.bundle.configs.base_pipeline import BLUR, COLOURS, Pipeline, make_references, select_for_regions
from medseg_networks.bundle.configs.syntax import (
    Config,
    escape_text,
    escape_values,
    make_component,
    make_compose,
    make_monai_component,
)
from medseg_networks.bundle.spec import BundleSpec
from medseg_networks.datasets.kinds import PipelineKind
from medseg_networks.datasets.layouts import get_layout
from medseg_networks.io.volume import ANY_ORIENTATION


class VolumePipeline(Pipeline):
    """Volumes and 2D images, which are read whole."""

    description = "slice by slice"

    def __init__(self, task: BundleSpec, kind: PipelineKind) -> None:
        super().__init__(task, kind)
        layout = get_layout(task.layout)
        self.channels = COLOURS if layout.colour else list(layout.sequences) or ["image"]
        self.regions = select_for_regions(task, regions="@regions")
        self.context = make_references("context") if task.context else {}
        self.slice_arguments = {"slices": "$1 + 2 * len(@context)"} if task.context else {}
        self.renumbering = {"values": "@mask_values"} if task.mask_values else {}

    def _get_default_orientation(self) -> str | None:
        """Only a network that was trained on acquired slices in every rotation and reflection needs no orientation."""
        recipe = self.task.recipe
        is_invariant = self.task.plane == "acquired" and recipe.mirror and recipe.rotation_degrees >= 180
        return ANY_ORIENTATION if is_invariant and not recipe.mirror_swaps else None

    def build_shared_options(self) -> Config:
        task = self.task
        return {
            **select_for_regions(task, regions=task.regions, threshold=0.5),
            "modality": task.modality,
            **({"windowed_to": None, "skip_air": True} if task.modality == "CT" else {}),
            "layout": escape_values(task.layout),
            **({"sequence_order": None} if get_layout(task.layout).sequences else {}),
            **({"orientation": self._get_default_orientation()} if self.kind.spatial_dims == 3 else {}),
            "plane": task.plane,
            "spacing": task.spacing,
            "slice_spacing": task.slice_spacing,
            **({"locate_spacing": None} if self.kind.spatial_dims == 3 else {}),
            "intensity_range": task.intensity_range,
            "min_piece": task.min_piece,
            **({"context": task.context} if task.context else {}),
            **({"mask_values": task.mask_values} if task.mask_values else {}),
        }

    def build_training_options(self) -> Config:
        task = self.task
        return {
            **({"washout_share": 0.0} if task.modality == "CT" else {}),
            "mirror_axes": "$([0, 1] if @rotation_degrees >= 180 else [0]) if @mirror and not @mirror_swaps else []",
            "label_ending": escape_text(task.label_ending),
            "label_scheme": "auto",
            "label_schemes": task.label_schemes,
            "missing_structures": "unlabelled",
            "labelled_slices": "all",
        }

    def build_split(self, *options: str) -> Config:
        return make_component(
            "Split", **make_references(*options), labels="$@labels if @label_scheme == 'auto' else []"
        )

    def build_space(self) -> Config:
        settings = make_references("spacing", "slice_spacing", "intensity_range")
        return {
            "space": make_component(
                "ModelSpace", **settings, percentiles=self.task.percentiles, size="@roi_size", **self.context
            )
        }

    def build_readers(self, labelled: bool) -> list[Config]:
        task = self.task
        keys = ["image", "label"] if labelled else "image"
        order = make_references("sequence_order") if get_layout(task.layout).sequences else {}
        order |= make_references("orientation") if self.kind.spatial_dims == 3 else {}
        window = {"windowed_to": "@windowed_to", "window": "@intensity_range"} if task.modality == "CT" else {}
        expectations = {
            "modality": "@modality",
            "thick_slices": task.thick_slices,
            "spatial_dims": self.kind.spatial_dims,
        }
        encoding = {"schemes": "@label_schemes", "scheme": "@label_scheme"}
        coverage = make_references("missing_structures", "labelled_slices")
        load_label = make_component("LoadLabeld", keys="label", labels="@labels", **encoding, **coverage)
        return [
            make_component(self.kind.reader, keys="image", layout="@layout", **order),
            make_component("CheckVolumed", keys="image", channels=len(self.channels), **expectations, **window),
            *([load_label] if labelled else []),
            make_component("SlicesFirstd", keys=keys, plane="@plane"),
        ]

    def build_cache_transform(self) -> Config:
        return make_component(self.kind.sampler, space="@space")

    def build_intensity_augmentations(self) -> list[Config]:
        is_reversible = "$@plane == 'acquired'"  # An acquired stack may run in either direction.
        neighbours = make_component(
            "RandNeighboursBatchd", keys="image", **self.slice_arguments, prob=0.1, reverse=is_reversible
        )
        washout = make_component("RandWashoutBatchd", intensity_range="@intensity_range", prob="@washout_share")
        return [
            *([neighbours] if self.slice_arguments else []),
            make_component("RandSlabBatchd", blur_prob=0.25, crop_prob=0.05, reverse=is_reversible),
            *([washout] if self.task.modality == "CT" else []),
            make_component("RandShadeBatchd", keys="image", strength=0.5, prob=0.5, **self.slice_arguments),
            make_component("RandGammaBatchd", keys="image", strength=0.4, prob=0.5),
            make_component("RandCurveBatchd", keys="image", strength=0.9, prob=0.3),
            make_component("RandContrastBatchd", keys="image", strength=0.3, prob=0.25),
            BLUR,
            make_component("RandNoiseBatchd", keys="image", strength=0.05, prob=0.2),
        ]

    def build_inferer(self, **arguments: Any) -> Config:
        settings = make_references("space", "roi_size", "overlap", "mirror_axes", "min_piece", "precision")
        settings |= select_for_regions(self.task, threshold="@threshold")
        settings |= make_references("skip_air") if self.task.modality == "CT" else {}
        settings |= make_references("locate_spacing") if self.kind.spatial_dims == 3 else {}
        return make_component(self.kind.inferer, **settings, **self.regions, **arguments)

    def build_postprocessing(self, preprocessing: str, output_dir: str, *steps: Config, **arguments: Any) -> Config:
        return make_compose(
            make_monai_component("Invertd", keys="pred", transform=preprocessing, orig_keys="image"),
            *steps,
            make_component(self.kind.writer, keys="pred", output_dir=output_dir, **arguments),
        )

    def build_inference_options(self) -> Config:
        task = self.task
        skip = [escape_text(pattern) for pattern in (f"*{task.label_ending}", *task.skip)]
        # Training mirrors the rows, and with a half turn the columns.
        axes = [0, 1] if task.recipe.rotation_degrees >= 180 else [0]
        return {
            "mirror_axes": axes if task.recipe.mirror and not task.recipe.mirror_swaps else [],
            "check_domain": True,
            "save_probabilities": False,
            "output_format": "nifti",
            "structures": None,
            "split_structures": False,
            "overwrite": False,
            **select_for_regions(task, mask_values=None),
            "skip": skip,
            "name_by": "series",
            "series": None,
        }

    def build_inference_entries(self) -> Config:
        task = self.task
        selection = make_references("structures", "labels", *self.regions)
        saving = {**make_references("output_format", "split_structures"), **selection}
        return {
            "preprocessing": make_compose(*self.build_readers(labelled=False)),
            "datalist": (
                "$medseg_networks.find_images("
                "@dataset_dir, @skip, @layout, @modality, @output_format, @name_by, @series)"
            ),
            "dataset": make_component("CaseDataset", data="@datalist", transform="@preprocessing"),
            "inferer": self.build_inferer(**make_references("check_domain", "save_probabilities")),
            "postprocessing": self.build_postprocessing(
                "@preprocessing",
                "@output_dir",
                make_component("SelectStructuresd", keys="pred", **selection),
                **saving,
                model=escape_text(f"{task.name} {task.version}"),
                **(select_for_regions(task, values="@mask_values") or self.renumbering),
            ),
            "results": self.build_results("plane", "overwrite", "structures", *self.regions),
        }

    def build_paper_options(self) -> Config:
        locating = {"locate_spacing": None} if self.kind.spatial_dims == 3 else {}
        return {"slice_spacing": None, **locating, "mirror_axes": [], "min_piece": 0.0}

    def build_scoring_options(self) -> Config:
        return {"protocol": self.task.protocol, "tolerance": 2.0}

    def build_scorer(self) -> Config:
        rules = make_references("labels", *self.regions, "label_schemes", "label_scheme", "protocol", "tolerance")
        rules |= make_references("missing_structures", "labelled_slices")
        return make_component(self.kind.scorer, **rules, **(make_references("mask_values") if self.renumbering else {}))
