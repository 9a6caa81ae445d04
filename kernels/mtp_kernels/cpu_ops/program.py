"""Running steps one after another, in one compiled call."""

from collections.abc import Sequence

import numpy as np
import torch

from mtp_kernels.cpu_ops.operands import RUN, Step

_LINE = 128  # Threads that write within this many bytes of each other slow each other down.


def _whole_lines(size: int) -> int:
    return -(-size // _LINE) * _LINE


class Program:
    """Steps over fixed addresses, like a CUDA graph. One thread at a time may run it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._addresses = np.array([step.record.ctypes.data for step in steps], np.int64)
        self._threads = 0

    def run(self) -> None:
        """Use as many threads as torch does, without holding the interpreter's lock."""
        # The worker is made of the operations' kernels, whose modules import this one.
        from mtp_kernels.cpu_ops.runtime import runtime

        worker, parallel_for, give_way = runtime()
        if self._threads != torch.get_num_threads():
            self._allocate(torch.get_num_threads(), give_way)
        self._counters.fill(0)
        if parallel_for(0, self._threads, 1, worker.address, self._run.ctypes.data):
            raise RuntimeError("torch couldn't start its threads")

    def _allocate(self, threads: int, give_way: int) -> None:
        line = _whole_lines(8 * len(self._steps)) + _LINE
        scratch = _whole_lines(max(step.scratch for step in self._steps))
        sizes = (threads + 1) * line, threads * scratch, max(step.shared for step in self._steps)
        self._memory = np.empty(sum(sizes) + _LINE, np.uint8)
        address = self._memory.ctypes.data
        start = _whole_lines(address)
        self._counters = self._memory[: start - address + sizes[0]]
        steps = self._addresses.ctypes.data, len(self._steps)
        memory = start, line, start + sizes[0], scratch, start + sizes[0] + sizes[1]
        self._run = np.array((*steps, threads, *memory, give_way), RUN)
        self._threads = threads
