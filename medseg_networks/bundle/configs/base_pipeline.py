"""The interface of the config entries that depend on the pipeline kind."""

from abc import ABC, abstractmethod
from typing import Any

from medseg_networks.bundle.configs.syntax import Config, make_component
from medseg_networks.bundle.spec import BundleSpec
from medseg_networks.datasets.kinds import PipelineKind

COLOURS = ["red", "green", "blue"]
CONFIG = "$medseg_networks.running_config()"
BLUR = make_component("RandBlurBatchd", keys="image", strength=1.0, prob=0.25)


def make_references(*names: str) -> Config:
    """Return arguments that refer to the options of the same names."""
    return {name: f"@{name}" for name in names}


def select_for_regions(task: BundleSpec, **entries: Any) -> Config:
    """Return the entries if the task's network scores regions, and otherwise none."""
    return entries if task.regions else {}


class Pipeline(ABC):
    """Builds the entries of one task's configs from the components that its `kind` names.

    Attributes:
        description: how an input is processed, for `metadata.json`.
        channels: the names of the image's channels.
        slice_arguments: for components that must know how many slices are stacked as channels.
        renumbering: for the writer, if masks store other values than the labels'.
    """

    description: str

    def __init__(self, task: BundleSpec, kind: PipelineKind) -> None:
        self.task = task
        self.kind = kind
        self.channels = COLOURS
        self.slice_arguments: Config = {}
        self.renumbering: Config = {}

    @abstractmethod
    def build_shared_options(self) -> Config:
        """Return the top-level options of both `train.json` and `inference.json`."""

    @abstractmethod
    def build_training_options(self) -> Config:
        """Return the further top-level options of `train.json`."""

    @abstractmethod
    def build_inference_options(self) -> Config:
        """Return the further top-level options of `inference.json`."""

    def build_scoring_options(self) -> Config:
        """Return the further top-level options of `evaluate.json`."""
        return {}

    def build_paper_options(self) -> Config:
        """Return the options by which `paper.json` turns this project's additions off."""
        return {}

    def build_space(self) -> Config:
        """Return the entry `space`, if the kind has one."""
        return {}

    @abstractmethod
    def build_split(self, *options: str) -> Config:
        """Return the `Split`, with those of the `options` that apply."""

    @abstractmethod
    def build_readers(self, labelled: bool) -> list[Config]:
        """Return the transforms that read and check a scan, and its label if it is `labelled`."""

    @abstractmethod
    def build_cache_transform(self) -> Config:
        """Return the transform that converts a case to the tensors from which windows are sampled."""

    @abstractmethod
    def build_intensity_augmentations(self) -> list[Config]:
        """Return the batch transforms that follow the spatial augmentation."""

    @abstractmethod
    def build_inferer(self, **arguments: Any) -> Config:
        """Return the inferer, with these further arguments."""

    @abstractmethod
    def build_postprocessing(self, preprocessing: str, output_dir: str, *steps: Config, **arguments: Any) -> Config:
        """Return the transforms that invert `preprocessing`, apply `steps` and call the writer with `arguments`."""

    @abstractmethod
    def build_inference_entries(self) -> Config:
        """Return the entries of `inference.json` from `preprocessing` to `results`."""

    @abstractmethod
    def build_scorer(self) -> Config:
        """Return the entry `scoring` of `evaluate.json`."""

    def build_results(self, *options: str) -> Config:
        """Return the entry `results`, with these further options as arguments."""
        references = make_references("output_dir", "bundle_root", "weights", "labels", *options)
        return make_component(self.kind.results, **references, config=CONFIG)
