"""Access to the running config, and rejection of its misspelt options, which `monai.bundle run` would ignore."""

import json
import re
import traceback
from difflib import get_close_matches

from monai.bundle import ConfigParser, ConfigWorkflow

from medseg_networks.bundle.configs.syntax import Config
from medseg_networks.bundle.migration import MIGRATED_KEY
from medseg_networks.errors import MedsegError

# The keys that MONAI and MONAI Label add to a config without referring to them.
HOST_KEYS = {"_meta_", "displayable_configs", "save_execute_config", "tracking_uri", "experiment_name", "run_name"}


def _find_running_workflow() -> ConfigWorkflow | None:
    """A config expression has no reference to its config, but the workflow that evaluates it is on the call stack."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((caller for caller in callers if isinstance(caller, ConfigWorkflow)), None)


def running_config(workflow: ConfigWorkflow | None = None) -> Config:
    """Return a workflow's config with its overlays and overrides.

    Args:
        workflow: by default, the workflow that evaluates the calling expression.

    Returns:
        JSON values. The defaults that the migration added are omitted, so that stored results and resume states of
        an earlier release still match.
    """
    workflow = workflow or _find_running_workflow()
    config = workflow.parser.get() if workflow else {}
    omitted = {*HOST_KEYS, MIGRATED_KEY, *config.get(MIGRATED_KEY, ())}
    text = json.dumps({key: config[key] for key in config if key not in omitted}, default=str)

    def drop_added_arguments(entry: Config) -> Config:
        return {key: value for key, value in entry.items() if key not in omitted or value != f"@{key}"}

    return json.loads(text, object_hook=drop_added_arguments)


def check_options(workflow: ConfigWorkflow | None = None) -> None:
    """Reject a top-level key that the bundle does not define and that no entry refers to.

    Args:
        workflow: by default, the workflow that evaluates the calling expression.
    """
    workflow = workflow or _find_running_workflow()
    if workflow is None:
        return
    files = [workflow.config_root_path / f"{name}.json" for name in ("train", "inference", "evaluate", "paper")]
    known = {key for file in files if file.is_file() for key in ConfigParser.load_config_file(file) if "#" not in key}
    if not known:
        return
    config = running_config(workflow)
    used = {workflow.init_id, workflow.run_id, workflow.final_id, *re.findall(r"@(\w+)", json.dumps(config))}
    for key in sorted(config.keys() - known - used):
        if "$import " not in str(config[key]) and "$from " not in str(config[key]):
            matches = get_close_matches(key, known, n=1)
            hint = f"did you mean {matches[0]}?" if matches else "the options are listed at the top of the config"
            raise MedsegError(f"{key}: this bundle has no such option; {hint}")
