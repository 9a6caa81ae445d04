"""MiMo-7B: a Qwen2 block, fed the base's states from before its final norm."""

from mtp.head.families.family import Family
from mtp.head.names import Names

_LAYER = "model.mtp_layers.{layer}."

MIMO = Family(
    "MiMo",
    Names(
        hint="mtp_layers.",
        marker=r"\bmtp_layers\.",
        embed_gain=_LAYER + "token_layernorm.weight",
        hidden_gain=_LAYER + "hidden_layernorm.weight",
        projection=_LAYER + "input_proj.weight",
        block=_LAYER,
        final_gain=_LAYER + "final_layernorm.weight",
        hidden_first=True,
    ),
    ("qwen2", "mimo"),
    # Xiaomi's fork of vLLM overrides Qwen2's forward for nothing but to leave out the final norm.
    {"rope_interleaved": False, "qkv_bias": True, "hidden_before_norm": True},
    is_known_by_names=True,
)
