"""Any of transformers' generating classes, with random weights at a tiny size."""

import math
import re
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.models.auto import modeling_auto

VOCAB, HIDDEN, HEADS, LAYERS = 320, 64, 4, 4
WINDOW = 12  # A text of the sweep passes it, and the first-use trial doesn't.
_MAX_PARAMETERS = 30e6
_LAYER_COUNT = r"num_hidden_layers|n_layers?|num_layers|depth|(en|de)coder_layers|num_blocks"
# By a setting's whole name. The first match counts.
_SIZES = {
    r".*vocab_size.*": VOCAB,
    r"hidden_size_per_layer_input|laurel_rank|.*_lora_rank|.*_rank": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r"mamba_(n|num)_heads|mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r"(mamba_)?n_groups|n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_d_ssm": 2 * HIDDEN,
    r".*head_dim|mamba_d_head|d_head|d_kv|kv_channels": HIDDEN // HEADS,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|moe_top_k|num_selected_experts": 2,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts|zero_expert_num": 4,
    r".*key_value_heads|num_kv_heads|linear_num_key_heads": 2,
    r".*_heads|n_head": HEADS,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|d_inner|n_inner|dff|mlp_dim": HIDDEN,
    r".*hidden_(size|dim)|.*embed_dim|d_model|n_embd|emb_dim|embedding_size|lru_width": HIDDEN,
    r"dim_ff|projection_dim|word_embed_proj_dim|d_embed": HIDDEN,
    r"sliding_window(_size)?|attention_chunk_size|window_size|attention_window_size": WINDOW,
    r"floor_scale": WINDOW,
    r"mm_tokens_per_image|num_query_tokens": 4,
    r"num_kv_shared_layers": 0,
}
# Many defaults leave these unset, for a real config to fill.
_UNSET = (
    r"head_dim|num_key_value_heads|num_experts(_per_tok)?|n_(routed|shared)_experts|top_k_experts"
)
_HYBRID = ["linear_attention", "full_attention"] * 2
# What the rules above can't know, by the start of a model type.
_OWN = {
    "apertus1p5|wavtokenizer": {"codebook_dim": HIDDEN},
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},  # Or its first call rebuilds its layers.
    "blip-2": {"image_token_index": VOCAB - 1},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mistral4": {"head_dim": 16},
    "qwen4": {"indexer_kv_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {
        "mamba_headdim": 32,
        "n_mamba_heads": 4,
        "hybrid_layer_ids": [2],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def generating_classes() -> dict[str, str]:
    """Return the model type of each causal or image-text class, by the class's name."""
    tables = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    return dict(sorted((name, kind) for table in tables for kind, name in table.items()))


def build(name: str, **text_settings: Any) -> PreTrainedModel:
    """Shrink the class's default config. This fails for one whose sizes depend on each other."""
    model_class = getattr(transformers, name)
    config_class = model_class.config_class or CONFIG_MAPPING[generating_classes()[name]]
    settings = _shrunk(config_class().to_dict(), {})
    settings.get("text_config", settings).update(text_settings)
    config = config_class(**settings)
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    base = model_class(config).float().eval()
    for parameter in base.parameters():  # Gates that start closed would hide their layers.
        if parameter.is_floating_point():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return base


def _shrunk(settings: dict[str, Any], tokens: dict[int, int]) -> dict[str, Any]:
    """`tokens` gives each special token a new id, which nested configs share."""
    counts = [v for k, v in settings.items() if re.fullmatch(_LAYER_COUNT, k) and type(v) is int]
    lists = [v for v in settings.values() if isinstance(v, list)]
    layers = counts[0] if counts else len(settings.get("layers_block_type") or ())
    kept = _varied_layers([v for v in lists if len(v) == layers], layers)
    shrunk = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            value = {
                kept.index(int(n)): _shrunk(v, tokens) for n, v in value.items() if int(n) in kept
            }
        elif isinstance(value, dict) and not re.search("label|rope_parameters|_dict$", name):
            value = _shrunk(value, tokens)
        elif isinstance(value, list) and len(value) == layers and "token" not in name:
            value = [_size(name, value[index], tokens) for index in kept]
        elif isinstance(value, list):
            value = [_size(name, item, tokens) for item in value]
        elif re.fullmatch(_LAYER_COUNT, str(name)) and type(value) is int:
            value = len(kept) if value == layers else min(value, LAYERS)
        else:
            value = _size(str(name), value, tokens)
        shrunk[name] = value
    heads = settings.get("num_attention_heads")
    if heads and settings.get("num_key_value_heads") == heads:
        shrunk["num_key_value_heads"] = HEADS
    if "qk_rope_head_dim" in settings:
        shrunk |= {"num_key_value_heads": HEADS, "head_dim": 8, "qk_head_dim": 16}
    if "expand" in settings and "num_heads" in settings:
        shrunk["num_heads"] = settings["expand"] * HEADS
    if "is_decoder" in settings:
        shrunk["is_decoder"] = True
    if type(patch := settings.get("patch_size")) is int and type(settings.get("image_size")) is int:
        shrunk["image_size"] = 4 * patch
    for start, own in _OWN.items():
        if re.match(start, settings.get("model_type") or ""):
            shrunk |= {name: value for name, value in own.items() if name in settings}
    _share_rope(shrunk)
    return shrunk


def _size(name: str, value: Any, tokens: dict[int, int]) -> Any:
    if value is None and re.fullmatch(_UNSET, name):
        value = 1
    if type(value) is not int or value <= 0:
        return value
    if re.search(r"token_(id|index)s?$", name):
        return value if value < 3 else tokens.setdefault(value, VOCAB - 1 - len(tokens))
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)


def _varied_layers(patterns: list[list[Any]], count: int) -> list[int]:
    """Pick a few layers, among them the last and one of each kind."""
    kinds = {str([pattern[i] for pattern in patterns]): i for i in reversed(range(count))}
    picked = list(dict.fromkeys([count - 1, *sorted(kinds.values()), *range(count)]))
    return sorted(picked[:LAYERS]) if count else []


def _share_rope(settings: dict[str, Any]) -> None:
    """Multimodal RoPE shares a head's pairs among three planes, by sizes that are its own."""
    rope = settings.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope:
        pairs = math.floor(HIDDEN // HEADS * (rope.get("partial_rotary_factor") or 1)) // 2
        if re.search("vl|cosmos|qwen4|glm4v|glm_|qwen3_5|omni|ocr", settings.get("model_type", "")):
            rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]
