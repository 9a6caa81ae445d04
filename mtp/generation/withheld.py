"""The arguments that `generate` keeps from a `custom_generate` callable."""

import inspect
from types import FrameType
from typing import Any

from transformers.generation.utils import GenerationMixin

_NAMED = ("streamer", "assistant_model", "synced_gpus")
_KEYWORDS = ("tokenizer", "assistant_tokenizer")


def withheld_arguments() -> dict[str, Any]:
    """Read them from the running call of `generate`, which is left as it is.

    transformers gives a streamer the prompt and then passes it to no custom loop, so its reader
    would wait for ever. It discards the tokenizer too. The call's frame is the only way to them.
    """
    frame = inspect.currentframe()
    while frame is not None and not _is_generate(frame):
        frame = frame.f_back
    if frame is None or frame.f_back is None or not set(_NAMED) <= frame.f_locals.keys():
        raise RuntimeError(
            "mtp.decoder(head) must be called by transformers' generate, as its `custom_generate`; "
            "otherwise use mtp.generate"
        )
    # `generate` has taken the tokenizers out of its own keywords, but not out of its decorator's.
    keywords = frame.f_back.f_locals.get("kwargs", {})
    return {n: frame.f_locals[n] for n in _NAMED} | {n: keywords.get(n) for n in _KEYWORDS}


def _is_generate(frame: FrameType) -> bool:
    """Go by the code's own name, as tracing libraries replace the class's attribute."""
    is_theirs = frame.f_globals.get("__name__") == GenerationMixin.__module__
    return is_theirs and frame.f_code.co_qualname == "GenerationMixin.generate"
