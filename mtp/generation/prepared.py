"""The prompt, as `generate` has prepared it for its loop."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtp.target.prompts import PromptBatch

CACHE_NAMES = ("cache", "past_key_values")  # It differs between transformers releases.


def read_prompt(input_ids: Tensor, config: Any, prepared: Mapping[str, Any]) -> PromptBatch:
    cache = next((prepared[name] for name in CACHE_NAMES if prepared.get(name) is not None), None)
    cached = 0 if cache is None else cache.get_seq_length()
    embeds, mask = prepared.get("inputs_embeds"), prepared.get("attention_mask")
    inputs = input_ids if embeds is None else embeds
    # Newer releases drop a mask of ones, and note its length.
    length = getattr(config, "_mask_length", -1) if mask is None else mask.shape[-1]
    if embeds is not None or length == inputs.shape[1]:
        inputs = inputs[:, cached:]
    batch, count = inputs.shape[:2]
    if count == 0:
        raise ValueError(
            f"the prompt has no token beyond the {cached} in the cache; pass at least one more"
        )
    if mask is None:
        mask = torch.ones(batch, cached + count if length < 0 else length)
    if mask.shape != (batch, cached + count):
        raise ValueError(
            "attention_mask must have the shape of input_ids with any cached tokens, "
            f"{[batch, cached + count]}, got {list(mask.shape)}"
        )
    positions = prepared.get("position_ids")
    if positions is not None:
        # A multimodal base has several planes of positions, which are equal for text.
        planes = positions.reshape(-1, *positions.shape[-2:])
        if (planes != planes[0]).any():
            raise ValueError("position_ids must be [batch, seq]; for others, use plain decoding")
        positions = planes[0, :, -count:].expand(batch, -1)
    copies = 1 if cached else config.num_return_sequences
    return PromptBatch(
        inputs, positions, mask.bool().cpu(), cache, copies, config.prefill_chunk_size
    )
