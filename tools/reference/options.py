"""docs/reference/options.md, from the generated configs and the descriptions in options.yaml."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from medseg_networks.bundle.configs.generate import render_config_files
from medseg_networks.bundle.registry import SHIPPED
from tools.reference.markdown import format_table, join_blocks

WORKFLOWS = ("inference", "train", "evaluate")
# Top-level ids that are parts of a workflow rather than options. So is every id whose value has a `_target_`.
COMPONENT_IDS = {
    *("imports", "initialize", "run", "finalize", "inference", "training", "evaluation", "train", "validate"),
    *("network", "datalist", "handlers", "augmentation", "scored_weights", "scored_cases"),
}
MAX_DEFAULT_LENGTH = 24
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "list", dict: "mapping"}
INTRODUCTION = """\
# Config options

Options are the top-level keys of a bundle's `inference.json`, `train.json` and `evaluate.json`.
Set one in any of these ways:

```sh
medseg train BUNDLE --overlay mine.yaml                  # a file with lines such as `epochs: 20`
python -m monai.bundle run training ... --epochs 20
```

```python
Predictor("rlunet_synapse", overlap=0.5)
```

An unknown option is an error. A bundle has only the options that apply to it. The defaults are those of the shipped
bundles; where they differ or are long, read the bundle's config. [Bundles](bundles.md) describes the other entries."""


def collect_options() -> dict[str, dict[str, list[Any]]]:
    """Return each option's values in the shipped bundles, by option and workflow."""
    specs = list(SHIPPED.values())
    # Options that only a bundle from `medseg new` may have.
    variant = replace(SHIPPED["rlunet_acdc"], context=(3.0,), mask_values=(0, 1, 2, 4))
    options: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for spec in (*specs, variant):
        files = render_config_files(spec)
        for workflow in WORKFLOWS:
            for name, value in json.loads(files[f"{workflow}.json"]).items():
                is_component = name in COMPONENT_IDS or "#" in name or (isinstance(value, dict) and "_target_" in value)
                if not is_component:
                    options[name][workflow].append(value)
    return options


def _is_expression(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("$", "@"))


def _format_type(values: list[Any]) -> str:
    names = {TYPE_NAMES[type(value)] for value in values if value is not None and not _is_expression(value)}
    return " or ".join(sorted(names - {"integer"} if "number" in names else names))


def _format_default(values: list[Any]) -> str:
    defaults = {"computed" if _is_expression(value) else f"`{json.dumps(value)}`" for value in values}
    default = defaults.pop()
    return "by bundle" if defaults or len(default) > MAX_DEFAULT_LENGTH else default


def _format_row(name: str, entry: str | list[str], by_workflow: dict[str, list[Any]]) -> tuple[str, ...]:
    """An entry is a description, or a type and a description where the defaults do not show the type."""
    values = [value for workflow_values in by_workflow.values() for value in workflow_values]
    type_name, description = (_format_type(values), entry) if isinstance(entry, str) else entry
    if not type_name:
        raise ValueError(f"the defaults of {name} do not show its type; write [type, description] in options.yaml")
    workflows = ", ".join(workflow for workflow in WORKFLOWS if workflow in by_workflow)
    return f"`{name}`", workflows, type_name, _format_default(values), description


def read_descriptions() -> dict[str, dict[str, Any]]:
    """Return the entries of options.yaml, by heading and option."""
    return yaml.safe_load(Path(__file__).with_name("options.yaml").read_bytes())


def render_options() -> str:
    """Return the page. Raises a ValueError unless the described options are exactly those of the configs."""
    options = collect_options()
    sections = read_descriptions()
    described = {name for entries in sections.values() for name, entry in entries.items() if entry}
    if described != options.keys():
        raise ValueError(
            f"tools/reference/options.yaml lacks descriptions of {sorted(options.keys() - described)}, "
            f"and describes the unknown options {sorted(described - options.keys())}"
        )
    blocks = [INTRODUCTION]
    for title, entries in sections.items():
        rows = [_format_row(name, entry, options[name]) for name, entry in entries.items()]
        blocks += [f"## {title}", format_table(("option", "config", "type", "default", "description"), rows)]
    return join_blocks(blocks)
