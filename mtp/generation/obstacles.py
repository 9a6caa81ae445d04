"""The requests for which drafts could change the result, so that they are decoded plainly."""

import sys
from collections.abc import Mapping
from typing import Any

from transformers import Cache, GenerationMixin, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from mtp.target.abilities import why_no_drafts
from mtp.target.layers import strange_part
from mtp.target.prompts import PromptBatch
from mtp.target.runner import rope_switches


def other_method(config: Any, arguments: Mapping[str, Any]) -> str | None:
    """Name what the caller asks for, if that isn't plain greedy or sampled decoding."""
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return str(mode.value.replace("_", " "))
    return "assisted generation" if config.is_assistant else None


def obstacle_before_loop(config: Any, arguments: Mapping[str, Any]) -> str | None:
    """transformers acts on these before it would call a loop of ours, or in its place."""
    if arguments.get("custom_generate") is not None:
        return "it has a `custom_generate` of its own"
    if config.token_healing:
        return "transformers can't do `token_healing` for a custom loop"
    if arguments.get("cache_implementation") == "paged":
        return "a paged cache has its own loop"
    return None


def obstacle(
    base: PreTrainedModel, config: Any, arguments: Mapping[str, Any], cache: Cache | None
) -> str | None:
    """Say why no token of the call can be drafted. `config` is as `generate` has prepared it."""
    if method := other_method(config, arguments):
        return f"it asks for {method}"
    if arguments.get("synced_gpus"):
        return "with `synced_gpus`, every process must make the same passes"
    for name in ("output_attentions", "output_hidden_states"):
        if config.return_dict_in_generate and getattr(config, name):
            return f"`{name}` returns what each plain pass computes"
    for name in ("_sample", "_prefill"):
        if getattr(type(base), name) is not getattr(GenerationMixin, name):
            return f"{type(base).__name__} has a decoding loop of its own"
    # PEFT applies these around the model, in a method that it lends to it for the call.
    wrapper = getattr(base.prepare_inputs_for_generation, "__self__", base)
    for adapter in getattr(wrapper, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "a PEFT adapter adds to the prompt, or is switched on by it"
    return why_no_drafts(base) or _cache_obstacle(base, cache)


def _cache_obstacle(base: Any, cache: Cache | None) -> str | None:
    if not base._supports_default_dynamic_cache():
        return "the model has a cache of its own kind"
    if cache is None:
        return None
    if part := strange_part(cache):
        return f"a {part} can't be rolled back"
    if cache.offloading:
        return "the cache is offloaded"
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        return "the cache records its past for another method"
    return None


def steady_rope(base: PreTrainedModel, prompt: PromptBatch) -> tuple[int, str]:
    """Count the coming tokens for which RoPE stays as it is, and say what changes it then.

    Some kinds go by the longest position in a pass, so drafts would change them too early.
    """
    limits = [(sys.maxsize, "")]
    for kind, switch in rope_switches(base).items():
        if kind == "longrope" and _starts_past(prompt, switch):
            continue
        length = prompt.mask.shape[1]
        if prompt.positions is not None:
            length = max(length, int(prompt.positions.max()) + 1)
        why = f"{kind} RoPE changes its frequencies past {switch} tokens"
        limits.append((max(switch - length + 1, 0), why))
    return min(limits)


def _starts_past(prompt: PromptBatch, switch: int) -> bool:
    """Tell whether every pass, over whichever rows, reaches beyond `switch` positions."""
    # An earlier chunk or call may have had the short frequencies, and Phi-3 then starts again.
    if prompt.chunk or 0 < prompt.cached <= switch:
        return False
    if prompt.positions is None:
        return prompt.mask.shape[1] > switch
    return int(prompt.positions[:, -1].min()) >= switch
