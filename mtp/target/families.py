"""The families whose layers are our block. Their modules all have Llama's names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _no_window(config: Any, layer: int) -> int | None:
    return None


def _window_everywhere(config: Any, layer: int) -> int | None:
    window: int | None = config.sliding_window
    return window


def _window_by_layer_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


@dataclass(frozen=True)
class Family:
    prefix: str  # of its classes' names
    window: Callable[[Any, int], int | None] = _no_window
    interleaved: bool = False  # RoPE's pairs
    head_norms: bool = False  # of queries and keys


# By the package in `transformers.models`. MiMo's classes are Qwen2's under other names.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", _window_everywhere),
    "qwen2": Family("Qwen2", _window_by_layer_type),
    "qwen3": Family("Qwen3", _window_by_layer_type, head_norms=True),
    "ernie4_5": Family("Ernie4_5", interleaved=True),
}

# The options that these families' code reads, and whose effects the fused target follows.
KNOWN_OPTIONS = frozenset(
    {
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
        *("num_attention_heads", "num_key_value_heads", "hidden_act", "rms_norm_eps"),
        *("max_position_embeddings", "rope_parameters", "sliding_window", "layer_types"),
        *("attention_bias", "mlp_bias", "use_bias", "attention_dropout", "pad_token_id"),
        *("is_causal", "_attn_implementation", "get_text_config"),
    }
)
