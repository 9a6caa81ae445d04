"""The arguments that `generate` keeps from a `custom_generate` callable."""

import inspect
from typing import Any

from transformers.generation.utils import GenerationMixin

_NAMES = ("streamer", "assistant_model", "synced_gpus")


def withheld_arguments() -> dict[str, Any]:
    """Read them from the running call of `generate`, which is left as it is.

    transformers gives a streamer the prompt and then passes it to no custom loop, so its reader
    would wait for ever. It discards the tokenizer too. The call's frame is the only way to them.
    """
    code = inspect.unwrap(GenerationMixin.generate).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None or frame.f_back is None or not set(_NAMES) <= frame.f_locals.keys():
        raise RuntimeError(
            "mtp.decoder(head) must be called by transformers' generate, as its `custom_generate`; "
            "otherwise use mtp.generate"
        )
    # `generate` has taken the tokenizer out of its own keywords, but not out of its decorator's.
    tokenizer = frame.f_back.f_locals.get("kwargs", {}).get("tokenizer")
    return {name: frame.f_locals[name] for name in _NAMES} | {"tokenizer": tokenizer}
