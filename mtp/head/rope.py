"""Rotary position embedding."""

import torch
from torch import Tensor

from mtp.head.config import HeadConfig


def cos_sin(config: HeadConfig, positions: Tensor) -> Tensor:
    """Return [..., head_dim] in fp32: each position's cosines, then its sines."""
    frequencies, scale = _frequencies(config)
    angles = positions[..., None].float() * frequencies.to(positions.device)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale


def rotate(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    """Rotate x [batch, seq, heads, head_dim] by `table` [batch, seq, head_dim]."""
    cos, sin = table[..., None, :].chunk(2, dim=-1)
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    joined = torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, dim=-1)
    return joined.to(x.dtype)


def _frequencies(config: HeadConfig) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
        return 1.0 / rope["rope_theta"] ** exponents, 1.0

    # Imported here because it takes seconds, and an unscaled head needs none of it.
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    llama = LlamaConfig(
        hidden_size=config.head_dim,
        num_attention_heads=1,
        max_position_embeddings=config.max_position_embeddings,
        rope_parameters=dict(rope),
    )
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](llama)
