"""The families of transformers whose layers are our block, and how they differ from Llama's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mtp_kernels.experts import Router


def _no_window(config: Any, layer: int) -> int | None:
    return None


def _window_everywhere(config: Any, layer: int) -> int | None:
    window: int | None = config.sliding_window
    return window


def _window_by_layer_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


def _plain_routing(router: Router, module: Any) -> Router:
    return router


def _qwen_routing(router: Router, module: Any) -> Router:
    return router._replace(least_sum=0.0 if module.norm_topk_prob else None)


def _ernie_routing(router: Router, module: Any) -> Router:
    return router._replace(least_sum=module.norm_min)


def _glm_routing(router: Router, module: Any) -> Router:
    return router._replace(
        is_sigmoid=True,
        groups=module.num_group,
        top_groups=module.topk_group,
        least_sum=1e-20 if module.norm_topk_prob else None,
        scale=module.routed_scaling_factor,
    )


@dataclass(frozen=True)
class Moe:
    """Classes are named by their endings, and modules by their attributes."""

    block_class: str = "SparseMoeBlock"
    router_class: str = "TopKRouter"
    router: str = "gate"
    routing: Callable[[Router, Any], Router] = _plain_routing  # adds the module's settings
    statics: str | None = None  # the router's module that holds its correction
    correction: str | None = None
    shared: str | None = None
    share: str | None = None


@dataclass(frozen=True)
class Family:
    prefix: str  # of its classes' names
    options: str = ""  # that its code reads besides `KNOWN_OPTIONS`, and whose effects we follow
    window: Callable[[Any, int], int | None] = _no_window
    interleaved: bool = False  # RoPE's pairs
    head_norms: bool | str = False  # of queries and keys, or the attention's attribute that tells
    is_gated: bool = False  # its attention
    zero_centered_gains: bool = False
    has_multipliers: bool = False  # of the embeddings, the scores, the residuals and the logits
    ffn: str = "mlp"
    moe: Moe | None = None
    # A gated delta layer's projections, each with the `runs` of `places_for` that it holds.
    delta: tuple[tuple[str, tuple[int, ...]], ...] = ()
    text: str = ""  # In a multimodal family, what the names of the text's classes begin with.


_EXPERTS = (
    "num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob "
    "router_aux_loss_coef output_router_logits initializer_range "
)
_QWEN_EXPERTS = _EXPERTS + "decoder_sparse_step mlp_only_layers shared_expert_intermediate_size "
_DELTA = (
    "linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads "
    "linear_num_value_heads "
)
_MULTIPLIERS = "attention_multiplier embedding_multiplier residual_multiplier logits_scaling "
_QWEN_SHARED = Moe(shared="shared_expert", share="shared_expert_gate")
_QWEN_HYBRID = Family("", head_norms=True, is_gated=True, zero_centered_gains=True)
_QWEN3_5 = replace(
    _QWEN_HYBRID,
    prefix="Qwen3_5",
    options=_DELTA + _QWEN_EXPERTS,
    delta=(
        ("in_proj_qkv", (1, 1, 1)),
        ("in_proj_z", (1,)),
        ("in_proj_b", (1,)),
        ("in_proj_a", (1,)),
    ),
    text="Text",
)

# By the package in `transformers.models`. MiMo's classes are Qwen2's under other names.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", window=_window_everywhere),
    "mixtral": Family("Mixtral", _EXPERTS + "router_jitter_noise", _window_everywhere, moe=Moe()),
    "qwen2": Family("Qwen2", window=_window_by_layer_type),
    "qwen3": Family("Qwen3", window=_window_by_layer_type, head_norms=True),
    "qwen3_moe": Family(
        "Qwen3Moe",
        _QWEN_EXPERTS,
        _window_everywhere,
        head_norms=True,
        moe=Moe(routing=_qwen_routing),
    ),
    "qwen3_next": replace(
        _QWEN_HYBRID,
        prefix="Qwen3Next",
        options=_DELTA + _QWEN_EXPERTS,
        moe=replace(_QWEN_SHARED, routing=_qwen_routing),
        delta=(("in_proj_qkvz", (4,)), ("in_proj_ba", (2,))),
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": replace(_QWEN3_5, prefix="Qwen3_5Moe", moe=_QWEN_SHARED),
    "ernie4_5": Family("Ernie4_5", interleaved=True),
    "ernie4_5_moe": Family(
        "Ernie4_5_Moe",
        _EXPERTS + "moe_layer_start_index moe_layer_end_index moe_layer_interval moe_norm_min "
        "moe_num_shared_experts",
        interleaved=True,
        moe=Moe(
            routing=_ernie_routing,
            statics="moe_statics",
            correction="e_score_correction_bias",
            shared="shared_experts",
        ),
    ),
    "glm4_moe": Family(
        "Glm4Moe",
        _EXPERTS + "first_k_dense_replace n_group topk_group n_shared_experts use_qk_norm "
        "routed_scaling_factor",
        head_norms="use_qk_norm",
        moe=Moe(
            "MoE",
            "TopkRouter",
            routing=_glm_routing,
            correction="e_score_correction_bias",
            shared="shared_experts",
        ),
    ),
    "granite": Family("Granite", _MULTIPLIERS, has_multipliers=True),
    "granitemoe": Family(
        "GraniteMoe",
        _MULTIPLIERS + _EXPERTS,
        has_multipliers=True,
        ffn="block_sparse_moe",
        moe=Moe("MoE", router="router"),
    ),
}

# The options that any family's code may read.
KNOWN_OPTIONS = frozenset(
    {
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
        *("num_attention_heads", "num_key_value_heads", "hidden_act", "rms_norm_eps"),
        *("max_position_embeddings", "rope_parameters", "sliding_window", "layer_types"),
        *("attention_bias", "mlp_bias", "use_bias", "attention_dropout", "pad_token_id"),
        *("is_causal", "_attn_implementation", "get_text_config"),
    }
)


def family_of(model_type: str) -> Family | None:
    return FAMILIES.get(model_type.removesuffix("_text"))
