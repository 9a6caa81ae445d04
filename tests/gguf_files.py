"""Tiny GGUF files, written from transformers models as llama.cpp's converter lays them out."""

import copy
import functools
import json
import re
import zlib

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "ernie4_5"]
_GRANITE = {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "attention_bias": True}
_GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 1.5}
_ROUTED = {"num_local_experts": 5, "num_experts_per_tok": 3}
_SPARSE = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
_QWEN = _SPARSE | {"num_experts": 5}
_SHARED = {"shared_expert_intermediate_size": 64}
_PARTIAL = {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.75}}
_HYBRID = _PARTIAL | {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
_ERNIE = {"moe_num_experts": 5, "moe_k": 3, "moe_num_shared_experts": 3}
_GLM = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
_GLM |= {"routed_scaling_factor": 1.5, "use_qk_norm": True, "attention_bias": True}
# Further model types' architectures, and settings that are none of transformers' defaults.
NEWER_FAMILIES = {
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _ROUTED),
    "mixtral": ("llama", _ROUTED),
    "qwen3_moe": ("qwen3moe", _QWEN),
    "ernie4_5_moe": ("ernie4_5-moe", _ERNIE | {"moe_intermediate_size": 32}),
    "glm4_moe": ("glm4moe", _SPARSE | _PARTIAL | _GLM | {"norm_topk_prob": False}),
    "qwen3_next": ("qwen3next", _HYBRID | _QWEN | _SHARED),
    "qwen3_5_text": ("qwen35", _HYBRID),
    "qwen3_5_moe_text": ("qwen35moe", _HYBRID | _QWEN | _SHARED),
}
_ARCHITECTURES = {"mistral": "llama"} | {name: own[0] for name, own in NEWER_FAMILIES.items()}
_QWEN_HEAD = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_QWEN_HEAD["norm"] = "shared_head.norm"
_OPTIONS = {
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "interleave_moe_layer_step": "moe_layer_interval",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
EXACT_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
K_SIZES = {"hidden_size": 256, "intermediate_size": 256}  # A K-quant's block is 256 weights.
# For the types that `gguf` can't write: where a block's fp16 scales lie, and their size.
_SCALES = {
    "Q2_K": {80: 0.004, 82: 0.006},
    "Q3_K": {108: 0.0012},
    "Q4_K": {0: 0.0002, 2: 0.0015},
    "Q5_K": {0: 0.0001, 2: 0.0015},
    "Q6_K": {208: 0.00004},
    "IQ4_NL": {0: 0.001},
    "IQ4_XS": {0: 0.00004},
}


def tiny_model(family="llama", seed=0, **settings):
    """Return an fp32 model in which every gain and bias matters, for `tiny.byte_tokenizer`."""
    torch.manual_seed(seed)
    options = tiny.SHAPE | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    options |= {"tie_word_embeddings": False, "initializer_range": 0.06}
    options |= copy.deepcopy(NEWER_FAMILIES.get(family, (None, {}))[1]) | settings
    options.setdefault("head_dim", options["hidden_size"] // options["num_attention_heads"])
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options)).eval()
    for name, parameter in model.state_dict().items():
        if parameter.ndim == 1 or name.endswith("bias"):
            parameter.normal_(0 if name.endswith(("bias", "A_log")) else 1, 0.2)
    return model


def write_gguf(
    path,
    model=None,
    types="Q8_0",
    *,
    tokenizer=None,
    metadata=(),
    tensors=(),
    parts=1,
    head=(),
    only_head=False,
    merged=False,
):
    """Write `model`, and return a copy that has the file's values, dequantised by `gguf`.

    `types` is the matrices' type, a list of types to take in turn, or a function of a tensor's
    name. K-quants and IQ types are random, whatever the model's weights. `metadata` and `tensors`
    (fp32 arrays) override the file's, and None removes one. With several `parts`, `a.gguf` becomes
    `a-00001-of-0000N.gguf` and so on. `head` has tensors under a checkpoint's names. If `merged`,
    matrices that read the same input are joined wherever the converter can do so.
    """
    model = tiny_model() if model is None else copy.deepcopy(model).float()
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    sources = {name: tensor.data for name, tensor in model.named_parameters()}
    sources |= {name: tensor for name, tensor in model.named_buffers() if name.endswith("bias")}
    if only_head:
        sources = {name: tensor for name, tensor in sources.items() if ".layers." not in name}
    sources |= _as_a_layer(dict(head), config.num_hidden_layers)
    stored, turns = {}, [types] if isinstance(types, str) else types
    for name, tensor in sources.items():
        places = torch.arange(tensor.numel()).view(tensor.shape)
        for own, index in _laid_out(name, places, config, architecture).items():
            values, kind = tensor.flatten()[index], "F32"
            if index.ndim > 1 and not re.search("gate_inp|conv1d|bias", own):
                matrices = sum(data.ndim > 1 for data, _ in stored.values())
                kind = types(own) if callable(types) else turns[matrices % len(turns)]
            data = encode(values.numpy(), kind, seed=zlib.crc32(own.encode()))
            tensor.view(-1)[index] = decode(data, kind)
            if own.endswith("ssm_a"):
                data = -np.exp(data)
            elif hasattr(config, "linear_num_key_heads") and re.search(r"(?<!ssm_)norm\.", own):
                data = data + 1
            stored[own] = data, kind
    if merged:
        _merge(stored, architecture)
    if config.rope_parameters["rope_type"] == "llama3":
        steps = torch.arange(0, config.head_dim, 2) / config.head_dim
        plain = 1 / config.rope_parameters["rope_theta"] ** steps
        stored["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), "F32"
    stored |= {name: (data, "F32") for name, data in dict(tensors).items()}
    stored = {name: entry for name, entry in stored.items() if entry[0] is not None}

    keys = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    if head:
        keys[f"{architecture}.block_count"] += 1
        keys[f"{architecture}.nextn_predict_layers"] = 1
    keys |= tokenizer_metadata(tokenizer or tiny.byte_tokenizer(), config.vocab_size)
    keys |= dict(metadata)
    writer = gguf.GGUFWriter(
        path,
        keys.pop("general.architecture", architecture),
        split_max_tensors=-(-len(stored) // parts) if parts > 1 else 0,
    )
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in stored.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    path.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def _as_a_layer(head, number):
    """Name a head's tensors as one more layer's, with its experts stacked."""
    layer, named, experts = f"model.layers.{number}.", {}, {}
    for name, tensor in head.items():
        module = name.removeprefix("mtp.").removesuffix(".weight")
        name = f"{layer}{_QWEN_HEAD[module]}.weight" if module in _QWEN_HEAD else name
        name = name.replace("mtp.layers.0.", layer)
        if found := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)\.weight", name):
            experts.setdefault(f"{found[1]}.{found[3]}", {})[int(found[2])] = tensor
        else:
            named[name] = tensor.clone()
    return named | {n: torch.stack([t[e] for e in range(len(t))]) for n, t in experts.items()}


def _laid_out(name, places, config, architecture):
    """Return the file's tensors for a parameter, each as the places that its values come from."""
    block = "blk.{}.".format(*re.findall(r"\d+", name)) if ".layers." in name else ""
    module = re.sub(r"\.(weight|bias)$", "", name).rpartition(".")[2]
    if ".experts." in name:
        parts = module.removesuffix("_proj").split("_")
        halves = zip(parts, places.chunk(len(parts), 1), strict=True)
        return {f"{block}ffn_{part}_exps.weight": half for part, half in halves}
    if module == "in_proj_qkvz":
        heads, keys = (
            places.unflatten(0, (config.linear_num_key_heads, -1)),
            config.linear_key_head_dim,
        )
        values = heads.shape[1] // 2 - keys
        *qkv, z = (part.flatten(0, 1) for part in heads.split([keys, keys, values, values], 1))
        return {f"{block}attn_qkv.weight": torch.cat(qkv), f"{block}attn_gate.weight": z}
    if module in ("conv1d", "shared_expert_gate"):
        places = places.squeeze()
    if architecture in ("llama", "granite", "granitemoe") and module in ("q_proj", "k_proj"):
        places = places.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if architecture.startswith("qwen35") and ".linear_attn." in name and module != "norm":
        axis, count = int(module == "out_proj"), config.linear_num_value_heads
        size = 1 if places.shape[axis] == count else config.linear_value_head_dim
        rest, values = places.tensor_split([-count * size], axis)
        heads, step = values.split(size, axis), count // config.linear_num_key_heads
        places = torch.cat([rest, *(h for first in range(step) for h in heads[first::step])], axis)
    return {_name(name, module, block, config): places}


def _name(name, module, block, config):
    """Ask the gguf package, as the converter does."""
    special = {"dt_bias": "ssm_dt.bias", "e_score_correction_bias": "exp_probs_b.bias"}
    if module in special:
        return block + special[module]
    name = name.replace("block_sparse_moe.router", "mlp.gate")
    kinds = {"qwen3_next": "QWEN3NEXT", "glm4_moe": "GLM4_MOE", "ernie4_5_moe": "ERNIE4_5_MOE"}
    kinds |= {"qwen3_5_text": "QWEN35", "qwen3_5_moe_text": "QWEN35MOE"}
    tried = kinds.get(config.model_type, "QWEN3"), "GLM4_MOE"
    maps = (_name_map(kind, config.num_hidden_layers + 1) for kind in tried)
    return next(filter(None, (names.get_name(name, (".weight", ".bias")) for names in maps)))


@functools.cache
def _name_map(kind, layers):
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind], layers)


def _merge(stored, architecture):
    for whole, parts in list(_MERGES.items())[0 if architecture == "qwen35" else 2 :]:
        for first in [name for name in stored if f".{parts[0]}." in name]:
            datas, kinds = zip(
                *(stored.pop(first.replace(parts[0], p)) for p in parts), strict=True
            )
            joined = np.concatenate(datas, int(datas[0].ndim == 3))
            stored[first.replace(parts[0], whole)] = joined, kinds[0]


def encode(values, kind, seed=0):
    number = gguf.GGMLQuantizationType[kind]
    if kind not in _SCALES:
        return gguf.quantize(values, number)
    rng, (block, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[number]
    inputs = values.shape[-1]
    assert inputs % block == 0, f"{kind} needs rows of a multiple of {block}: see K_SIZES"
    blocks = rng.integers(0, 256, (values.size // block, size), dtype=np.uint8)
    for at, scale in _SCALES[kind].items():
        scales = scale * rng.uniform(0.5, 1.5, (len(blocks), 1))
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def decode(data, kind):
    return torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))


def _settings(config):
    rope, window = config.rope_parameters, getattr(config, "sliding_window", None)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": window,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    keys |= {
        key: getattr(config, option) for key, option in _OPTIONS.items() if hasattr(config, option)
    }
    keys["expert_count"] = getattr(
        config, "num_experts", getattr(config, "num_local_experts", None)
    )
    if "partial_rotary_factor" in rope:
        keys["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
    if hasattr(config, "moe_layer_start_index"):
        keys["leading_dense_block_count"] = config.moe_layer_start_index
    if hasattr(config, "linear_num_key_heads"):
        keys["rope.dimension_sections"] = [*rope.get("mrope_section", [11, 11, 10]), 0]
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    if config.model_type != "glm4_moe":
        keys["expert_weights_norm"] = None
    if window and (layers := getattr(config, "layer_types", None)):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in layers]
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_attn_factor": rope.get("attention_factor"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_beta_slow": rope.get("beta_slow"),
            "rope.scaling.yarn_truncate": rope.get("truncate"),
        }
    return keys


def tokenizer_metadata(tokenizer, size, rule="gpt-2"):
    """Describe a byte-level tokenizer, padded to `size` tokens."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.UNUSED] * (size - len(tokens))
    for number, added in tokenizer.added_tokens_decoder.items():
        kinds[number] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": rule,
        "tokenizer.ggml.tokens": tokens + [f"[PAD{n}]" for n in range(len(tokens), size)],
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges] or None,
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.padding_token_id": tokenizer.pad_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
