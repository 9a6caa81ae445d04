"""The `generate` of the model that `mtp serve` gives to transformers' server."""

import sys
import time
from typing import Any

from mtp.checkpoint.loading import load_head
from mtp.evaluate.text import describe_target, printable
from mtp.generation.override import enable


def hook(head: str | None, backend: str, options: dict[str, Any]) -> str:
    """Return the text of the linked bundle's `generate.py`, which the model's process runs."""
    return f"from {__name__} import Served\n\ngenerate = Served{(head, backend, options)!a}\n"


class Served:
    """Drafts, and logs what each request gained. The server runs one request at a time."""

    def __init__(self, head: str | None, backend: Any, options: dict[str, Any]) -> None:
        self._head, self._backend, self._options = head, backend, options
        self._handle: Any = None
        self._target = ""

    def __call__(self, *args: Any, model: Any, **kwargs: Any) -> Any:
        if self._handle is None:
            head = None if self._head is None else load_head(model, self._head, self._backend)
            ours = vars(model).pop("generate")
            self._handle, model.generate = enable(model, head, **self._options), ours
        start = time.perf_counter()
        result = self._handle(*args, **kwargs)
        self._log(time.perf_counter() - start)
        return result

    def _log(self, seconds: float) -> None:
        if (stats := self._handle.stats) is None:
            print("mtp: this request was left to transformers, without drafts", file=sys.stderr)
            return
        line = (
            f"mtp: {stats.new_tokens} tokens in {stats.passes} passes of the model, "
            f"{stats.new_tokens / seconds:.1f} per second"
        )
        if (target := describe_target(stats.target, stats.target_reason)) != self._target:
            line, self._target = f"{line}, on {target}", target
        print(printable(line), file=sys.stderr)
