"""Timing one call as a decoding loop meets it: with cold caches and, on a GPU, in a CUDA graph."""

import os
import time

import torch

from mtp.block.graphs import capture_cuda_graph

MIB = 1 << 20


def timed(function, device):
    """Return the seconds of one call as it is, with warm caches, and its result."""
    started = time.perf_counter()
    result = function()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - started, result


class Clock:
    """A timer for pytest-benchmark that advances only during the calls that it measures."""

    def __init__(self, device):
        self.device = torch.device(device)
        self._seconds = 0.0
        self._filler = None

    def __call__(self):
        return self._seconds

    def prepare(self, function):
        """Return what to measure in place of `function`."""
        if self.device.type == "cuda":
            return capture_cuda_graph(function, self.device)[1]
        return function

    def measure(self, function):
        """Empty the caches, run `function`, and return its seconds."""
        if self._filler is None:
            # Several times the last-level cache. Reading it leaves no dirty lines to write back.
            self._filler = torch.ones(256 * MIB // 4, device=self.device)
        self._filler.sum()
        if self.device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            function()
            end.record()
            end.synchronize()
            seconds = start.elapsed_time(end) / 1e3
        else:
            start = time.perf_counter()
            function()
            seconds = time.perf_counter() - start
        self._seconds += seconds
        return seconds

    def bandwidth(self):
        """Return the bytes per second of the faster of a large read and a large copy."""
        source = torch.ones((2048 if self.device.type == "cuda" else 512) * MIB // 4)
        source = source.to(self.device)
        target = source.clone()
        read, copy = (
            min(self.measure(function) for _ in range(5))
            for function in (source.sum, lambda: target.copy_(source))
        )
        return source.nbytes * max(1 / read, 2 / copy)

    def floor(self):
        """Return the seconds of the smallest operation, which every timing includes."""
        one = torch.zeros(1, device=self.device)
        prepared = self.prepare(one.zero_)
        return min(self.measure(prepared) for _ in range(10))

    def memory(self):
        """Return the bytes of memory that the device has."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
