"""Tiny GGUF files, written from transformers models as llama.cpp's converter lays them out."""

import copy
import json
import zlib

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "ernie4_5"]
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
    options |= {"tie_word_embeddings": False, "initializer_range": 0.06} | settings
    options.setdefault("head_dim", options["hidden_size"] // options["num_attention_heads"])
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options)).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.2)
    return model


def write_gguf(path, model=None, types="Q8_0", *, tokenizer=None, metadata=(), tensors=(), parts=1):
    """Write `model`, and return a copy that has the file's values, dequantised by `gguf`.

    `types` is the matrices' type, a list of types to take in turn, or a function of a tensor's
    name. K-quants and IQ types are random, whatever the model's weights. `metadata` and `tensors`
    (fp32 arrays) override the file's, and None removes one. With several `parts`, `a.gguf` becomes
    `a-00001-of-0000N.gguf` and so on.
    """
    model = tiny_model() if model is None else copy.deepcopy(model).float()
    config = model.config
    architecture = "llama" if config.model_type == "mistral" else config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    stored, turns = {}, [types] if isinstance(types, str) else types
    for name, parameter in model.named_parameters():
        own, kind = names.get_name(name, (".weight", ".bias")), "F32"
        if parameter.ndim == 2:
            matrices = sum(data.ndim == 2 for data, _ in stored.values())
            kind = types(own) if callable(types) else turns[matrices % len(turns)]
        data = encode(parameter.detach().numpy(), kind, seed=zlib.crc32(own.encode()))
        parameter.data = decode(data, kind)
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        stored[own] = data, kind
    if config.rope_parameters["rope_type"] == "llama3":
        steps = torch.arange(0, config.head_dim, 2) / config.head_dim
        plain = 1 / config.rope_parameters["rope_theta"] ** steps
        stored["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), "F32"
    stored |= {name: (data, "F32") for name, data in dict(tensors).items()}
    stored = {name: entry for name, entry in stored.items() if entry[0] is not None}

    keys = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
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


def encode(values, kind, seed=0):
    number = gguf.GGMLQuantizationType[kind]
    if kind not in _SCALES:
        return gguf.quantize(values, number)
    rng, (block, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[number]
    rows, inputs = values.shape
    assert inputs % block == 0, f"{kind} needs rows of a multiple of {block}: see K_SIZES"
    blocks = rng.integers(0, 256, (rows * inputs // block, size), dtype=np.uint8)
    for at, scale in _SCALES[kind].items():
        scales = scale * rng.uniform(0.5, 1.5, (len(blocks), 1))
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def decode(data, kind):
    return torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))


def _settings(config):
    rope, window = config.rope_parameters, getattr(config, "sliding_window", None)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": window,
        "rope.freq_base": float(rope["rope_theta"]),
    }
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
