"""The seconds that a command spends on importing torch and transformers."""

import atexit
import gc
import sys
from importlib import import_module

from mtp.evaluate.text import printable


def import_libraries(note: str | None) -> None:
    """Show `note` first, unless there is nothing to wait for."""
    if "torch" in sys.modules:
        return
    if note:
        print(printable(note), file=sys.stderr, flush=True)
    # Imports make objects that last, which the collector would go through again and again.
    gc.disable()
    try:
        import_module("mtp.generation.models")
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton's bindings would print a list of their leaks.
