"""Running steps one after another, in one compiled call on torch's own threads.

Numba's thread pools would compete with torch's for the cores, and each of them ends the process
in some case: on a call from two threads at once, or after a fork.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mtp_kernels.cpu_ops.compiling import compile_function
from mtp_kernels.cpu_ops.crowding import Crowding
from mtp_kernels.cpu_ops.operands import Step
from mtp_kernels.cpu_ops.worker import RUN, work
from mtp_kernels.threads import limit_default_threads

_TORCH_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_LINE = 128  # Threads that write within this many bytes of each other slow each other down.


class Waiting(NamedTuple):
    """How a thread waits for others' jobs."""

    spins: int  # some tens of microseconds; after that, the awaited thread may need this core
    yields: int
    give_way: int  # the addresses of two of the system's functions
    sleep: int
    nap: int  # the second's argument


class Runtime(NamedTuple):
    worker: Any
    parallel_for: Callable[..., int]  # from torch's stable C interface
    waiting: Waiting
    crowding: Crowding


@cache
def runtime() -> Runtime:
    name = _TORCH_LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    parallel_for.argtypes = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2]
    if sys.platform == "win32":  # Any real sleep there can last 15 ms.
        calls, nap = (ctypes.windll.kernel32.SwitchToThread, ctypes.windll.kernel32.Sleep), 0
    else:
        calls, nap = (ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep), 50
    give_way, sleep = (ctypes.cast(call, ctypes.c_void_p).value or 0 for call in calls)
    limit_default_threads()
    notice = "fused-mtp is compiling its CPU kernels, once; that takes about half a minute."
    worker = compile_function(work, "worker", 3, notice)
    crowding = Crowding(lambda: parallel_for(0, 2, 1, give_way, None))  # Any call starts a team.
    return Runtime(worker, parallel_for, Waiting(2000, 1000, give_way, sleep, nap), crowding)


def _whole_lines(size: int) -> int:
    return -(-size // _LINE) * _LINE


class Program:
    """Steps over fixed addresses, like a CUDA graph. One thread at a time may run it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._addresses = np.array([step.record.ctypes.data for step in steps], np.int64)
        self._threads = 0

    def __call__(self) -> None:
        """Use as many threads as torch does, without holding the interpreter's lock."""
        worker, parallel_for, waiting, crowding = runtime()
        if self._threads != torch.get_num_threads():
            self._allocate(torch.get_num_threads(), waiting)
        if self._threads > 1:
            crowding.check()
        self._counters.fill(0)
        if parallel_for(0, self._threads, 1, worker.address, self._run_address):
            raise RuntimeError("torch couldn't start its threads")

    def _allocate(self, threads: int, waiting: Waiting) -> None:
        line = _whole_lines(8 * len(self._steps)) + _LINE
        scratch = _whole_lines(max(step.scratch for step in self._steps))
        counters = (threads + 1) * line
        self._memory = np.empty(counters + threads * scratch + _LINE, np.uint8)
        address = self._memory.ctypes.data
        start = _whole_lines(address)
        self._counters = self._memory[: start - address + counters]
        steps = self._addresses.ctypes.data, len(self._steps)
        self._run = np.array(
            (*steps, threads, start, line, start + counters, scratch, *waiting), RUN
        )
        self._threads, self._run_address = threads, self._run.ctypes.data
