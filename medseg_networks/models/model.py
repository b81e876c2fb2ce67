"""The wrapper that gives any network a checksum, the records of its training and the members of an ensemble.

Hosts build `network_def` and load `model.pt` into it, so the wrapper must not change the network's state-dict keys or
attributes. It is therefore a mixin, not a container.
"""

from copy import deepcopy
from functools import cache, update_wrapper
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

FINGERPRINT = "fingerprint"
TRAINED_WITH = "trained_with"
DOMAIN_STATISTICS = "domain_statistics"
RECORDS = "records"
MEMBER_PREFIX = "others."  # begins the keys of an ensemble's further members
# These sizes are fixed because `monai.bundle.load` silently skips a tensor whose shape differs from the network's.
BUFFER_BYTES = {FINGERPRINT: 32, TRAINED_WITH: 1024, DOMAIN_STATISTICS: 2**18}
OPTIONAL_KEYS = (DOMAIN_STATISTICS, RECORDS)


def encode_bytes(content: bytes, size: int = 0) -> Tensor:
    """Return `content` as a uint8 tensor, zero-padded to `size`."""
    return torch.frombuffer(bytearray(content.ljust(max(size, 1), b"\0")), dtype=torch.uint8)


def decode_bytes(tensor: Tensor) -> bytes:
    """Return the bytes of a uint8 tensor, including any padding."""
    return tensor.numpy(force=True).tobytes()


def count_other_members(state: dict[str, Tensor], prefix: str = "") -> int:
    """Return the number of ensemble members in a state dict besides the first."""
    return sum(name.startswith(prefix + MEMBER_PREFIX) and name.endswith(FINGERPRINT) for name in state)


class Model(nn.Module):
    """A network with the entries of `model.pt` that are not parameters. `as_model` adds this mixin to any network.

    In eval mode, `forward` averages the logits of the network and of `others`.

    Attributes:
        others: an ensemble's further members. Loading a state dict creates as many as it contains.
        records: JSON of any length, which inference does not need. It is a state-dict entry only if it is not empty.
    """

    def __init__(self) -> None:
        super().__init__()
        self.add_entries()

    def add_entries(self) -> None:
        """Register the blank buffers, on the device of the network's parameters."""
        device = next(self.parameters(), torch.empty(0)).device
        for name, size in BUFFER_BYTES.items():
            self.register_buffer(name, torch.zeros(size, dtype=torch.uint8, device=device))
        self.others = nn.ModuleList()
        self.records = b""

    def set_others(self, count: int) -> None:
        """Replace the ensemble's further members by `count` copies of this network."""
        self.others = nn.ModuleList()  # Cleared first, so that the copies have no members.
        self.others = nn.ModuleList([deepcopy(self) for _ in range(count)])

    def forward_member(self, image: Tensor) -> Tensor:
        """The wrapped network's `forward`. Subclasses assign it, as TorchScript cannot compile `super()`."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        logits = self.forward_member(image)
        if not self.training:
            for index, other in enumerate(self.others):
                logits = torch.lerp(logits.float(), other(image).float(), 1 / (index + 2))
        return logits

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.records:
            destination[prefix + RECORDS] = encode_bytes(self.records)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Torch passes a copy of the caller's state dict, so the optional entries may be added and removed here."""
        self.set_others(count_other_members(state_dict, prefix))
        records = state_dict.pop(prefix + RECORDS, None)
        self.records = b"" if records is None else decode_bytes(records)
        state_dict.setdefault(prefix + DOMAIN_STATISTICS, torch.zeros_like(self.get_buffer(DOMAIN_STATISTICS)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def copy_forward(network_class: type[nn.Module]) -> Any:
    """Return a class's `forward` under the name `forward_member`, since TorchScript compiles methods by `__name__`."""
    forward: Any = network_class.forward
    copy = FunctionType(forward.__code__, forward.__globals__, None, forward.__defaults__, forward.__closure__)
    update_wrapper(copy, forward)
    copy.__kwdefaults__ = forward.__kwdefaults__
    copy.__name__ = "forward_member"
    return copy


@cache
def _create_model_class(network_class: type[nn.Module]) -> type[Model]:
    namespace = {"forward_member": copy_forward(network_class), "__module__": __name__}
    return type(network_class.__name__, (Model, network_class), namespace)


def as_model(network: nn.Module) -> Model:
    """Make any network a `Model`, in place.

    `load_weights` calls this. A config needs it around a third-party `network_def` only for hosts, which load the
    weights by themselves.

    Args:
        network: takes one tensor, and in eval mode returns one.

    Returns:
        The same object, which remains an instance of its class.
    """
    if not isinstance(network, Model):
        network.__class__ = _create_model_class(type(network))  # type: ignore[arg-type]
        cast(Model, network).add_entries()
    return cast(Model, network)
