"""Refusing, by name, the requests that the decoding loop can't honour."""

from collections.abc import Mapping
from typing import Any

from transformers import Cache, GenerationConfig, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from mtp.generation.prepared import CACHE_NAMES
from mtp.head.module import Head
from mtp.target.prompts import PromptBatch
from mtp.target.runner import can_roll_back

# `base.generate` would consume these before the loop could see them.
_ARGUMENTS = ("assistant_model", "custom_generate", "synced_gpus", "token_healing")
_OUTPUTS = ("output_attentions", "output_hidden_states")
_PREPARED_INPUTS = {
    *("attention_mask", "inputs_embeds", "logits_to_keep", "position_ids", "use_cache"),
    *CACHE_NAMES,
    *_OUTPUTS,
}


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"speculative decoding does not support {what}; leave that out, or decode plainly"
    )


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Check what the caller passed."""
    for name in _ARGUMENTS:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise _unsupported(f"`{name}`")
    _check_cache_kind(arguments.get("cache_implementation"))


def check_base(base: PreTrainedModel, head: Head | None) -> None:
    # PEFT applies these around the model, in a method that it lends to it for the call.
    wrapper = getattr(getattr(base, "prepare_inputs_for_generation", None), "__self__", base)
    for config in getattr(wrapper, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise _unsupported("a PEFT adapter that adds to the prompt or is switched on by it")
    if base.config.is_encoder_decoder:
        raise _unsupported("an encoder-decoder model")
    if head is None:
        return
    shape = base.get_output_embeddings().weight.shape
    if shape != head.output.shape:
        raise ValueError(
            f"the head is for a base with output matrix {list(head.output.shape)}, and this one's "
            f"is {list(shape)}; load a head for it with mtp.load_head(base)"
        )


def check_request(
    base: PreTrainedModel,
    prompt: PromptBatch,
    room: int,
    config: GenerationConfig,
    prepared: Mapping[str, Any],
) -> None:
    """Check what transformers made of the arguments and the model's `generation_config`."""
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise _unsupported(mode.value.replace("_", " "))
    for name in _OUTPUTS:
        if config.return_dict_in_generate and getattr(config, name):
            raise _unsupported(f"`{name}`")
    for name, value in prepared.items():
        if name not in _PREPARED_INPUTS and value is not None:
            raise _unsupported(f"`{name}`")
    _check_cache_kind(config.cache_implementation)
    if prompt.cache is not None and getattr(prompt.cache, "_is_user_defined", False):
        _check_own_cache(prompt.cache)
    if prompt.positions is None and (len(prompt.mask) > 1 or not prompt.mask.all()):
        raise _unsupported(f"a batch or padding, as {type(base).__name__} takes no `position_ids`")
    _check_rope(base, prompt, room)


def _check_cache_kind(kind: str | None) -> None:
    # "hybrid" is the default of sliding-window models, and means "dynamic".
    if kind not in (None, "dynamic", "hybrid"):
        raise _unsupported(f"`cache_implementation={kind!r}`")


def _check_own_cache(cache: Cache) -> None:
    if not can_roll_back(cache) or getattr(cache, "offloading", False):
        raise _unsupported(f"this {type(cache).__name__}, only a plain DynamicCache")


def _check_rope(base: PreTrainedModel, prompt: PromptBatch, room: int) -> None:
    """Refuse a RoPE that changes with the length, as a pass over drafts would change it early."""
    config = base.config.get_text_config()
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if rope.get("rope_type") in ("dynamic", "longrope"):
            switch = config.max_position_embeddings
            if rope["rope_type"] == "longrope":
                switch = rope.get("original_max_position_embeddings", switch)
                if _starts_past(prompt, switch):
                    continue
            if prompt.mask.shape[1] + room > switch:
                raise _unsupported(f"more than {switch} tokens with {rope['rope_type']} RoPE")


def _starts_past(prompt: PromptBatch, switch: int) -> bool:
    """Tell whether every pass, over whichever rows, reaches beyond `switch` positions."""
    # An earlier chunk or call may have had the short frequencies, and Phi-3 then starts again.
    if prompt.chunk or 0 < prompt.cached <= switch:
        return False
    if prompt.positions is None:
        return prompt.mask.shape[1] > switch
    return int(prompt.positions[:, -1].min()) >= switch
