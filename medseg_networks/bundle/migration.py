"""The migration of configs that earlier releases wrote. It is applied at load, and changes no file."""

from typing import Any

from medseg_networks.bundle.configs.syntax import Config

MIGRATED_KEY = "_migrated_"  # lists the top-level options that the migration added
INFERER_OPTIONS = {
    "medseg_networks.SliceWindowInferer": ("check_domain", "save_probabilities"),
    "medseg_networks.SlideInferer": ("check_domain",),
}
DISCOVERY_OPTIONS = {
    "$medseg_networks.find_images": ("name_by", "series"),
    "$medseg_networks.find_slides": ("name_by",),
}
ORIENTED_LAYOUTS = ("btcv", "brats")  # Their bundles were trained on scans with a known orientation.
SHARED_RUN_PATH = "$os.path.join(@bundle_root, 'runs', time.strftime('%Y%m%d_%H%M%S'))"  # not unique to a run


def _find_checked_modality(config: Config) -> Any:
    """Release 0.1.0 states the modality only as an argument of `CheckVolumed`."""
    preprocessing = config.get("preprocessing") or config.get("train", {}).get("preprocessing") or {}
    transforms = preprocessing.get("transforms", []) if isinstance(preprocessing, dict) else []
    checks = (step for step in transforms if isinstance(step, dict) and "CheckVolumed" in step.get("_target_", ""))
    return next(checks, {}).get("modality")


def _forward_series_options(config: Config) -> None:
    """Pass `name_by` and `series` to a `datalist` that predates them, if the user has set either."""
    datalist = config.get("datalist")
    if isinstance(datalist, str):
        for name in DISCOVERY_OPTIONS.get(datalist.partition("(")[0], ()):
            if name in config and f"@{name}" not in datalist:
                config["datalist"] = f"{config['datalist'].removesuffix(')')}, {name}=@{name})"


def _forward_inferer_options(config: Config) -> None:
    """Pass the options of quality control to an `inferer` that predates them, if the user has set them."""
    inferer = config.get("inferer")
    if isinstance(inferer, dict):
        for name in INFERER_OPTIONS.get(inferer.get("_target_", ""), ()):
            if name in config:
                inferer.setdefault(name, f"@{name}")


def _forward_orientation(entry: Any) -> None:
    """Pass `orientation` to every `LoadImageVolumed` in `entry` that predates it."""
    if isinstance(entry, dict) and entry.get("_target_") == "medseg_networks.LoadImageVolumed":
        entry.setdefault("orientation", "@orientation")
    elif isinstance(entry, dict | list):
        for child in entry.values() if isinstance(entry, dict) else entry:
            _forward_orientation(child)


def migrate_config(config: Config) -> None:
    """Add the top-level options that code may read from any config, with the values that their absence implies.

    Args:
        config: the merged content of a bundle's `inference.json` or `train.json`. It is updated in place.
    """
    _forward_series_options(config)
    _forward_inferer_options(config)
    if config.get("output_dir") == SHARED_RUN_PATH:
        config["output_dir"] = "$medseg_networks.make_run_path(@bundle_root)"
    # Only slide bundles have no `CheckVolumed`.
    defaults = {"layout": "beside", "modality": _find_checked_modality(config) or "SM", "regions": None}
    defaults |= {"name_by": "series", "series": None} if "datalist" in config else {}
    defaults |= {"orientation": None} if "datalist" in config and config.get("layout") in ORIENTED_LAYOUTS else {}
    missing = {name: value for name, value in defaults.items() if name not in config}
    config.update(missing)
    config[MIGRATED_KEY] = list(missing)
    if "orientation" in config:
        _forward_orientation(config)
