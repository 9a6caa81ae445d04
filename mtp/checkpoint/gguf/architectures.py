"""How llama.cpp's converter stores each of transformers' families."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mtp.checkpoint.gguf.file import GgufFile

Option = Callable[[GgufFile], Any]  # reads one of a transformers config's options

EMBEDDINGS, OUTPUT, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


@dataclass(frozen=True)
class Architecture:
    model_type: str
    options: Mapping[str, Option] = field(default_factory=dict)  # beyond Llama's sizes
    names: Mapping[str, str] = field(default_factory=dict)  # in a layer, beyond Llama's
    # Keys for which transformers has no option, and the values at which they agree with it.
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    is_permuted: bool = False  # In the rows of queries and keys, RoPE's pairs adjoin.
    has_partial_rope: bool = False
    adds_one_to_gains: bool = False
    tiles_value_heads: bool = False  # Every key head's first comes before any one's second.
    windowed_type: str | None = None  # the model type with a sliding window
    has_layer_types: bool = False  # for that window

    @property
    def has_experts(self) -> bool:
        return "num_experts_per_tok" in self.options


def _size(key: str, default: int | None = None, least: int = 1) -> Option:
    return lambda file: file.size(key, default, least)


def _factor(key: str, default: float | None = None) -> Option:
    """llama.cpp takes 0 for a factor that is absent."""
    return lambda file: file.get(key, float, default) or 1.0


def _has(*names: str) -> Option:
    """Look in the first layer that has attention."""

    def read(file: GgufFile) -> bool:
        ending = "attn_output.weight"
        blocks = (name.removesuffix(ending) for name in file.tensors if name.endswith(ending))
        block = min(blocks, key=lambda name: (len(name), name), default="")
        return any(block + name in file.tensors for name in names)

    return read


def _always(value: object) -> Option:
    return lambda file: value


def _granite_attention_scale(file: GgufFile) -> float:
    head_dim = file.size(".embedding_length") // file.size(".attention.head_count")
    return file.get(".attention.scale", float, 0.0) or float(head_dim**-0.5)


def _shared_experts(file: GgufFile) -> int:
    """Go by a tensor, since ERNIE's first files have no count."""
    shared = (t for name, t in file.tensors.items() if name.endswith(".ffn_up_shexp.weight"))
    return next((t.shape[0] for t in shared), 0) // file.size(".expert_feed_forward_length")


def _delta_value_dim(file: GgufFile) -> int:
    return file.size(".ssm.inner_size") // file.size(".ssm.time_step_rank")


def _delta_layer_types(file: GgufFile) -> list[str]:
    if file.has(key := ".attention.recurrent_layers"):
        flags = file.array(key, int, file.size(".block_count"))[: file.base_layers]
    else:
        interval = file.size(".full_attention_interval", 4)
        flags = [(layer + 1) % interval for layer in range(file.base_layers)]
    return ["linear_attention" if flag else "full_attention" for flag in flags]


def _mlp_names(module: str, suffix: str = "") -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}


def _expert_names(block: str = "mlp", router: str = "gate") -> dict[str, str]:
    parts = "gate", "up", "gate_up", "down"
    names = {f"{block}.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in parts}
    return names | {f"{block}.{router}": "ffn_gate_inp"}


# A name is a module's, to which `.weight` or `.bias` is added, or else a whole parameter's.
OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    **_mlp_names("mlp"),
}
_POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
_DELTA_NAMES = _POST_NORM | {
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_QWEN3_5_NAMES = _DELTA_NAMES | {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
}
_QWEN3_NEXT_NAMES = _DELTA_NAMES | {
    "linear_attn.in_proj_qkvz": "ssm_in",  # in older files
    "linear_attn.in_proj_qkvz.qkv": "attn_qkv",
    "linear_attn.in_proj_qkvz.z": "attn_gate",
    "linear_attn.in_proj_ba": "ssm_ba",
}
_QWEN_EXPERT_NAMES = _expert_names() | _mlp_names("mlp.shared_expert", "_shexp")
_QWEN_EXPERT_NAMES["mlp.shared_expert_gate"] = "ffn_gate_inp_shexp"
_SHARED_EXPERT_NAMES = _expert_names() | _mlp_names("mlp.shared_experts", "_shexp")

_HAS_BIASES = _has("attn_q.bias", "attn_qkv.bias")
_ATTENTION_BIAS, _MLP_BIAS = {"attention_bias": _HAS_BIASES}, {"mlp_bias": _has("ffn_up.bias")}
_COUNT, _TOP_K = _size(".expert_count"), {"num_experts_per_tok": _size(".expert_used_count")}
_SPARSE = _TOP_K | {"moe_intermediate_size": _size(".expert_feed_forward_length")}
_QWEN_EXPERTS = _SPARSE | {"num_experts": _COUNT}
_QWEN_SHARED = {"shared_expert_intermediate_size": _size(".expert_shared_feed_forward_length")}
_RENORMALISED = {"norm_topk_prob": _always(True)}  # as llama.cpp runs them; no key tells
_DENSE_LAYERS = _size(".leading_dense_block_count", 0, least=0)
_GRANITE = _ATTENTION_BIAS | {
    "attention_multiplier": _granite_attention_scale,
    "embedding_multiplier": _factor(".embedding_scale", 1.0),
    "residual_multiplier": _factor(".residual_scale", 1.0),
    "logits_scaling": _factor(".logit_scale"),
}
_DELTA = _ATTENTION_BIAS | {
    "layer_types": _delta_layer_types,
    "linear_conv_kernel_dim": _size(".ssm.conv_kernel"),
    "linear_key_head_dim": _size(".ssm.state_size"),
    "linear_value_head_dim": _delta_value_dim,
    "linear_num_key_heads": _size(".ssm.group_count"),
    "linear_num_value_heads": _size(".ssm.time_step_rank"),
}

_UNSET, _SOFTMAX, _SIGMOID = range(3)
_PLAIN_ROUTING: dict[str, tuple[object, ...]] = {
    ".expert_gating_func": (_UNSET, _SOFTMAX),
    ".expert_weights_scale": (0, 1),
    ".expert_weights_norm": (True,),
    ".expert_group_count": (0, 1),
}
_HAS_ROPE = {".rope.scaling.finetuned": (True,)}  # Granite's switch for it

_QWEN3_5 = Architecture(
    "qwen3_5_text",
    _DELTA,
    _QWEN3_5_NAMES,
    _PLAIN_ROUTING,
    has_partial_rope=True,
    adds_one_to_gains=True,
    tiles_value_heads=True,
)
_GRANITE_MOE = Architecture(
    "granitemoe",
    _GRANITE | _TOP_K | {"num_local_experts": _COUNT},
    _expert_names("block_sparse_moe", "router"),
    _PLAIN_ROUTING | _HAS_ROPE,
    is_permuted=True,
)

# By `general.architecture`: its dense form, its form with experts, or both.
ARCHITECTURES = {
    "llama": (
        Architecture(
            "llama", _ATTENTION_BIAS | _MLP_BIAS, is_permuted=True, windowed_type="mistral"
        ),
        Architecture(
            "mixtral",
            _TOP_K | {"num_local_experts": _COUNT},
            _expert_names(),
            _PLAIN_ROUTING,
            is_permuted=True,
            windowed_type="mixtral",
        ),
    ),
    "qwen2": (Architecture("qwen2", windowed_type="qwen2", has_layer_types=True),),
    "qwen3": (Architecture("qwen3", _ATTENTION_BIAS, windowed_type="qwen3", has_layer_types=True),),
    "qwen3moe": (
        Architecture(
            "qwen3_moe",
            _ATTENTION_BIAS | _QWEN_EXPERTS | _RENORMALISED,
            _expert_names(),
            _PLAIN_ROUTING,
        ),
    ),
    "qwen3next": (
        replace(
            _QWEN3_5,
            model_type="qwen3_next",
            options=_DELTA | _QWEN_EXPERTS | _QWEN_SHARED | _RENORMALISED,
            names=_QWEN3_NEXT_NAMES | _QWEN_EXPERT_NAMES,
            tiles_value_heads=False,
        ),
    ),
    "qwen35": (_QWEN3_5,),
    "qwen35moe": (
        replace(
            _QWEN3_5,
            model_type="qwen3_5_moe_text",
            options=_DELTA | _QWEN_EXPERTS | _QWEN_SHARED,
            names=_QWEN3_5_NAMES | _QWEN_EXPERT_NAMES,
        ),
    ),
    "ernie4_5": (Architecture("ernie4_5", {"use_bias": _HAS_BIASES}),),
    "ernie4_5-moe": (
        Architecture(
            "ernie4_5_moe",
            {
                "use_bias": _HAS_BIASES,
                **_SPARSE,
                "moe_num_experts": _COUNT,
                "moe_num_shared_experts": _shared_experts,
                "moe_layer_start_index": _DENSE_LAYERS,
                "moe_layer_interval": _size(".interleave_moe_layer_step"),
            },
            _SHARED_EXPERT_NAMES
            | {"mlp.gate.moe_statics.e_score_correction_bias": "exp_probs_b.bias"},
            _PLAIN_ROUTING,
        ),
    ),
    "glm4moe": (
        Architecture(
            "glm4_moe",
            {
                **_ATTENTION_BIAS,
                **_SPARSE,
                "use_qk_norm": _has("attn_q_norm.weight"),
                "n_routed_experts": _COUNT,
                "n_shared_experts": _shared_experts,
                "first_k_dense_replace": _DENSE_LAYERS,
                "n_group": _size(".expert_group_count", 1),
                "topk_group": _size(".expert_group_used_count", 1),
                "routed_scaling_factor": _factor(".expert_weights_scale", 1.0),
                "norm_topk_prob": lambda file: file.get(".expert_weights_norm", bool, False),
            },
            _POST_NORM
            | _SHARED_EXPERT_NAMES
            | {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"},
            {".expert_gating_func": (_UNSET, _SIGMOID)},
            has_partial_rope=True,
        ),
    ),
    "granite": (
        Architecture("granite", _GRANITE | _MLP_BIAS, fixed=_HAS_ROPE, is_permuted=True),
        _GRANITE_MOE,
    ),
    "granitemoe": (_GRANITE_MOE,),
}


def architecture_of(file: GgufFile) -> Architecture:
    name = file.get("general.architecture", str, "")
    if (kind := file.get("general.type", str, "model")) != "model":
        raise file.unsupported(f"its type is {kind!r}, so it holds no language model")
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise file.unsupported(f"its architecture is {name!r}, and only {known} can be read")
    experts = file.get(".expert_count", int, 0)
    for architecture in ARCHITECTURES[name]:
        if architecture.has_experts == bool(experts):
            return architecture
    raise file.unsupported(f"it has {experts} experts, and no such {name} model can be read")
