"""Refusing, by name, the requests that the decoding loop can't honour."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

# `base.generate` would consume these, or fill them in itself, before the loop could see them.
_ARGUMENTS = (
    "assistant_model",
    "assistant_tokenizer",
    "cache",
    "custom_generate",
    "inputs_embeds",
    "logits_to_keep",
    "past_key_values",
    "position_ids",
    "synced_gpus",
)
_SETTINGS = (
    "cache_implementation",
    "compile_config",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "prefill_chunk_size",
    "return_dict_in_generate",
    "stop_strings",
    "token_healing",
)
_PREPARED_INPUTS = {"attention_mask", "cache_position", "use_cache", *_ARGUMENTS}


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"mtp.generate does not support {what} yet; leave that out, or use base.generate"
    )


def check_arguments(base: PreTrainedModel, input_ids: Tensor, arguments: Mapping[str, Any]) -> None:
    """Check what the caller passed."""
    for name in _ARGUMENTS:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise _unsupported(f"`{name}`")
    for name in _SETTINGS:
        if arguments.get(name):
            raise _unsupported(f"`{name}`")
    # transformers would stop at these first, and blame a missing tokenizer.
    configs = (arguments.get("generation_config"), base.generation_config)
    if "stop_strings" not in arguments and any(getattr(c, "stop_strings", None) for c in configs):
        raise _unsupported("`stop_strings` (pass stop_strings=None to override the config's)")
    mask = arguments.get("attention_mask")
    if mask is not None and mask.shape != input_ids.shape:
        raise ValueError(
            f"attention_mask must have the shape of input_ids, {list(input_ids.shape)}, "
            f"got {list(mask.shape)}"
        )


def check_adapter(base: PreTrainedModel) -> None:
    """Refuse the adapters that PEFT applies around the model, whose passes we make ourselves."""
    config = getattr(base, "active_peft_config", None)
    if config is not None and (
        config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
    ):
        raise _unsupported("a PEFT adapter that adds to the prompt or is switched on by it")


def check_request(
    base: PreTrainedModel, input_ids: Tensor, config: GenerationConfig, inputs: Mapping[str, Any]
) -> None:
    """Check what transformers made of the arguments and the model's `generation_config`."""
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise _unsupported(mode.value.replace("_", " "))
    for name in _SETTINGS:
        # "hybrid" is the default of sliding-window models, and changes no token.
        if getattr(config, name, None) not in (None, False, "dynamic", "hybrid"):
            raise _unsupported(f"`{name}`")
    if config.use_cache is False:
        raise ValueError("mtp.generate needs the base's cache; pass use_cache=True")
    for name in inputs.keys() - _PREPARED_INPUTS:
        raise _unsupported(f"`{name}`")
    if len(input_ids) != 1:
        raise _unsupported(f"a batch of {len(input_ids)} sequences")
    mask = inputs.get("attention_mask")
    if mask is not None and not mask.all():
        raise ValueError(
            "mtp.generate does not support padding yet; remove it from the prompt, or if the "
            "pad token is meant as text, pass an attention_mask of ones"
        )
    _check_rope(base, config.max_length or 0)


def _check_rope(base: PreTrainedModel, max_length: int) -> None:
    """Refuse a RoPE that changes with the length, as a pass over drafts would change it early."""
    config = base.config.get_text_config()
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if rope.get("rope_type") in ("dynamic", "longrope"):
            switch = config.max_position_embeddings
            if rope["rope_type"] == "longrope":
                switch = rope.get("original_max_position_embeddings", switch)
            if max_length > switch:
                raise _unsupported(f"more than {switch} tokens with {rope['rope_type']} RoPE")
