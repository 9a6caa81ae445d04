"""A head's RoPE frequencies."""

import torch

from mtp.block.rope import Rope
from mtp.head.config import HeadConfig


def rope_of(config: HeadConfig) -> Rope:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, config.rotary_dim, 2, device="cpu").float() / config.rotary_dim
        return Rope(1.0 / rope["rope_theta"] ** exponents, 1.0)

    # Imported here because it takes seconds, and an unscaled head needs none of it.
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    llama = LlamaConfig(
        hidden_size=config.head_dim,
        num_attention_heads=1,
        max_position_embeddings=config.max_position_embeddings,
        rope_parameters=dict(rope),
    )
    return Rope(*ROPE_INIT_FUNCTIONS[rope["rope_type"]](llama))
