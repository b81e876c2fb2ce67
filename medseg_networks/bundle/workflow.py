"""Running a bundle's workflows from Python."""

import logging
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medseg_networks.bundle.configs.syntax import Config, escape_values
from medseg_networks.bundle.migration import migrate_config
from medseg_networks.bundle.overlay import merge_overlay
from medseg_networks.errors import MedsegError, format_error, unwrap_user_errors

if TYPE_CHECKING:
    from monai.bundle import ConfigWorkflow

NULLABLE_NUMBERS = ("minutes", "fold", "spacing", "steps_per_epoch")  # options whose default may be null

# MONAI warns on every call that a program's logging is left alone.
logging.getLogger("monai.bundle.workflows").addFilter(lambda record: "Logging file is set to False" not in record.msg)


def _check_device(device: Any) -> None:
    import torch

    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise MedsegError(f"{device}: this device cannot be used ({format_error(error)}); omit --device") from error


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _parse_number(name: str, value: Any) -> Any:
    """Convert a string to a number. Config expressions and other types are returned unchanged."""
    if not isinstance(value, str) or value.startswith(("$", "@", "%")):
        return value
    try:
        return int(value) if value.isdecimal() else float(value)
    except ValueError:
        raise MedsegError(f"{name} must be a number, with a decimal point as in 0.001, got {value!r}") from None


def _parse_numeric_options(config: Config, defaults: Config) -> None:
    """Convert or reject each string that replaces a default which is a number or a list of numbers."""
    for name, default in defaults.items():
        value = config[name]
        if _is_number(default) or (default is None and name in NULLABLE_NUMBERS):
            config[name] = _parse_number(name, value)
        elif isinstance(default, list) and default and all(map(_is_number, default)):
            if isinstance(value, list):
                config[name] = [_parse_number(name, item) for item in value]
            elif isinstance(value, str) and not value.startswith(("$", "@", "%")):
                raise MedsegError(f"{name} must be a list of numbers such as {default}, got {value!r}")


def build_workflow(
    bundle: Path, config: str, overlay: str | PathLike[str] = "", logs: bool = True, **options: Any
) -> "ConfigWorkflow":
    """Load a bundle's config, of this release or an earlier one, without running it.

    Args:
        bundle: the bundle's directory.
        config: a file in `configs/`, without its suffix. Further names, separated by spaces, are merged into it.
        overlay: a user's JSON or YAML file, which is merged next.
        logs: whether to apply the bundle's `logging.conf`.
        options: override entries of the config. Those that are None are ignored.

    Returns:
        The workflow, not yet initialised.
    """
    from monai.bundle import ConfigWorkflow

    names = config.split()
    files = [str(bundle / "configs" / f"{name}.json") for name in names]
    workflow = ConfigWorkflow(files, logging_file=None if logs else False, workflow_type=names[0])
    defaults = dict(workflow.parser.get())
    if overlay:
        merge_overlay(workflow.parser, overlay, f"{names[0]}.json")
    if options.get("device"):
        _check_device(options["device"])
        options["device"] = str(options["device"])
    options["bundle_root"] = bundle
    workflow.parser.update({key: escape_values(value) for key, value in options.items() if value is not None})
    _parse_numeric_options(workflow.parser.get(), defaults)
    migrate_config(workflow.parser.get())
    return workflow


def run_workflow(
    bundle: Path, config: str, overlay: str | PathLike[str] = "", logs: bool = True, **options: Any
) -> "ConfigWorkflow":
    """Run a bundle's config as `monai.bundle run` does.

    Args:
        bundle, config, overlay, logs, options: see `build_workflow`.

    Returns:
        The finished workflow.
    """
    workflow = build_workflow(bundle, config, overlay, logs, **options)
    with unwrap_user_errors():
        workflow.initialize()
        workflow.run()
        workflow.finalize()
    return workflow
