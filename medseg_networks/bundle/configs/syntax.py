"""Building and formatting values in MONAI's config language."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Config = dict[str, Any]
LINE_WIDTH = 110


def make_component(name: str, **arguments: Any) -> Config:
    """Return a component from this package."""
    return {"_target_": f"medseg_networks.{name}", **arguments}


def make_monai_component(name: str, **arguments: Any) -> Config:
    """Return a component from MONAI."""
    return {"_target_": name, **arguments}


def make_compose(*transforms: Config) -> Config:
    return make_monai_component("Compose", transforms=list(transforms))


def escape_text(text: str) -> str:
    """Return a config value that resolves to `text`. MONAI evaluates a leading $, @ or %, and rewrites every #."""
    if not text.startswith(("$", "@", "%")) and not re.search("#|[@%]::", text):
        return text
    return "$" + re.sub("[#@%]", lambda sign: f"\\x{ord(sign[0]):02x}", repr(text))


def escape_values(value: Any) -> Any:
    """Apply `escape_text` to every string and path in a nested value."""
    if isinstance(value, Mapping):
        return {key: escape_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape_values(item) for item in value]
    return escape_text(str(value)) if isinstance(value, str | Path) else value


def to_json(value: Any, indent: int = 0) -> str:
    """Format JSON, with every value on one line if it fits."""
    flat = json.dumps(value)
    if not isinstance(value, dict | list | tuple) or indent + len(flat) <= LINE_WIDTH:
        return flat
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {to_json(item, indent + 4)}" for key, item in value.items()]
    elif all(isinstance(item, str) for item in value):
        count = max(1, (LINE_WIDTH - indent) // max(len(json.dumps(item)) + 2 for item in value))
        lines = [json.dumps(value[start : start + count])[1:-1] for start in range(0, len(value), count)]
    else:
        lines = [to_json(item, indent + 4) for item in value]
    body = ",\n".join(" " * (indent + 4) + line for line in lines)
    return f"{flat[0]}\n{body}\n{' ' * indent}{flat[-1]}"
