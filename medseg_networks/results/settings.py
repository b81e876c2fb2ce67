"""The model and the options of a run, and the digests by which its records are compared with another run's."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from medseg_networks import __version__
from medseg_networks.results.earlier_releases import compute_earlier_keys, get_earlier_model
from medseg_networks.results.records import Record, Row
from medseg_networks.results.store import compute_file_digest, read_json

OPTIONS_WITHOUT_EFFECT = {
    *("bundle_root", "dataset_dir", "output_dir", "weights", "device", "overwrite"),
    *("skip", "series", "name_by", "check_domain"),
}
# These choose which files are written. They do not change a label.
OUTPUT_OPTIONS = {"output_format", "split_structures", "save_probabilities"}


def _hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class RunSettings:
    """Everything but the input that determines a case's results.

    Args:
        bundle_root: the bundle's directory.
        weights: the path of its weights.
        config: the running config, with its overlays and overrides.
    """

    def __init__(self, bundle_root: Path, weights: Path, config: Mapping[str, Any]) -> None:
        self.bundle_root = bundle_root
        self.weights = weights
        self.options = {key: value for key, value in config.items() if key not in OPTIONS_WITHOUT_EFFECT}

    @cached_property
    def bundle(self) -> Row:
        """The entries of a record that name the bundle."""
        metadata = json.loads((self.bundle_root / "configs" / "metadata.json").read_bytes())
        return {"bundle": metadata["name"], "bundle_version": metadata["version"]}

    @cached_property
    def model(self) -> Row:
        """The entries of a record that identify the model."""
        return {**self.bundle, "weights_sha256": compute_file_digest(self.weights), "medseg_networks": __version__}

    @cached_property
    def digest(self) -> str:
        """A digest of the weights and of the options that can change a label."""
        options = {key: value for key, value in self.options.items() if key not in OUTPUT_OPTIONS}
        return _hash_json([self.model["weights_sha256"], options])

    @cached_property
    def _overrides(self) -> dict[str, Any]:
        defaults = read_json(self.bundle_root / "configs" / "inference.json") or {}
        return {
            key: value
            for key, value in self.options.items()
            if value != defaults.get(key) and not str(defaults.get(key)).startswith("%")  # "%" marks a macro.
        }

    def compute_key(self, input_digest: bytes) -> str:
        """Return a digest of everything that determines the output files of the input with this digest."""
        return _hash_json([self.model["weights_sha256"], self.options, input_digest.hex()])

    def compute_earlier_keys(self, model: tuple[str, ...], input_digest: bytes) -> set[str]:
        """Return the keys that an input has in an earlier release's record, with `model` and this run's options."""
        return compute_earlier_keys(model, input_digest, self.options, self._overrides)

    def matches_earlier_record(self, record: Record, input_digest: bytes) -> bool:
        """Return whether an earlier release made a record from this input, with this bundle and these options.

        The weights may differ only together with the bundle's version, as they do after an upgrade of the package.
        """
        is_upgrade = record["bundle_version"] != self.model["bundle_version"]
        return (
            record["bundle"] == self.model["bundle"]
            and (is_upgrade or record["weights_sha256"] == self.model["weights_sha256"])
            and record.get("key") in self.compute_earlier_keys(get_earlier_model(record), input_digest)
        )
