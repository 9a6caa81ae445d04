"""ERNIE-4.5: a Llama block with interleaved RoPE, which ends in the base's final norm."""

from dataclasses import replace

from mtp.head.families.family import Family
from mtp.head.names import BASE_NORM, Names

ERNIE = Family(
    "ERNIE",
    Names(
        hint="mtp_",
        marker=r"^(?!layers\.)(?:.*\.)?mtp_",
        embed_gain="model.mtp_emb_norm.{layer}.weight",
        hidden_gain="model.mtp_hidden_norm.{layer}.weight",
        projection="model.mtp_linear_proj.{layer}.weight",
        block="model.mtp_block.{layer}.",
        final_gain=BASE_NORM,
    ),
    ("ernie4_5_moe",),
    is_known_by_names=True,
)

ERNIE_IN_VLLM = replace(
    ERNIE,
    name="ERNIE (vLLM's names)",
    names=Names(
        hint="mtp_",
        marker=r"^layers\.\d+\.mtp_",
        embed_gain="model.layers.{layer}.mtp_emb_norm.weight",
        hidden_gain="model.layers.{layer}.mtp_hidden_norm.weight",
        projection="model.layers.{layer}.mtp_linear_proj.weight",
        block="model.layers.{layer}.mtp_block.",
        final_gain=BASE_NORM,
        follows_base_layers=True,
    ),
)
