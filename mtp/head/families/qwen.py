"""Qwen3.5 and Qwen3-Next: gated full attention with partial RoPE, then an MLP or experts."""

from dataclasses import replace

from mtp.head.families.family import Family, TransformersBlock
from mtp.head.names import Names

_NAMES = Names(
    hint="mtp.",
    marker=r"^mtp\.",
    embed_gain="mtp.pre_fc_norm_embedding.weight",
    hidden_gain="mtp.pre_fc_norm_hidden.weight",
    projection="mtp.fc.weight",
    block="mtp.layers.{layer}.",
    final_gain="mtp.norm.weight",
)
_SETTINGS = {"rope_interleaved": False, "zero_centered_gains": True}
_KEYS = (
    "attention_bias",
    "moe_intermediate_size",
    "num_experts",
    "num_experts_per_tok",
    "shared_expert_intermediate_size",
)
_FULL_ATTENTION = {"layer_types": ["full_attention"]}

QWEN3_5 = Family(
    "Qwen3.5",
    _NAMES,
    ("qwen3_5_text", "qwen3_5"),
    _SETTINGS | {"qk_norm": True, "attention_gate": True},
    layer_count_key="mtp_num_hidden_layers",
)
QWEN3_5_MOE = Family(
    "Qwen3.5-MoE",
    _NAMES,
    ("qwen3_5_moe_text", "qwen3_5_moe"),
    _SETTINGS,
    TransformersBlock("qwen3_5_moe.Qwen3_5MoeDecoderLayer", _KEYS, _FULL_ATTENTION),
    layer_count_key="mtp_num_hidden_layers",
)
QWEN3_NEXT = Family(
    "Qwen3-Next",
    _NAMES,
    ("qwen3_next",),
    _SETTINGS,
    TransformersBlock(
        "qwen3_next.Qwen3NextDecoderLayer", (*_KEYS, "norm_topk_prob"), _FULL_ATTENTION
    ),
)
QWEN3_NEXT_DENSE = replace(QWEN3_NEXT, settings=QWEN3_5.settings, block=None)
