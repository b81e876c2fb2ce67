"""Recognising the records of releases 0.2.0 to 0.5.0.

Such a record has no id and no digest of its input. Its "key" is one digest of the model, the whole inference config
and the input's files, so the input is verified by computing that key from each config that can have been in use.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from medseg_networks.results.records import Record

MODEL_KEYS = ("bundle", "bundle_version", "weights_sha256", "medseg_networks")


def is_earlier_record(record: Record) -> bool:
    """Return whether a record was written by release 0.5.0 or an earlier one."""
    return "id" not in record


@cache
def _read_released_options() -> dict[str, dict[str, Any]]:
    """Return the inference config of each shipped bundle, by "<release> <bundle>"."""
    return json.loads(Path(__file__).with_name("released_options.json").read_bytes())


def get_earlier_model(record: Record) -> tuple[str, ...]:
    """Return the values of `MODEL_KEYS` in a record."""
    return tuple(record[key] for key in MODEL_KEYS)


def compute_earlier_keys(
    model: tuple[str, ...], digest: bytes, options: Mapping[str, Any], overrides: Mapping[str, Any]
) -> set[str]:
    """Return the keys that an earlier release can have given to an input under the present run's options.

    Args:
        model: the result of `get_earlier_model`.
        digest: the digest of the input's files.
        options: the running config, less its options without effect. A user's own bundle had the same.
        overrides: the entries of `options` that differ from the bundle's file. A shipped bundle had these on top of
            the config of its release.
    """
    identity = dict(zip(MODEL_KEYS, model, strict=True))
    candidates = [options]
    if released := _read_released_options().get(f"{identity['medseg_networks']} {identity['bundle']}"):
        candidates.append({**released, **overrides})
    settings = (json.dumps([identity, candidate], sort_keys=True) for candidate in candidates)
    return {hashlib.sha256(text.encode() + digest).hexdigest() for text in settings}
