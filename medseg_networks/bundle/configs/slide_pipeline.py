"""The config entries of bundles for slides."""

from typing import Any

from medseg_networks.bundle.configs.base_pipeline import BLUR, Pipeline, make_references
from medseg_networks.bundle.configs.syntax import (
    Config,
    escape_text,
    make_component,
    make_compose,
)
from medseg_networks.datasets.layouts import SLIDES


class SlidePipeline(Pipeline):
    """Slides and tiles, which stay in their files while the inferer streams them."""

    description = "window by window"

    def build_shared_options(self) -> Config:
        return {"layout": SLIDES, "mpp": None, "spacing": self.task.spacing, "min_area": self.task.min_area}

    def build_training_options(self) -> Config:
        return {"hue_probability": 0.0, "label_scheme": "auto", "label_schemes": self.task.label_schemes}

    def build_split(self, *options: str) -> Config:
        return make_component(
            "Split", **make_references(*(option for option in options if option != "label_ending"), "labels")
        )

    def build_readers(self, labelled: bool) -> list[Config]:
        resampling = make_component(
            "ResampleSlided",
            **make_references("spacing", "labels"),
            margin="$2 * max(@roi_size)",
            schemes="@label_schemes",
            scheme="@label_scheme",
        )
        return [make_component(self.kind.reader, keys="image", mpp="@mpp"), *([resampling] if labelled else [])]

    def build_cache_transform(self) -> Config:
        return make_component(self.kind.sampler)

    def build_intensity_augmentations(self) -> list[Config]:
        return [
            make_component("RandStainBatchd", keys="image", strength=0.5, prob=0.8),
            make_component("RandHueBatchd", keys="image", strength=1.2, prob="@hue_probability"),
            make_component("RandExposureBatchd", keys="image", strength=1.2, prob=0.4),
            BLUR,
            make_component("RandNoiseBatchd", keys="image", strength=0.03, prob=0.2),
        ]

    def build_inferer(self, **arguments: Any) -> Config:
        settings = make_references("spacing", "roi_size", "overlap", "min_area", "precision")
        return make_component(self.kind.inferer, **settings, classes="$len(@labels)", **arguments)

    def build_postprocessing(self, preprocessing: str, output_dir: str, *steps: Config, **arguments: Any) -> Config:
        return make_compose(
            make_component(self.kind.writer, keys="pred", output_dir=output_dir, labels="@labels", **arguments)
        )

    def build_inference_options(self) -> Config:
        skip = [escape_text(pattern) for pattern in self.task.skip]
        return {"check_domain": True, "overwrite": False, "skip": skip, "name_by": "series"}

    def build_inference_entries(self) -> Config:
        """Hosts run all of `preprocessing` on a region. The data set only opens each slide."""
        return {
            "preprocessing": make_compose(
                *self.build_readers(labelled=False), make_component("ReadRegiond", keys="image")
            ),
            "datalist": "$medseg_networks.find_slides(@dataset_dir, @skip, @name_by)",
            "dataset": make_component("CaseDataset", data="@datalist", transform="@preprocessing", steps=1),
            "inferer": self.build_inferer(**make_references("check_domain")),
            "postprocessing": self.build_postprocessing("@preprocessing", "@output_dir", needs_tissue=True),
            "results": self.build_results("overwrite"),
        }

    def build_scorer(self) -> Config:
        return make_component(self.kind.scorer, **make_references("labels", "label_schemes", "label_scheme"))
