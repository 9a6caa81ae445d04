"""Compiling a kernel to a C function, once for an installation."""

import hashlib
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from numba import __version__, cfunc, types
from numba.core import event

_body: Callable[..., None]  # Each compiled function has its own.


class _Announcer(event.Listener):  # type: ignore[misc]
    def __init__(self, notice: str) -> None:
        self._notices = [notice]

    def on_start(self, _: object) -> None:
        if self._notices:
            print(self._notices.pop(), file=sys.stderr, flush=True)

    def on_end(self, _: object) -> None:
        pass


@cache
def _digest() -> int:
    digest, folder = hashlib.sha256(), Path(__file__).parent
    for path in [
        *sorted(folder.glob("*.py")),
        folder.parent / "formats.py",
        folder.parent / "delta.py",
    ]:
        digest.update(path.read_bytes())
    return int(digest.hexdigest()[:15], 16)


def compile_function(body: Any, name: str, arguments: int, notice: str = "") -> Any:
    """Make a C function of `body`, which takes 3 or 10 integers. `name` is its cache's."""
    # Numba's cache looks at one function's file and closure, and not at the files that it calls.
    sources = _digest()

    def three(a: int, b: int, c: int) -> None:
        if sources:
            _body(a, b, c)  # noqa: F821

    def ten(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int) -> None:
        if sources:
            _body(a, b, c, d, e, f, g, h, i, j)  # noqa: F821

    # In the closure, `body` would be part of the cache's key, and that differs in each process.
    template: Any = {3: three, 10: ten}[arguments]
    scope = {"__name__": __name__, "_body": body}
    function = FunctionType(template.__code__, scope, closure=template.__closure__)
    # It names the cache's index, which two releases of Numba would take from each other.
    function.__qualname__ = f"{name}_{__version__.replace('.', '_')}"
    signature = types.void(*[types.int64] * arguments)
    with event.install_listener("numba:compile", _Announcer(notice)) if notice else nullcontext():
        try:
            return cfunc(signature, cache=True, _nrt=False)(function)
        except (OSError, RuntimeError) as error:
            if notice:
                warnings.warn(
                    f"The compiled CPU kernels can't be stored ({error}), so every process "
                    "compiles them. Set NUMBA_CACHE_DIR to a folder that can be written.",
                    stacklevel=1,
                )
            return cfunc(signature, _nrt=False)(function)
