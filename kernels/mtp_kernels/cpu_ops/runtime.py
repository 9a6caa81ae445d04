"""Compiling the worker, once for an installation, and starting it on torch's own threads.

Numba's thread pools would compete with torch's for the cores, and each of them ends the process
in some case: on a call from two threads at once, or after a fork.
"""

import ctypes
import hashlib
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numba import __version__, cfunc, types
from numba.core import event

from mtp_kernels.cpu_ops.worker import work

_TORCH_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_SIGNATURE = types.void(types.int64, types.int64, types.int64)


class Runtime(NamedTuple):
    worker: Any
    parallel_for: Callable[..., int]  # from torch's stable C interface
    give_way: int


class _Announcer(event.Listener):  # type: ignore[misc]
    has_spoken = False

    def on_start(self, _: object) -> None:
        if not self.has_spoken:
            self.has_spoken = True
            notice = "fused-mtp is compiling its CPU kernels, once; that takes about half a minute."
            print(notice, file=sys.stderr, flush=True)

    def on_end(self, _: object) -> None:
        pass


def _compile_worker() -> Any:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    # Numba's cache looks at one function's file and closure, and not at the files that it calls.
    sources = int(digest.hexdigest()[:15], 16)

    def worker(thread: int, _: int, run: int) -> None:
        if sources:
            work(thread, run)

    # It names the cache's index, which two releases of Numba would take from each other.
    worker.__qualname__ = f"worker_{__version__.replace('.', '_')}"
    with event.install_listener("numba:compile", _Announcer()):
        try:
            return cfunc(_SIGNATURE, cache=True, _nrt=False)(worker)
        except (OSError, RuntimeError) as error:
            warnings.warn(
                f"The compiled CPU kernels can't be stored ({error}), so every process compiles "
                "them. Set NUMBA_CACHE_DIR to a folder that can be written.",
                stacklevel=1,
            )
            return cfunc(_SIGNATURE, _nrt=False)(worker)


@cache
def runtime() -> Runtime:
    name = _TORCH_LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    parallel_for.argtypes = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2]
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    address = ctypes.cast(give_way, ctypes.c_void_p).value
    return Runtime(_compile_worker(), parallel_for, address or 0)
