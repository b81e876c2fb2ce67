"""Recording a network's inner features while it segments, so that the domain check needs no further forward pass."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from medseg_networks.models.model import MEMBER_PREFIX
from medseg_networks.nets.segmenter import Segmenter
from medseg_networks.nets.slabs import to_slices

MAX_FEATURE_COUNT = 320  # Their float16 whitening matrix must fit into the weights' `domain_statistics`.
LAYER_POSITIONS = (0.2, 0.35, 0.5)  # among a third-party network's convolutions; a U-Net's encoder is the first half
CONTENT_STRIDE = 4


@dataclass(frozen=True)
class Features:
    """One row for each slice of a volume, or for each window of a slide.

    Attributes:
        values: (rows, features), averaged over space.
        contents: (rows,), the standard deviation of the network's input, which is 0 for a blank image.
    """

    values: Tensor
    contents: Tensor

    @staticmethod
    def concatenate(parts: list["Features"]) -> "Features":
        """Join the rows of at least one part."""
        return Features(torch.cat([part.values for part in parts]), torch.cat([part.contents for part in parts]))


def _select_convolutions(network: nn.Module) -> list[nn.Module]:
    layers = [
        module
        for name, module in network.named_modules()
        if isinstance(module, nn.Conv2d | nn.Conv3d) and not name.startswith(MEMBER_PREFIX)
    ]
    indices = {int(position * len(layers)) for position in LAYER_POSITIONS} if layers else set()
    return [layers[index] for index in sorted(indices)]


def _pool_stages(encoder_output: tuple[Tensor, list[Tensor]]) -> list[Tensor]:
    """Average the channels-last maps of the stages 2 to 4."""
    return [stage.mean((1, 2), dtype=torch.float32) for stage in encoder_output[1][1:]]


def _pool_convolution(output: Tensor) -> list[Tensor]:
    """Rectifying first keeps the texture, which the mean of a linear filter would lose."""
    return [output.relu().mean(tuple(range(2, output.ndim)), dtype=torch.float32)]


class FeatureRecorder:
    """Wraps a function of windows, and keeps the features of each call. Several threads may call it at once.

    Args:
        network: the network that `predict` runs. Nothing is recorded if it offers no access to its layers.
        predict: maps windows to logits.
    """

    def __init__(self, network: object, predict: Callable[[Tensor], Tensor]) -> None:
        self._network = network
        self.predict = predict
        self._thread_state = threading.local()
        self._pending: dict[int, list[Features]] = {}  # by thread
        self._finished: list[Features] = []

    @contextmanager
    def attach_hooks(self) -> Iterator[None]:
        """Return the context in which calls are recorded."""
        hooks: list[tuple[nn.Module, Callable[[Any], list[Tensor]]]] = []
        if isinstance(self._network, Segmenter):
            hooks = [(self._network.encoder, _pool_stages)]
        elif isinstance(self._network, nn.Module):
            hooks = [(layer, _pool_convolution) for layer in _select_convolutions(self._network)]
        with ExitStack() as stack:
            for module, pool in hooks:
                stack.enter_context(module.register_forward_hook(self._create_hook(pool)))
            yield

    def _create_hook(self, pool: Callable[[Any], list[Tensor]]) -> Callable[..., None]:
        def record_output(module: nn.Module, inputs: Any, output: Any) -> None:
            # A server may run the same network for another request, on another thread.
            if (pooled := getattr(self._thread_state, "pooled", None)) is not None:
                pooled.extend(pool(output))

        return record_output

    def __call__(self, windows: Tensor) -> Tensor:
        pooled = self._thread_state.pooled = []
        logits = self.predict(windows)
        self._thread_state.pooled = None
        if not pooled:
            pooled = self._run_scripted_encoder(windows)
        samples = windows[..., ::CONTENT_STRIDE, ::CONTENT_STRIDE]
        samples = to_slices(samples) if samples.ndim == 5 else samples
        # A layer whose batch axis also counts patches cannot be attributed to slices.
        if pooled := [part for part in pooled if len(samples) % len(part) == 0]:
            self._pending.setdefault(threading.get_ident(), []).append(self._to_rows(pooled, samples))
        return logits

    def _run_scripted_encoder(self, windows: Tensor) -> list[Tensor]:
        """TorchScript supports no hooks, so the encoder of an exported RL-Unet or ConvWin-UNet runs a second time."""
        encoder: Any = getattr(self._network, "encoder", None)
        if not (isinstance(encoder, torch.jit.ScriptModule) and hasattr(encoder, "stages")):
            return []
        slices = to_slices(windows) if windows.ndim == 5 else windows
        with torch.no_grad():
            return _pool_stages(encoder(slices.permute(0, 2, 3, 1), len(slices) // len(windows)))

    @staticmethod
    def _to_rows(pooled: list[Tensor], samples: Tensor) -> Features:
        # A 3D network gives one row for a whole slab.
        values = torch.cat([part.repeat_interleave(len(samples) // len(part), 0) for part in pooled], 1)
        contents = samples.float().flatten(2).std(2, correction=0).mean(1)
        return Features(values[:, :: ceil(values.shape[1] / MAX_FEATURE_COUNT)], contents)

    def merge_windows(self, slice_count: int) -> None:
        """Average this thread's calls since its last merge, which covered `slice_count` slices at each position."""
        if not (pending := self._pending.pop(threading.get_ident(), None)):
            return
        windows = Features.concatenate(pending)
        contents = windows.contents.view(-1, slice_count)
        weights = contents + 1e-6
        sums = (windows.values.unflatten(0, (-1, slice_count)) * weights[..., None]).sum(0)
        self._finished.append(Features(sums / weights.sum(0)[:, None], contents.mean(0)))

    def get_features(self) -> Features | None:
        """Return the merged slices and any windows that were not merged, on the CPU; None if there are none."""
        if not (parts := [*self._finished, *chain.from_iterable(self._pending.values())]):
            return None
        features = Features.concatenate(parts)
        return Features(features.values.cpu(), features.contents.cpu())
