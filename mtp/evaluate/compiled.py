"""transformers at its fastest: a static cache, and `torch.compile` for each pass but the first."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import CompileConfig, PreTrainedModel, StaticCache

from mtp.evaluate.methods import Method, Trial, timed_generate
from mtp.evaluate.names import MethodName

_CACHE_ALIGNMENT = 16  # A GPU's attention kernels would pad the mask at every pass.
# A CUDA graph is warmed up at the first compiled pass, and recorded at the second.
_REHEARSAL = {"min_new_tokens": 4, "max_new_tokens": 4}
# At its limit, torch would go on without compiling, under a name that says otherwise.
_COMPILER_LIMITS = {"recompile_limit": 64, "fail_on_recompile_limit_hit": True}


def with_compilation(name: MethodName, base: PreTrainedModel) -> Method:
    """Each batch gets a cache of its own size, and all compiling happens off the clock."""
    model = copy.copy(base)  # `generate` leaves attributes on the model that it compiles.
    config: Any = CompileConfig()
    config._compile_all_devices = True  # Otherwise a CPU runs eagerly.
    # The name differs between transformers releases.
    has_new_name = "cache" in inspect.signature(base.forward).parameters
    cache_name = "cache" if has_new_name else "past_key_values"

    def decode(rows: Sequence[list[int]], options: Mapping[str, Any]) -> Trial:
        seed = torch.initial_seed()  # The comparison's, from which each try draws the same text.
        cache = _cache(base, max(map(len, rows)) + options["max_new_tokens"])
        options = {**options, cache_name: cache, "compile_config": config, "disable_compile": False}

        def rehearse(rows: Sequence[list[int]], **changes: int) -> None:
            cache.reset()
            torch.manual_seed(seed)
            with torch._dynamo.config.patch(_COMPILER_LIMITS):
                timed_generate(model, rows, {**options, **changes})

        def measure() -> Trial:
            cache.reset()
            torch.manual_seed(seed)
            with torch.compiler.set_stance("fail_on_recompile"):
                return timed_generate(model, rows, options)

        # The compiled passes have the same shapes whatever the prompt, so one token stands for it.
        rehearse([row[-1:] for row in rows], **_REHEARSAL)
        if not hasattr(model, "_compiled_call"):
            raise ValueError("transformers doesn't compile this model, or not as it is loaded")
        try:
            return measure()
        except RuntimeError:  # The text needs another graph, as when it fills a sliding window.
            rehearse(rows)
            return measure()

    return Method(name, decode)


def _cache(base: PreTrainedModel, tokens: int) -> StaticCache:
    size = -(-tokens // _CACHE_ALIGNMENT) * _CACHE_ALIGNMENT
    return StaticCache(config=base.config.get_text_config(decoder=True), max_cache_len=size)
