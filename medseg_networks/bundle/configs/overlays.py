"""The builders of the overlays of `train.json`. `paper.json` is also an overlay of `inference.json`."""

from medseg_networks.bundle.configs.base_pipeline import select_for_regions
from medseg_networks.bundle.configs.common import build_entry_points, build_network
from medseg_networks.bundle.configs.inference import build_evaluator
from medseg_networks.bundle.configs.pipelines import create_pipeline
from medseg_networks.bundle.configs.syntax import Config, make_component, make_compose, make_monai_component
from medseg_networks.bundle.configs.train import build_augmentation, build_optimizer
from medseg_networks.bundle.spec import BundleSpec


def build_paper_config(task: BundleSpec) -> Config:
    """Return the paper's network and recipe, as top-level keys only, which every workflow accepts."""
    paper = task.paper
    return {
        "weights": "$os.path.join(@bundle_root, 'models', 'paper', 'model.pt')",
        "spacing": None,
        "roi_size": [224, 224],
        "epochs": 150,
        "steps_per_epoch": None,
        "batch_size": paper.batch_size,
        "learning_rate": 0.05,
        "weight_decay": 1e-4,
        "warmup": 0.0,
        "weight_averaging": None,
        "zoom_out": [1.0, 1.0],
        "start_from": "imagenet" if paper.imagenet else None,
        **({"context": []} if task.context else {}),
        **create_pipeline(task).build_paper_options(),
        **select_for_regions(task, threshold=0.5),
        **paper.options,
        "network_def": build_network(task, {**paper.network, **({"swin_start": True} if paper.imagenet else {})}),
        "loss": paper.loss | select_for_regions(task, sigmoid=True),
        "optimizer": build_optimizer(paper.optimizer),
        "augmentation": build_augmentation(task, *paper.augmentation),
    }


def build_evaluate_config(task: BundleSpec) -> Config:
    """Return a config that writes masks as inference does, and scores those files as `medseg evaluate` does."""
    pipeline = create_pipeline(task)
    arguments = "@scoring, @output_dir, @overwrite, subset=@subset, weights=@scored_weights"
    return {
        "subset": "test",
        "overwrite": False,
        **pipeline.build_scoring_options(),
        "output_dir": "$os.path.join(@bundle_root, 'eval')",
        "mask_dir": "$os.path.join(str(@output_dir), 'masks')",
        "scored_weights": "$medseg_networks.fold_weights(@weights, @fold)",
        "scored_cases": (
            "$medseg_networks.select_held_out_cases(@split.cases(@subset, required=True), @scored_weights, @subset)"
        ),
        "scoring": pipeline.build_scorer(),
        "validate#preprocessing": make_compose(
            make_monai_component("SelectItemsd", keys=["image", "case"]), *pipeline.build_readers(labelled=False)
        ),
        "validate#dataset": make_component("CaseDataset", data="@scored_cases", transform="@validate#preprocessing"),
        "validate#inferer#verify": True,
        "validate#postprocessing": pipeline.build_postprocessing(
            "@validate#preprocessing", "@mask_dir", **pipeline.renumbering
        ),
        "validate#handlers": [make_component("WeightsLoader", network="@network", path="@scored_weights")],
        "validate#evaluator": build_evaluator("validate#"),
        "initialize": ["@scoring"],
        **build_entry_points(
            "evaluation",
            f"$medseg_networks.check_evaluation_output(@scored_cases, {arguments})",
            "$@validate#evaluator.run()",
            f"$medseg_networks.evaluate_cases(@scored_cases, @mask_dir, {arguments})",
        ),
    }


def build_multi_gpu_config() -> Config:
    """Return the overlay for DDP. `network` remains the unwrapped network, which the handlers load and save."""
    return {
        "device": "$medseg_networks.process_device()",
        "replicas": make_monai_component("torch.nn.parallel.DistributedDataParallel", module="@network"),
        "train#trainer#network": "@replicas",
        "validate#evaluator#_target_": "medseg_networks.SharedValidator",
        "initialize": ["$medseg_networks.join_processes(@device)", "$torch.manual_seed(@seed)"],
        "finalize": ["$torch.distributed.destroy_process_group()"],
    }
