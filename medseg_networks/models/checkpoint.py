"""Saving, loading and verifying `model.pt`, for any network.

The file is a flat state dict. Some hosts load it leniently and keep random values where a tensor is missing, so it
contains a checksum of its tensors. docs/reference/bundles.md describes the format.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from medseg_networks.errors import WeightsError
from medseg_networks.models.model import (
    BUFFER_BYTES,
    DOMAIN_STATISTICS,
    FINGERPRINT,
    MEMBER_PREFIX,
    OPTIONAL_KEYS,
    RECORDS,
    TRAINED_WITH,
    Model,
    as_model,
    count_other_members,
    decode_bytes,
    encode_bytes,
)
from medseg_networks.utils.files import write_file

StateDict = dict[str, Tensor]


def _decode_json(tensor: Tensor | None) -> dict[str, Any]:
    return {} if tensor is None else json.loads(decode_bytes(tensor).rstrip(b"\0") or "{}")


def _encode_buffer(name: str, content: bytes) -> Tensor:
    if len(content) > BUFFER_BYTES[name]:
        raise WeightsError(f"{name} must be at most {BUFFER_BYTES[name]} bytes, got {len(content)}")
    return encode_bytes(content, BUFFER_BYTES[name])


def get_training_settings(network: nn.Module) -> dict[str, Any]:
    """Return the settings that were saved with the network's weights, or {}."""
    return _decode_json(getattr(network, TRAINED_WITH, None))


def get_records(network: nn.Module) -> dict[str, Any]:
    """Return the records that were saved with the network's weights, or {}."""
    return json.loads(network.records or "{}") if isinstance(network, Model) else {}


def get_domain_statistics(network: nn.Module) -> bytes:
    """Return the zero-padded domain statistics that were saved with the network's weights, or b""."""
    buffer = getattr(network, DOMAIN_STATISTICS, None)
    return decode_bytes(buffer) if buffer is not None and buffer[:8].any() else b""


def get_other_members(network: nn.Module) -> list[nn.Module]:
    """Return an ensemble's members besides the first, which is the network itself."""
    return list(getattr(network, "others", nn.Module()).children())


def drop_other_members(network: nn.Module) -> None:
    """Reduce an ensemble to its first member."""
    if isinstance(network, Model):
        network.set_others(0)


def has_loaded_weights(network: nn.Module) -> bool:
    """Return whether saved weights have been loaded into the network, completely or not."""
    return bool(getattr(network, FINGERPRINT, torch.empty(0)).any())


def _compute_fingerprint(state: Mapping[str, Tensor]) -> Tensor:
    """SHA-256 of the names, shapes and float16 values of the first member's tensors.

    `records` is excluded because `monai.bundle.load` drops it. Blank domain statistics count as absent.
    """
    digest = hashlib.sha256()
    for name in sorted(state.keys() - {FINGERPRINT, RECORDS}):
        if name.startswith(MEMBER_PREFIX) or (name == DOMAIN_STATISTICS and not state[name].any()):
            continue
        digest.update(f"{name} {list(state[name].shape)}".encode())
        digest.update(state[name].to(torch.float16, memory_format=torch.contiguous_format).cpu().numpy().tobytes())
    return encode_bytes(digest.digest())


def _matches_fingerprint(state: Mapping[str, Tensor]) -> bool:
    return FINGERPRINT in state and torch.equal(state[FINGERPRINT].cpu(), _compute_fingerprint(state))


def verify_weights(network: nn.Module) -> None:
    """Reject a `Model`, or a TorchScript export of one, unless it holds exactly the weights that were saved.

    Args:
        network: any other network passes, as it has no checksum.
    """
    state = network.state_dict()
    if FINGERPRINT not in state:
        return
    if not has_loaded_weights(network):
        raise WeightsError(
            "the network holds no trained weights: load a model.pt that a bundle's training or "
            "medseg_networks.save_weights wrote"
        )
    if not _matches_fingerprint(state):
        raise WeightsError(
            "the network's weights were loaded only in part or changed since they were saved: use the network "
            "options that they were trained with, and save changed weights with medseg_networks.save_weights"
        )
    for other in get_other_members(network):
        verify_weights(other)


def _write_settings(state: StateDict, settings: Mapping[str, Any]) -> None:
    state[TRAINED_WITH] = _encode_buffer(TRAINED_WITH, json.dumps(settings).encode())


def save_weights(
    network: nn.Module,
    path: str | PathLike[str],
    settings: Mapping[str, Any] | None = None,
    records: Mapping[str, Any] | None = None,
) -> None:
    """Write a network's weights with their checksum. Matrices and kernels are stored as float16.

    Domain statistics describe the features of particular weights, so they are kept only if the weights are unchanged
    since they were loaded.

    Args:
        network: any network.
        path: the file to write.
        settings: replaces the record of the training's settings, which the inferer compares with its own.
        records: replaces the further records, which are JSON values of any size.
    """
    state = {
        name: (value.half() if value.is_floating_point() and value.ndim > 1 else value).cpu().contiguous()
        for name, value in network.state_dict().items()
    }
    consume_prefix_in_state_dict_if_present(state, "module.")
    if not all(value.isfinite().all() for value in state.values()):
        raise WeightsError(f"{path}: not written, as the weights have diverged; train with a lower learning_rate")
    if DOMAIN_STATISTICS in state and not (state[DOMAIN_STATISTICS].any() and _matches_fingerprint(state)):
        del state[DOMAIN_STATISTICS]
    if settings is not None or TRAINED_WITH not in state:
        _write_settings(state, settings or {})
    if records is not None:
        state[RECORDS] = encode_bytes(json.dumps(records).encode())
    state[FINGERPRINT] = _compute_fingerprint(state)
    save_tensors(state, Path(path))


def has_domain_statistics(path: str | PathLike[str]) -> bool:
    """Return whether a weights file has domain statistics."""
    return DOMAIN_STATISTICS in read_state(Path(path))


def write_domain_statistics(path: str | PathLike[str], content: bytes) -> None:
    """Add or replace the domain statistics of a weights file.

    Args:
        path: a file that `save_weights` or `save_ensemble` wrote.
        content: the serialised statistics of its first member.
    """
    state = read_state(Path(path))
    if not _matches_fingerprint(state):
        raise WeightsError(f"{path}: has no valid checksum; write it with medseg_networks.save_weights")
    state[DOMAIN_STATISTICS] = _encode_buffer(DOMAIN_STATISTICS, content)
    state[FINGERPRINT] = _compute_fingerprint(state)
    save_tensors(state, Path(path))


def read_training_settings(path: str | PathLike[str]) -> dict[str, Any]:
    """Return the settings that the weights in a file were trained with, or {}."""
    return _decode_json(read_state(Path(path)).get(TRAINED_WITH))


def read_records(path: str | PathLike[str]) -> list[dict[str, Any]]:
    """Return the records of each ensemble member in a file. A single network is one member."""
    state = read_state(Path(path))
    prefixes = ["", *(f"{MEMBER_PREFIX}{index}." for index in range(count_other_members(state)))]
    return [_decode_json(state.get(prefix + RECORDS)) for prefix in prefixes]


def _get_required_shapes(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    def is_optional(name: str) -> bool:
        return (name.split(".", 2)[-1] if name.startswith(MEMBER_PREFIX) else name) in OPTIONAL_KEYS

    return {name: value.shape for name, value in state.items() if not is_optional(name)}


def save_ensemble(members: Sequence[Path], path: Path) -> list[Path]:
    """Join weights files into one, whose network averages their logits.

    Args:
        members: files of single networks.
        path: the file to write.

    Returns:
        The files that were included: those with the same tensor shapes and settings as the first.
    """
    states = {member: read_state(member) for member in members}
    signatures = {
        member: (_decode_json(state.get(TRAINED_WITH)), _get_required_shapes(state)) for member, state in states.items()
    }
    included = [member for member in members if signatures[member] == signatures[members[0]]]
    joined, *others = (states[member] for member in included)
    _write_settings(joined, _decode_json(joined.get(TRAINED_WITH)) | {"members": len(included)})
    joined[FINGERPRINT] = _compute_fingerprint(joined)
    for index, other in enumerate(others):
        joined |= {f"{MEMBER_PREFIX}{index}.{name}": value for name, value in other.items()}
    save_tensors(joined, path)
    return included


def save_tensors(state: Mapping[str, Any], path: Path) -> None:
    """Write a file atomically. It is serialised in memory first, because `torch.save` obscures a full disk."""
    content = BytesIO()
    torch.save(state, content)
    write_file(path, content.getvalue())


def load_weights(network: nn.Module, path: str | PathLike[str]) -> None:
    """Load every tensor of a network from a file, and verify the checksum.

    Args:
        network: any network. It becomes a `Model` if the file has a checksum.
        path: a flat state dict.

    Raises:
        WeightsError: if the file is unreadable, does not match the network, or was modified.
    """
    state = read_state(Path(path))
    consume_prefix_in_state_dict_if_present(state, "module.")
    if FINGERPRINT in state and not isinstance(network, torch.jit.ScriptModule):
        as_model(network).set_others(count_other_members(state))
    expected = _get_required_shapes(network.state_dict())
    actual = _get_required_shapes(state)
    mismatched = sorted(name for name in expected.keys() | actual.keys() if expected.get(name) != actual.get(name))
    if mismatched:
        raise WeightsError(
            f"{path}: does not fit the network, with {len(mismatched)} missing, surplus or mis-shaped tensors such as "
            f"{mismatched[0]}; use the network options that these weights were trained with"
        )
    network.load_state_dict(state)
    try:
        verify_weights(network)
    except WeightsError as error:
        raise WeightsError(f"{path}: {error}") from None


def read_state(path: Path) -> StateDict:
    """Return the flat state dict in a weights file, without verifying its checksum."""
    if not path.is_file():
        raise WeightsError(f"{path}: no such weights file; train the bundle first, or check bundle_root")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises anything from KeyError to UnpicklingError.
        raise WeightsError(
            f"{path}: not a readable weights file ({type(error).__name__}); copy it again, or run `git lfs pull` "
            "if it is a Git LFS pointer"
        ) from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise WeightsError(f"{path}: not a flat state dict; write it with medseg_networks.save_weights")
    return state
