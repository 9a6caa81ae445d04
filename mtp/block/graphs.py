"""Replaying device work as CUDA graphs."""

import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mtp.block.cache import KeyValueCache
from mtp.errors import describe_failure

T = TypeVar("T")
Tensors = tuple[Tensor, ...]
Captured = tuple[Tensors, Callable[[], None]]  # a result's static buffers, and what fills them
Capture = Callable[[Callable[[], Tensors], torch.device], Captured]

_MAX_GRAPHS = 64  # Each holds memory, and every temperature that is asked for adds some.
_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch allows one per process.


class CaptureError(RuntimeError):
    """A function has run, and then couldn't be captured."""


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


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Have a capture take cuBLAS's workspace from the graph's pool, as Inductor's do.

    torch keeps one for each stream, and frees it when any graph of that stream is destroyed.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def capture_cuda_graph(function: Callable[[], Tensors], device: torch.device) -> Captured:
    with _undisturbed(), torch.cuda.device(device):
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        # A capture that fails doesn't restore the stream, so this does.
        with torch.cuda.stream(side):
            function()  # Kernels can't be compiled during a capture. Running twice changes nothing.
            current.wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            recording = torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local")
            try:
                with _own_cublas_workspace(), recording:
                    outputs = function()
            except RuntimeError as error:
                raise CaptureError(describe_failure(error)) from error
    return outputs, graph.replay


def unforgiving(capture: Capture) -> Capture:
    """For a check, which must hear of a failure that `Graphs` would work around."""

    def attempt(function: Callable[[], Tensors], device: torch.device) -> Captured:
        try:
            return capture(function, device)
        except CaptureError as error:
            raise RuntimeError(f"a CUDA graph can't be captured: {error}") from error

    return attempt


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
        self._has_failed = False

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
            run = partial(function, *buffers)
            try:
                captured = None if self._has_failed else self._capture(run, device)
            except CaptureError as error:  # Memory may be short, or another thread in the way.
                captured, self._has_failed = None, True
                warnings.warn(
                    f"A CUDA graph couldn't be captured ({error}), so passes of new sizes run "
                    "without one. The text is the same, and comes more slowly.",
                    stacklevel=1,
                )
            if captured is None:
                return run()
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
