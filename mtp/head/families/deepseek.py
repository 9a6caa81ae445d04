"""DeepSeek-V3: one more of the base's layers, with latent attention and experts."""

from mtp.head.families.family import Family, TransformersBlock
from mtp.head.names import Names

_LAYER = "model.layers.{layer}."
EXTRA_LAYER = Names(
    hint="norm.",
    marker=r"^layers\.\d+\.[eh]norm\.",
    embed_gain=_LAYER + "enorm.weight",
    hidden_gain=_LAYER + "hnorm.weight",
    projection=_LAYER + "eh_proj.weight",
    block=_LAYER,
    final_gain=_LAYER + "shared_head.norm.weight",
    follows_base_layers=True,
    repeated=(_LAYER + "embed_tokens.weight", _LAYER + "shared_head.head.weight"),
)
EXPERT_KEYS = (
    "moe_intermediate_size",
    "n_group",
    "n_routed_experts",
    "n_shared_experts",
    "norm_topk_prob",
    "num_experts_per_tok",
    "routed_scaling_factor",
    "topk_group",
)
LATENT_ATTENTION_KEYS = (
    "attention_bias",
    "kv_lora_rank",
    "q_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "rope_interleave",
    "v_head_dim",
)

DEEPSEEK_V3 = Family(
    "DeepSeek-V3",
    EXTRA_LAYER,
    ("deepseek_v3",),
    block=TransformersBlock(
        "deepseek_v3.DeepseekV3DecoderLayer",
        EXPERT_KEYS + LATENT_ATTENTION_KEYS,
        {"first_k_dense_replace": 0},
    ),
)
