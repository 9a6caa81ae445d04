"""Replaying a chain of drafts as one CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

Entries = tuple[Tensor, Tensor, Tensor]  # tokens, hidden states and positions
Drafts = tuple[Tensor, Tensor]
# Takes a function, and returns its result's static buffers and a way to fill them again.
Capture = Callable[[Callable[[], Drafts], torch.device], tuple[Drafts, Callable[[], None]]]

MAX_GRAPHED_ENTRIES = 16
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
    function: Callable[[], Drafts], device: torch.device
) -> tuple[Drafts, Callable[[], None]]:
    with _undisturbed(), torch.cuda.device(device):
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        # Kernels can't be compiled during a capture. Running a chain twice changes nothing.
        with torch.cuda.stream(side):
            function()
        current.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = function()
    return outputs, graph.replay


@dataclass(frozen=True)
class _Graph:
    inputs: Entries
    outputs: Drafts
    replay: Callable[[], None]


class ChainGraphs:
    """One graph for each depth and width. They hold the cache's addresses, so die with it."""

    def __init__(self, run_chain: Callable[[Entries, int], Drafts], capture: Capture) -> None:
        self._run_chain, self._capture = run_chain, capture
        self._graphs: dict[tuple[int, int], _Graph] = {}

    def run(self, entries: Entries, k: int) -> Drafts:
        """Return the graph's own buffers, which the next call overwrites."""
        batch, count = entries[0].shape
        width = 1 << (count - 1).bit_length()  # Few widths mean few captures.
        graph = self._graphs.get((width, k))
        if graph is None:
            tokens, hidden, positions = (t.new_zeros(batch, width, *t.shape[2:]) for t in entries)
            inputs = (tokens, hidden, positions)
            _fill(inputs, entries)
            captured = self._capture(lambda: self._run_chain(inputs, k), tokens.device)
            graph = self._graphs[width, k] = _Graph(inputs, *captured)
        else:
            _fill(graph.inputs, entries)
        graph.replay()
        return graph.outputs


def _fill(buffers: Entries, entries: Entries) -> None:
    padding = buffers[0].shape[1] - entries[0].shape[1]
    if padding:
        buffers[2][:, :padding] = -1
    for buffer, values in zip(buffers, entries, strict=True):
        buffer[:, padding:] = values
