"""CUDA graphs. A step of these networks is thousands of small kernels, which Python launches slower than they run."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

WARMUP_CALLS = 3  # in which libraries select their kernels, and the function creates its persistent state
SYNCHRONIZATION_ERROR = "synchronizing CUDA operation"


@dataclass
class _Capture:
    call_count: int = 0
    is_capturable: bool = True
    graph: torch.cuda.CUDAGraph | None = None
    inputs: list[Tensor] = field(default_factory=list)
    outputs: Sequence[Tensor] = ()


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


class CudaGraphFunction:
    """A function of tensors that, on a GPU, is captured after `WARMUP_CALLS` calls with the same shapes, and replayed.

    Its Python code does not run in a replay, so it must launch the same kernels in every call, and the other tensors
    that it uses must keep their addresses. Its outputs are valid until the next call. A function that synchronizes with
    the CPU, for example through `Tensor.item`, cannot be captured and continues to run eagerly.

    Args:
        function: maps tensors to a sequence of tensors.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self.function = function
        self._captures: dict[object, _Capture] = {}
        self._stream: torch.cuda.Stream | None = None

    @property
    def graph_count(self) -> int:
        """The number of graphs that have been captured."""
        return sum(capture.graph is not None for capture in self._captures.values())

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not inputs[0].is_cuda:
            return self.function(*inputs)
        capture = self._captures.setdefault(tuple((x.shape, x.dtype) for x in inputs), _Capture())
        with torch.cuda.device(inputs[0].device):
            stream = self._stream = self._stream or torch.cuda.Stream()
            capture.call_count += 1
            if capture.call_count < WARMUP_CALLS or not capture.is_capturable:
                return self._run_eagerly(inputs, stream)
            if capture.call_count == WARMUP_CALLS:
                return self._probe_capturability(capture, inputs, stream)
            if capture.graph is None:
                capture.graph = self._capture_graph(capture, inputs, stream)
            torch._foreach_copy_(capture.inputs, inputs)
            capture.graph.replay()
        return capture.outputs

    def _run_eagerly(self, inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> Sequence[Tensor]:
        """Use the capture stream, because autograd and cuBLAS bind their state to a stream."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self.function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        return outputs

    def _probe_capturability(
        self, capture: _Capture, inputs: Sequence[Tensor], stream: torch.cuda.Stream
    ) -> Sequence[Tensor]:
        """Detect synchronization in an eager call, because a failed capture leaves the CUDA generator unusable."""
        try:
            with _forbid_synchronization():
                return self._run_eagerly(inputs, stream)
        except RuntimeError as error:
            if SYNCHRONIZATION_ERROR not in str(error):
                raise
        capture.is_capturable = False
        logger.info("CUDA graphs are not used, because the step synchronizes with the CPU")
        return self._run_eagerly(inputs, stream)

    def _capture_graph(
        self, capture: _Capture, inputs: Sequence[Tensor], stream: torch.cuda.Stream
    ) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        capture.inputs = [x.clone() for x in inputs]
        # Other threads pin batches during the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            capture.outputs = self.function(*capture.inputs)
        return graph
