"""`medseg check` and `medseg new`."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from medseg_networks.bundle.configs.generate import write_configs
from medseg_networks.bundle.configs.syntax import escape_text, to_json
from medseg_networks.bundle.custom_spec import IMAGE_PRESETS, NETWORKS, SIZES, build_custom_spec
from medseg_networks.bundle.registry import get_shipped_directory, locate_bundle
from medseg_networks.bundle.spec import FINE_TUNING_RATE, IMAGENET_RATE, BundleSpec
from medseg_networks.bundle.warm_start import INITIAL_WEIGHTS_PATH, SourceBundle, write_initial_weights
from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io.annotations.names import deduplicate_names, is_structure_name, normalize_name
from medseg_networks.io.annotations.slices import ALL_SLICES
from medseg_networks.planning.dataset_summary import DatasetSummary
from medseg_networks.planning.planner import Plan, plan_training
from medseg_networks.planning.summary import format_summary
from medseg_networks.planning.validation import inspect_dataset
from medseg_networks.utils.files import translate_disk_errors

FINE_TUNING_EPOCHS = 30
CARD = """\
# {task.name}

Segments {task.summary} with {task.network}. It needs the `medseg-networks` package.

```sh
medseg train .
medseg predict . SCANS --output out
```

## Settings

These followed from the {count} labelled cases. They are options at the top of `configs/train.json`; those that
`configs/inference.json` has too must be changed in both.

```
{settings}
```

Before you share this bundle, describe its data and its scores here, and its authors in `configs/metadata.json`.
"""


def check_data(data: Path, names: Sequence[str] = (), mpp: float | None = None, **options: Any) -> DatasetSummary:
    """Print the summary and every problem, and reject data that would break training.

    The arguments are those of `inspect_dataset`.
    """
    structures = list(filter(is_structure_name, names))
    if len(deduplicate_names(structures)) < len(structures) or not all(map(normalize_name, names)):
        raise MedsegError(f"--labels must be different names, one for each value but 0, got {', '.join(names)}")
    summary = inspect_dataset(data, names, mpp, **options)
    print(format_summary(summary), flush=True)
    if summary.errors:
        raise MedsegError(f"{len(summary.errors)} error(s), listed above, would break training")
    return summary


@contextmanager
def _create_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose content becomes `directory` if the block succeeds."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise MedsegError(f"{directory}: exists, and is never overwritten; give a new directory")
    with translate_disk_errors(directory), TemporaryDirectory() as temporary:
        yield Path(temporary, directory.name)
        shutil.copytree(Path(temporary, directory.name), directory, dirs_exist_ok=True)


def _write_documents(bundle: Path, task: BundleSpec, plan: Plan, case_count: int, source: SourceBundle | None) -> None:
    shutil.copyfile(get_shipped_directory("rlunet_acdc") / "LICENSE", bundle / "LICENSE")
    (bundle / "docs").mkdir()
    (bundle / "models").mkdir(exist_ok=True)
    public = Plan({name: value for name, value in plan.values.items() if "patient" not in name}, plan.reasons)
    card = CARD.format(task=task, count=case_count, settings=public.format_table())
    (bundle / "docs/README.md").write_text(card, "utf-8")
    if source and (terms := source.directory / "docs/data_license.txt").is_file():
        origin = f"This bundle starts from the weights of {source.directory.name}, whose terms follow.\n\n"
        (bundle / "docs/data_license.txt").write_text(origin + terms.read_text("utf-8"), "utf-8")


def _merge_paper_overlay(bundle: Path, data: Path | None) -> None:
    """Write `paper.json` into the configs, as hosts apply no overlays."""
    files = {name: bundle / "configs" / f"{name}.json" for name in ("paper", "train", "inference", "metadata")}
    configs = {name: json.loads(file.read_bytes()) for name, file in files.items()}
    paper = {key: value for key, value in configs["paper"].items() if key != "weights"}
    configs["train"] |= paper | ({"dataset_dir": escape_text(str(data.resolve()))} if data else {})
    configs["inference"] |= {key: value for key, value in paper.items() if key in configs["inference"]}
    metadata = configs["metadata"]
    metadata |= {"name": escape_text(bundle.name), "version": "0.1.0", "changelog": {"0.1.0": "The paper's form."}}
    metadata.pop("eval_metrics", None)
    image = metadata["network_data_format"]["inputs"]["image"]
    image["channel_def"] = {key: name for key, name in image["channel_def"].items() if not name.endswith(" mm")}
    image["num_channels"] = len(image["channel_def"])
    image["spatial_shape"] = paper["roi_size"]
    metadata["network_data_format"]["outputs"]["pred"]["spatial_shape"] = paper["roi_size"]
    for name, file in files.items():
        file.write_text(to_json(configs[name]) + "\n", "utf-8")


def create_paper_bundle(directory: Path, like: str, data: Path | None = None) -> None:
    """Write into `directory` the untrained paper form of the bundle `like`, for `data` in that bundle's layout."""
    source = locate_bundle(like)
    with _create_directory(directory.resolve()) as bundle:
        shutil.copytree(source, bundle, ignore=shutil.ignore_patterns("models", "runs", "eval", "README.md"))
        _merge_paper_overlay(bundle, data)
        (bundle / "docs").mkdir(exist_ok=True)
        card = f"# {bundle.name}\n\nThe paper's network and recipe for `{source.name}`.\n"
        (bundle / "docs/README.md").write_text(card, "utf-8")


def _plan_network(
    summary: DatasetSummary, source: SourceBundle | None, network: str, size: str
) -> tuple[Plan, str, dict[str, Any]]:
    """Return the plan, the network's class and the network's arguments."""
    size_options, max_window = SIZES[size]
    is_same_domain = source and source.has_domain(summary.kind, summary.modality)
    plan = plan_training(summary, max_window, source.settings if source and is_same_domain else {})
    preset = NETWORKS[network]
    options = source.network_options if source else {**preset.network_options, **size_options}
    if len(plan.values["roi_size"]) == 3:
        options = {**options, "slice_mixing": True}
    uses_imagenet = not source and summary.kind in IMAGE_PRESETS
    if uses_imagenet:
        options["stem"] = "mobilenet"
        plan.set_option("start_from", "imagenet", "2D images gain from it; the first training downloads 14 MB")
    if uses_imagenet or source:
        rate = IMAGENET_RATE if options.get("stem") == "mobilenet" else FINE_TUNING_RATE
        plan.set_option("epochs", FINE_TUNING_EPOCHS, "lower, for fine-tuning")
        plan.set_option("learning_rate", rate, "lower, for fine-tuning")
    return plan, (source or preset).network, options


def create_bundle(
    directory: Path,
    data: Path,
    like: str = "",
    network: str = "",
    size: str = "",
    names: Sequence[str] = (),
    mpp: float | None = None,
    paper: bool = False,
    labelled_slices: str = ALL_SLICES,
) -> None:
    """Check the data, choose the settings, and write an untrained bundle.

    Args:
        directory: where the bundle is written. It must be new or empty.
        data, names, mpp, labelled_slices: as for `inspect_dataset`.
        like: a trained bundle to fine-tune.
        network, size: keys of `NETWORKS` and `SIZES`. The defaults are "rlunet" and "small".
        paper: whether to write the paper's network and recipe.
    """
    check_choice("--network", network or "rlunet", tuple(NETWORKS))
    check_choice("--size", size or "small", tuple(SIZES))
    if like and (network or size):
        raise MedsegError("--like decides the network's kind and size; leave that out")
    if paper and size:
        raise MedsegError("--paper decides the network's size; leave that out")
    with _create_directory(directory.resolve()) as bundle:
        source = SourceBundle(locate_bundle(like)) if like else None
        summary = check_data(data, names, mpp, labelled_slices=labelled_slices)
        plan, network_class, network_options = _plan_network(summary, source, network or "rlunet", size or "small")
        task = build_custom_spec(bundle.name, summary, plan, network_class, network_options)
        options = {**task.options, "mpp": mpp, "labelled_slices": labelled_slices}
        task = replace(task, options=options, fine_tunes=bool(source))
        write_configs(task, bundle)
        _write_documents(bundle, task, plan, len(summary.statistics), source)
        print(f"\n{plan.format_table()}")
        if summary.definition.regions and not task.regions:
            print("\nThe regions are not nested, so each label value is trained and scored as a structure.")
        if source:
            print(f"\n{write_initial_weights(source, task, bundle)} They are in {INITIAL_WEIGHTS_PATH}.")
        if paper:
            _merge_paper_overlay(bundle, None)
            print("\nThe paper's network, window and recipe replace those above.")
