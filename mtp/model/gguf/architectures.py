"""What a GGUF's architectures and tensors are called in transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from mtp.model.gguf.file import GgufFile


@dataclass(frozen=True)
class Architecture:
    model_type: str
    biases: Mapping[str, str] = field(default_factory=dict)  # an option, and a tensor that shows it
    permuted: tuple[str, ...] = ()  # modules in whose rows the converter makes RoPE's pairs adjoin
    windowed_type: str | None = None  # the model type with a sliding window
    has_layer_types: bool = False


_ATTENTION_BIAS, _MLP_BIAS = "blk.0.attn_q.bias", "blk.0.ffn_up.bias"
ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        {"attention_bias": _ATTENTION_BIAS, "mlp_bias": _MLP_BIAS},
        permuted=("q_proj", "k_proj"),
        windowed_type="mistral",
    ),
    "qwen2": Architecture("qwen2", windowed_type="qwen2", has_layer_types=True),
    "qwen3": Architecture(
        "qwen3", {"attention_bias": _ATTENTION_BIAS}, windowed_type="qwen3", has_layer_types=True
    ),
    "ernie4_5": Architecture("ernie4_5", {"use_bias": _ATTENTION_BIAS}),
}

EMBEDDINGS, OUTPUT, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def architecture_of(file: GgufFile) -> Architecture:
    name = file.get("general.architecture", str, "")
    if (kind := file.get("general.type", str, "model")) != "model":
        raise file.unsupported(f"its type is {kind!r}, so it holds no language model")
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise file.unsupported(f"its architecture is {name!r}, and only {known} can be read")
    if experts := file.get(".expert_count", int, 0):
        raise file.unsupported(f"it has {experts} experts, and only dense models can be read")
    return ARCHITECTURES[name]


def stored_name(parameter: str) -> str:
    module, _, kind = parameter.rpartition(".")
    if in_layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
        return f"blk.{in_layer[1]}.{_MODULES[in_layer[2]]}.{kind}"
    return f"{_MODULES[module]}.{kind}"
