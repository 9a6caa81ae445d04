"""Fitting a head to the model that vLLM serves."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.identity import fingerprint_cells, same_fingerprint
from mtp.errors import CheckpointError
from mtp.head.config import STATIC_ROPE_TYPES, HeadConfig
from mtp.vllm_plugin import log

_FINAL_NORM = "model.norm.weight"
_LEAST_GAIN = 1e-3  # so that dividing by it is safe in fp16


def check_shape(head: HeadConfig, vllm_config: VllmConfig) -> None:
    target = vllm_config.model_config
    vocab_size, hidden_size = target.get_vocab_size(), target.get_hidden_size()
    if (vocab_size, hidden_size) != (head.vocab_size, head.hidden_size):
        raise CheckpointError(
            f"{_made_for(head, vllm_config)} with a vocabulary of {head.vocab_size} and hidden "
            f"size {head.hidden_size}, but {target.model} has {vocab_size} and {hidden_size}; "
            "serve that model, or train a head for this one with `mtp train`"
        )


def check_pipeline(vllm_config: VllmConfig) -> None:
    # vLLM starts like that, but its scheduler sends drafts ahead of the token that they follow.
    is_pipelined = vllm_config.parallel_config.pipeline_parallel_size > 1
    if is_pipelined and not vllm_config.scheduler_config.async_scheduling:
        raise ValueError(
            "vLLM can draft under pipeline parallelism only with async scheduling, which is off "
            "here, as it always is on a CPU; turn it on, or use tensor parallelism"
        )


def state_factors(head: HeadConfig, vllm_config: VllmConfig) -> Tensor | None:
    """Return the [H] that turn the target's states into those that the head knows, if they differ.

    States from before and after the final norm differ by its gain, and by a scale that the head's
    own norm removes.
    """
    target = vllm_config.model_config
    is_before_norm = target.architecture == "MiMoForCausalLM"
    if is_before_norm == head.hidden_before_norm:
        return None
    checkpoint = Checkpoint(target.model, target.revision)
    if _FINAL_NORM not in checkpoint.listed:
        raise CheckpointError(
            f"{_made_for(head, vllm_config)}, and needs tensor {_FINAL_NORM!r} to take the states "
            f"of {target.model}, which has none; serve that model"
        )
    gain = checkpoint.read(_FINAL_NORM, checkpoint.listed[_FINAL_NORM]).float()
    gain = gain.abs().clamp_min(_LEAST_GAIN).copysign(gain)
    return gain if is_before_norm else 1 / gain


def warn_of_another_base(
    head: HeadConfig, vllm_config: VllmConfig, embed: Callable[[Tensor], Tensor]
) -> None:
    """Every tensor-parallel rank must call this, since `embed` is a collective."""
    target = vllm_config.model_config
    rows, columns = fingerprint_cells(head.vocab_size, head.hidden_size)
    cells = embed(rows.to(vllm_config.device_config.device))[:, columns].diagonal()
    values = (cells.float() / float(getattr(embed, "embed_scale", 1.0))).tolist()
    if head.base_fingerprint and not same_fingerprint(head.base_fingerprint, values):
        difference = "has other weights"
    elif target.quantization:  # That usually leaves the embeddings as they were.
        difference = f"is quantised ({target.quantization})"
    else:
        return
    log.warning(
        f"{_made_for(head, vllm_config)}, and {target.model} {difference}. The text will be the "
        "same, but fewer drafts may be accepted than with a head trained for this model."
    )


def with_target_positions(head: HeadConfig, vllm_config: VllmConfig) -> HeadConfig:
    """Give the head the target's length limit, and its RoPE scaling if they share a RoPE."""
    target = vllm_config.model_config
    length = target.max_model_len
    rope, theirs = head.rope_parameters, getattr(target.hf_text_config, "rope_parameters", None)
    if theirs and _is_rescaling(rope, theirs):
        # The axes of a multimodal position are all the same for text.
        rope = {key: value for key, value in theirs.items() if not key.startswith("mrope")}
    elif length > head.max_position_embeddings:
        log.warning(
            f"The head was made for {head.max_position_embeddings} positions and can't take this "
            "model's RoPE settings, so fewer drafts may be accepted beyond them."
        )
    if rope["rope_type"] == "yarn":
        reach = int(rope["original_max_position_embeddings"] * rope["factor"])
        if reach < length:
            raise CheckpointError(
                f"the head's YaRN settings cover {reach} positions, but max_model_len is "
                f"{length}; lower it to {reach}"
            )
    limit = vllm_config.speculative_config.draft_model_config.max_model_len
    if limit < length:
        log.warning(
            f"speculative_config sets max_model_len to {limit}, so vLLM may stop drafting for "
            f"longer texts. Leave it out to draft up to {length} tokens."
        )
    return replace(head, rope_parameters=rope, max_position_embeddings=length)


def _is_rescaling(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return (
        theirs.get("rope_theta") == ours["rope_theta"]
        and theirs.get("rope_type") in STATIC_ROPE_TYPES
        and theirs.get("partial_rotary_factor", 1.0) == ours.get("partial_rotary_factor", 1.0)
    )


def _made_for(head: HeadConfig, vllm_config: VllmConfig) -> str:
    return f"{vllm_config.speculative_config.model} was made for {head.base_model or 'a model'}"
