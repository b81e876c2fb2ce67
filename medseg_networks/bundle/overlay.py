"""Reading a user's overlay, which MONAI's own loader would reject or misread in the forms that editors save."""

import json
import re
from collections.abc import Container
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from medseg_networks.bundle.configs.syntax import Config
from medseg_networks.errors import MedsegError, format_error

if TYPE_CHECKING:
    from monai.bundle import ConfigParser

# YAML 1.1, which PyYAML implements, reads these as strings unless they have a decimal point and a signed exponent.
SCIENTIFIC_NOTATION = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _OverlayLoader(yaml.SafeLoader):
    """Reads `1e-2` as a number."""


_OverlayLoader.add_implicit_resolver("tag:yaml.org,2002:float", SCIENTIFIC_NOTATION, list("+-.0123456789"))


def read_overlay(path: Path) -> Config:
    """Parse a JSON or YAML file. Both parsers detect a byte order mark, and UTF-16, when they are given bytes."""
    suffix = path.suffix.lower()
    if suffix not in (".json", ".yaml", ".yml"):
        raise ValueError(f"its suffix is {suffix!r}")
    content = path.read_bytes()
    entries: Any = json.loads(content) if suffix == ".json" else yaml.load(content, _OverlayLoader)
    if not isinstance(entries, dict):
        raise ValueError("it contains no mapping")
    return entries


def merge_overlay(
    parser: "ConfigParser", path: str | PathLike[str], config_name: str, ignored_ids: Container[str] = ()
) -> None:
    """Merge an overlay into a config, with the semantics of a further `--config_file` of `monai.bundle run`.

    Args:
        parser: holds the config, and is updated in place.
        path: a JSON or YAML file.
        config_name: the config's file name, for error messages.
        ignored_ids: top-level ids. Entries of the overlay at or below them are skipped.
    """
    from monai.bundle.utils import merge_kv

    try:
        for key, value in read_overlay(Path(path)).items():
            if re.split("#|::", key.removeprefix("+"))[0] not in ignored_ids:
                merge_kv(parser, key, value)
    except (OSError, ValueError, LookupError, AttributeError, TypeError, yaml.YAMLError) as error:
        raise MedsegError(
            f"{path}: not an overlay for {config_name} ({format_error(error)}); give a UTF-8 .json or .yaml "
            "file that maps the config's ids to values"
        ) from error
