"""Replaying device work as CUDA graphs."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mtp.block.cache import KeyValueCache

T = TypeVar("T")
Tensors = tuple[Tensor, ...]
# Takes a function, and returns its result's static buffers and a way to fill them again.
Capture = Callable[[Callable[[], Tensors], torch.device], tuple[Tensors, Callable[[], None]]]

_MAX_GRAPHS = 64  # Each holds memory, and every temperature that is asked for adds some.
_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch allows one per process.


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep the collector from freeing an old graph, which is illegal during a capture."""
    with _ONE_CAPTURE_AT_A_TIME:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def capture_cuda_graph(
    function: Callable[[], Tensors], device: torch.device
) -> tuple[Tensors, Callable[[], None]]:
    with _undisturbed(), torch.cuda.device(device):
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        # Kernels can't be compiled during a capture. Running twice changes nothing.
        with torch.cuda.stream(side):
            function()
        current.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = function()
    return outputs, graph.replay


def capture_for(device: torch.device) -> Capture | None:
    return capture_cuda_graph if device.type == "cuda" else None


class _Graph(NamedTuple):
    inputs: Tensors
    outputs: Tensors
    replay: Callable[[], None]


class Graphs:
    """One graph for each key and shape of inputs. They hold a cache's addresses, so follow it."""

    def __init__(self, capture: Capture, cache: KeyValueCache) -> None:
        self._capture, self._cache, self._version = capture, cache, cache.version
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, function: Callable[..., Tensors], inputs: Tensors, key: Hashable = ()) -> Tensors:
        """Return `function(*inputs)` in the graph's own buffers, which the next call overwrites.

        `inputs` may be on the host. `key` must tell apart the functions that differ.
        """
        if self._version != self._cache.version or len(self._graphs) > _MAX_GRAPHS:
            self._graphs, self._version = {}, self._cache.version
        key, device = (key, *(tensor.shape for tensor in inputs)), self._cache.entries.device
        graph = self._graphs.get(key)
        if graph is None:
            buffers = tuple(tensor.to(device, non_blocking=True, copy=True) for tensor in inputs)
            captured = self._capture(lambda: function(*buffers), device)
            graph = self._graphs[key] = _Graph(buffers, *captured)
        else:
            for buffer, values in zip(graph.inputs, inputs, strict=True):
                buffer.copy_(values, non_blocking=True)
        graph.replay()
        return graph.outputs


class GraphPool(Generic[T]):
    """Keeps one holder of graphs between calls, each as large as a cache. Threads may share it."""

    def __init__(self) -> None:
        self._idle: list[tuple[Hashable, T]] = []

    def take(self, key: Hashable) -> T | None:
        """Empty the pool, and return what it held if that was put there with this key."""
        try:
            held, value = self._idle.pop()
        except IndexError:
            return None
        return value if held == key else None

    def put(self, key: Hashable, value: T) -> None:
        self._idle = [(key, value)]
