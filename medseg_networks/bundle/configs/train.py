"""The builder of `train.json`."""

from dataclasses import asdict

from medseg_networks.bundle.configs.base_pipeline import CONFIG, select_for_regions
from medseg_networks.bundle.configs.common import build_entry_points, build_model, build_shared_options
from medseg_networks.bundle.configs.pipelines import create_pipeline
from medseg_networks.bundle.configs.syntax import (
    Config,
    escape_text,
    make_component,
    make_compose,
    make_monai_component,
)
from medseg_networks.bundle.spec import BundleSpec
from medseg_networks.datasets.kinds import select_pipeline_kind
from medseg_networks.utils.cache_store import DEFAULT_MAX_GB

_SPLIT_OPTIONS = (
    *("dataset_dir", "layout", "label_ending", "split_file"),
    *("groups", "held_out_share", "validation_patients", "test_patients"),
    *("patient_pattern", "fold", "folds"),
)
_TRAINING_CASES = "$@split.cases('training') + (@split.cases('validation') if @train_on_validation else [])"
_VALIDATION_CASES = "$[] if @train_on_validation else @split.cases('validation')"
_HELD_OUT_CASES = "$@split.cases('test') + ([] if @train_on_validation else @split.cases('validation'))"
_IS_SUPERVISED = "$not @unlabelled_dir"


def build_augmentation(task: BundleSpec, *transforms: Config) -> Config:
    """Regions are derived last, from labels that have been transformed with their images."""
    return make_compose(
        *transforms, *([make_component("ToRegionsBatchd", keys="label", regions="@regions")] if task.regions else [])
    )


def build_optimizer(kind: Config) -> Config:
    # float(), because YAML reads 1e-3 as text.
    rates = {"lr": "$float(@learning_rate)", "weight_decay": "$float(@weight_decay)"}
    return {**kind, "params": "$@network.parameters()", **rates}


def _get_initial_weights(task: BundleSpec) -> str | None:
    if task.fine_tunes:
        return "$os.path.join(@bundle_root, 'models', 'start', 'model.pt')"
    return "imagenet" if task.network_options.get("stem") == "mobilenet" else None


def build_train_config(task: BundleSpec) -> Config:
    return {
        **build_shared_options(task),
        "weight_averaging": None,
        **asdict(task.recipe),
        "cuda_graphs": True,
        "minutes": None,
        "seed": 0,
        "start_from": _get_initial_weights(task),
        "resume": False,
        "cache_dir": None,
        "cache_size_gb": DEFAULT_MAX_GB,
        "output_dir": "$medseg_networks.make_run_path(@bundle_root)",
        "unlabelled_dir": None,
        "pseudo_label_threshold": 0.9,
        "train_on_validation": False,
        **create_pipeline(task).build_training_options(),
        "split_file": None,
        "fold": None,
        "folds": 5,
        "patient_pattern": None,
        "groups": task.groups,
        "held_out_share": task.held_out_share,
        "validation_patients": [escape_text(patient) for patient in task.validation_patients],
        "test_patients": [escape_text(patient) for patient in task.test_patients],
        "split": create_pipeline(task).build_split(*_SPLIT_OPTIONS),
        **build_model(task),
        "loss": task.loss | select_for_regions(task, sigmoid=True),
        "optimizer": build_optimizer(make_component("Muon")),
        "augmentation": "@train#augmentation",
        "train": _build_train_section(task),
        "validate": _build_validate_section(task),
        "initialize": ["$torch.manual_seed(@seed)"],
        **build_entry_points("training", "$@train#trainer.run()"),
        "finalize": [],
    }


def _build_cache(cases: Config | str, transform: Config | str) -> Config:
    return make_component(
        "VolumeCache", data=cases, transform=transform, cache_dir="@cache_dir", max_gb="@cache_size_gb"
    )


def _build_unlabelled_dataset(task: BundleSpec) -> Config:
    pipeline = create_pipeline(task)
    inputs = {"inputs": "@unlabelled_dir", "skip": pipeline.build_inference_options()["skip"]}
    if select_pipeline_kind(task.layout).is_streamed:
        discovery = make_component("find_slides", **inputs)
        loading = pipeline.build_readers(labelled=True)  # Resampling gives a slide without a label an empty one.
    else:
        discovery = make_component("find_images", **inputs, layout="@layout", modality="@modality")
        loading = [*pipeline.build_readers(labelled=False), make_component("AddEmptyLabeld", keys="image")]
    cases = make_component(
        "select_unlabelled_cases",
        discovery=discovery,
        layout="@layout",
        held_out_cases=_HELD_OUT_CASES,
        held_out_patients="@test_patients",
        patient_pattern="@patient_pattern",
    )
    steps = [*loading, pipeline.build_cache_transform(), make_component("FindForegroundd", keys="label")]
    return _build_cache(cases, make_compose(*steps))


def _build_unlabelled_dataloader(task: BundleSpec) -> Config:
    return make_component(
        "UnlabelledBatches",
        _disabled_=_IS_SUPERVISED,
        dataset=_build_unlabelled_dataset(task),
        roi_size="@roi_size",
        batch_size="$@batch_size // 2",
        held_out=_HELD_OUT_CASES,
        max_zoom_out="$max(@zoom_out)",
        seed="$@seed + 1",
    )


def _build_tensorboard_handler() -> Config:
    is_replica = "$not medseg_networks.is_main_process()"
    return make_monai_component(
        "TensorBoardStatsHandler", _disabled_=is_replica, log_dir="@output_dir", iteration_log=False
    )


def _build_train_handlers(task: BundleSpec) -> list[Config]:
    return [
        make_component(
            "StartingWeights", network="@network", source="@start_from", **create_pipeline(task).slice_arguments
        ),
        make_component("PolySchedule", optimizer="@optimizer", warmup="@warmup"),
        make_component("Progress", validator="@validate#evaluator"),
        _build_tensorboard_handler(),
        make_component(
            "TimeBudget", _disabled_="$@minutes is None", minutes="@minutes", validator="@validate#evaluator"
        ),
        make_monai_component(
            "ValidationHandler",
            _disabled_="$@minutes is not None or not len(@validate#dataset)",
            validator="@validate#evaluator",
            interval="@val_interval",
        ),
        make_component(
            "WeightsSaver",
            network="@network",
            path="@weights",
            validator="@validate#evaluator",
            fold="@fold",
            config=CONFIG,
        ),
        make_component("Curves", output_dir="@output_dir", validator="@validate#evaluator"),
        make_component(
            "ResumeState",
            weights="@weights",
            resume="@resume",
            validator="@validate#evaluator",
            config=CONFIG,
            fold="@fold",
        ),
        make_component("RunRecord", output_dir="@output_dir", config=CONFIG),
        make_component(
            "WeightAveraging",
            _disabled_="$@weight_averaging is None",
            network="@network",
            validator="@validate#evaluator",
            decay="@weight_averaging",
        ),
        make_component(
            "SelfTraining",
            _disabled_=_IS_SUPERVISED,
            network="@network",
            batches="@train#unlabelled_dataloader",
            threshold="@pseudo_label_threshold",
        ),
    ]


def _build_train_section(task: BundleSpec) -> Config:
    pipeline = create_pipeline(task)
    return {
        "preprocessing": make_compose(
            *pipeline.build_readers(labelled=True),
            pipeline.build_cache_transform(),
            make_component("FindForegroundd", keys="label"),
        ),
        "dataset": _build_cache(_TRAINING_CASES, "@train#preprocessing"),
        "dataloader": make_component(
            "SliceBatches",
            dataset="@train#dataset",
            roi_size="@roi_size",
            batch_size="@batch_size",
            steps="@steps_per_epoch",
            foreground_share="@foreground_share",
            max_zoom_out="$max(@zoom_out)",
            seed="@seed",
        ),
        "unlabelled_dataloader": _build_unlabelled_dataloader(task),
        "augmentation": build_augmentation(
            task,
            make_component(
                "RandWarpBatchd",
                roi_size="@roi_size",
                degrees="@rotation_degrees",
                zoom_out="@zoom_out",
                mirror="@mirror",
                swaps="@mirror_swaps",
                bend="@bend",
            ),
            *pipeline.build_intensity_augmentations(),
        ),
        "inferer": make_monai_component("SimpleInferer"),
        "handlers": _build_train_handlers(task),
        "trainer": make_component(
            "SliceTrainer",
            device="@device",
            max_epochs="@epochs",
            train_data_loader="@train#dataloader",
            augmentation="@augmentation",
            network="@network",
            inferer="@train#inferer",
            loss_function="@loss",
            optimizer="@optimizer",
            max_grad_norm="@max_grad_norm",
            precision="@precision",
            cuda_graphs="@cuda_graphs",
            val_dataset="@validate#dataset",
            train_handlers="@train#handlers",
        ),
    }


def _build_validate_section(task: BundleSpec) -> Config:
    return {
        "preprocessing": make_compose(*create_pipeline(task).build_readers(labelled=True)),
        "dataset": _build_cache(_VALIDATION_CASES, "@validate#preprocessing"),
        "dataloader": make_monai_component("DataLoader", dataset="@validate#dataset", batch_size=1),
        "inferer": create_pipeline(task).build_inferer(verify=False, check_domain=False),
        "key_metric": {
            "val_mean_dice": make_component(
                "VolumeDice", labels="@labels", **select_for_regions(task, regions="@regions")
            )
        },
        "handlers": [_build_tensorboard_handler()],
        "evaluator": make_monai_component(
            "SupervisedEvaluator",
            device="@device",
            val_data_loader="@validate#dataloader",
            network="@network",
            inferer="@validate#inferer",
            metric_cmp_fn="$operator.ge",
            key_val_metric="@validate#key_metric",
            val_handlers="@validate#handlers",
        ),
    }
