"""What the inferers share: the guards on the weights and on the scan, and running the network on windows."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn

from medseg_networks.errors import MedsegError, WeightsError, check_flags
from medseg_networks.inference.features import FeatureRecorder, Features
from medseg_networks.inference.probabilities import Probabilities
from medseg_networks.inference.quality import Calibration, Quality, check_domain_distance
from medseg_networks.models.checkpoint import (
    get_domain_statistics,
    get_other_members,
    get_training_settings,
    has_loaded_weights,
    verify_weights,
)
from medseg_networks.models.folding import fold_linear_layers
from medseg_networks.models.model import FINGERPRINT, decode_bytes
from medseg_networks.nets.segmenter import Segmenter
from medseg_networks.nets.slabs import adapt_to_windows
from medseg_networks.utils.device import create_autocast, get_free_memory, select_dtype

logger = logging.getLogger(__name__)

Network = Callable[..., Tensor]

BYTES_PER_PIXEL = 2048  # above the peak of the paper-size networks in float32
CPU_PIXELS = 2**17  # Larger batches are slower, as their feature maps do not fit into the CPU's caches.
GPU_PIXELS = 2**23


@dataclass(frozen=True)
class Prediction:
    """An inferer's complete result for one scan.

    Attributes:
        mask: a MetaTensor (frames, slices, rows, columns), or a `SlidePrediction`.
        quality: the findings of quality control.
        features: from which the domain distance is computed, if the network gives access to them.
        probabilities: if they were requested.
    """

    mask: Any
    quality: Quality
    features: Features | None = None
    probabilities: Probabilities | None = None


def unwrap_module(network: Network) -> nn.Module | None:
    """Return the module behind what a host passes: itself, its bound `forward`, or MONAI Deploy's model object."""
    candidates = (network, getattr(network, "__self__", None), getattr(network, "predictor", None))
    return next((candidate for candidate in candidates if isinstance(candidate, nn.Module)), None)


class WindowInferer(Inferer):
    """Covers an image with Gaussian-weighted windows.

    Args:
        roi_size: the window, which must be that of training.
        overlap: the smallest fraction by which neighbouring windows overlap.
        precision: "auto", "bf16", "fp16" or "fp32".
        batch_size: windows per call of the network; by default as many as suit the device and fit its free memory.
        verify: reject weights that are untrained, partly loaded, or trained with other `settings`. Validation during
            training turns this off, and with it the use of the weights' calibration.
        check_domain: reject a scan that is unlike the training data, if the weights have statistics of that data.
    """

    free_settings: tuple[str, ...] = ()

    def __init__(
        self,
        roi_size: Sequence[int],
        overlap: float,
        precision: str,
        batch_size: int | None,
        verify: bool,
        check_domain: bool,
    ) -> None:
        if not 0 <= overlap < 1:
            raise MedsegError(f"overlap must be at least 0 and below 1, got {overlap}")
        check_flags(check_domain=check_domain)
        self.roi_size = tuple(roi_size)
        self.overlap = overlap
        self.precision = precision
        self.batch_size = batch_size
        self.verify = verify
        self.check_domain = check_domain
        self._verified: dict[nn.Module, Calibration] | None = None
        self._folded: dict[tuple[object, ...], nn.Module] = {}

    @property
    def settings(self) -> dict[str, Any]:
        """What weights record of their training, as JSON values. All but `free_settings` must be the same later."""
        return {"roi_size": list(self.roi_size)}

    @abstractmethod
    def infer_case(self, image: Any, network: Network, device: torch.device) -> Prediction:
        """Segment one scan, with quality control. Hosts call the inferer itself, which returns only masks.

        Args:
            image: the output of the preprocessing, without a batch axis.
            network: maps windows to logits.
            device: the network's device.

        Returns:
            The prediction, on the CPU.
        """

    @contextmanager
    def cache_verification(self) -> Iterator[None]:
        """Return a context in which the weights do not change. Verifying them takes as long as a 2D image does."""
        previous = self._verified
        self._verified = previous or {}
        try:
            yield
        finally:
            self._verified = previous

    def pin_network(self, network: nn.Module) -> None:
        """Verify the network now and never again. Its weights must not change afterwards."""
        self._verified = {}
        self.load_calibration(network)

    def load_calibration(self, network: Network) -> Calibration:
        """Verify the network's weights, and return the calibration that was saved with them."""
        module = unwrap_module(network)
        if not self.verify or module is None:
            return Calibration()
        verified = {} if self._verified is None else self._verified
        if module not in verified:
            self._verify_network(module)
            verified[module] = Calibration.from_bytes(get_domain_statistics(module))
        return verified[module]

    def wrap_network(self, network: Network, source: object) -> Network:
        """Verify the network, and return it as a function from windows to float32 logits."""
        self.load_calibration(network)
        return self._create_window_function(self._fold_network(network), source)

    def create_recorder(self, network: Network, source: object, records: bool = True) -> FeatureRecorder:
        """Return the network as `wrap_network` does, with a recorder of its features. Call `load_calibration` first."""
        network = self._fold_network(network)
        module = unwrap_module(network) if records else None
        return FeatureRecorder(module, self._create_window_function(network, source))

    def _fold_network(self, network: Network) -> Network:
        """Return a faster equivalent of a verified network. It is cached until the checksums or the device change."""
        module = unwrap_module(network)
        if not (self.verify and isinstance(module, Segmenter) and has_loaded_weights(module)):
            return network
        checksums = [decode_bytes(member.get_buffer(FINGERPRINT)) for member in (module, *get_other_members(module))]
        key = (module, next(module.parameters()).data_ptr(), *checksums)
        if (folded := self._folded.get(key)) is None:
            folded = fold_linear_layers(module)
            self._folded = {key: folded}
        return folded

    def _create_window_function(self, network: Network, source: object) -> Network:
        module = unwrap_module(network)
        adapted = adapt_to_windows(network if module is None else module, len(self.roi_size))

        @torch.no_grad()
        def predict(windows: Tensor) -> Tensor:
            with create_autocast(windows.device, select_dtype(windows.device, self.precision)):
                logits = adapted(windows).to(torch.float32, memory_format=torch.contiguous_format)
            if not logits.sum().isfinite():
                raise MedsegError(f"{source}: the network's scores are not finite; run it with precision fp32")
            return logits

        return predict

    def _verify_network(self, network: nn.Module) -> None:
        if network.training:
            raise WeightsError("the network is in training mode, where its masks are wrong: call network.eval() first")
        verify_weights(network)
        recorded = get_training_settings(network)
        if recorded.get("members", 1) != 1 + len(get_other_members(network)):
            raise WeightsError("the network lacks members of its ensemble: load it with medseg_networks.load_weights")
        for name, expected in recorded.items():
            if name not in self.free_settings and (actual := self.settings.get(name, expected)) != expected:
                raise WeightsError(
                    f"{name} is {actual}, but the weights were trained with {expected}; set that in inference.json, "
                    "or pass the training's overlay"
                )

    def enforce_quality(self, quality: Quality, source: object) -> None:
        """Reject a scan of other anatomy, and log the flags of any other, since hosts receive only the mask."""
        if self.check_domain:
            check_domain_distance(quality, source)
        for flag in quality.flags:
            logger.warning("%s: %s; review its mask", source, flag)

    def get_batch_size(self, device: torch.device) -> int:
        """Return the number of windows that keep the device busy, within half of its free memory."""
        efficient_pixels = GPU_PIXELS if device.type == "cuda" else CPU_PIXELS
        available_pixels = get_free_memory(device) // 2 // BYTES_PER_PIXEL
        return self.batch_size or max(1, min(efficient_pixels, available_pixels) // prod(self.roi_size))
