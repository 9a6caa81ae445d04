"""Write a Q4_K_M file in a real model's shape, with random weights, for timing.

Its blocks go straight to the disk, so no model has to fit in memory. Its text is nonsense.
"""

import argparse
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

F32, Q4_K, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("F32", "Q4_K", "Q6_K"))

# Under the converter's keys. It drops ERNIE's head, and keeps Qwen's as one more block.
SHAPES = {
    "ernie-4.5-21b-a3b": {
        "architecture": "ernie4_5-moe",
        "layers": 28,
        "vocab_size": 103424,
        "context_length": 131072,
        "embedding_length": 2560,
        "feed_forward_length": 12288,
        "attention.head_count": 20,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
        "expert_count": 64,
        "expert_used_count": 6,
        "expert_feed_forward_length": 1536,
        "expert_shared_count": 2,
        "expert_shared_feed_forward_length": 3072,
        "leading_dense_block_count": 1,
        "interleave_moe_layer_step": 1,
    },
    "qwen3.5-4b": {
        "architecture": "qwen35",
        "layers": 32,
        "nextn_predict_layers": 1,
        "vocab_size": 248320,
        "context_length": 262144,
        "embedding_length": 2560,
        "feed_forward_length": 9216,
        "attention.head_count": 16,
        "attention.head_count_kv": 4,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
    },
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Random(NamedTuple):
    """A tensor's shape and values. Only F32 may have a mean."""

    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0


def gain(size):
    return Random((size,), 0.05, 1.0)


def reading(*shape):
    """A matrix whose outputs are as large as its inputs."""
    return Random(shape, shape[-1] ** -0.5)


def writing(*shape):
    """One that adds to the stream, gently: tokens stay distinct, and so choose other experts."""
    return Random(shape, 0.5 * shape[-1] ** -0.5)


def mlp(hidden, inner, suffix="", experts=()):
    return {
        f"ffn_down{suffix}.weight": writing(*experts, hidden, inner),
        f"ffn_gate{suffix}.weight": reading(*experts, inner, hidden),
        f"ffn_up{suffix}.weight": reading(*experts, inner, hidden),
    }


def attention(keys, is_gated=False):
    hidden, size = keys["embedding_length"], keys["attention.key_length"]
    queries, values = keys["attention.head_count"] * size, keys["attention.head_count_kv"] * size
    return {
        # Even attention would leave the context no say, and the text would soon repeat.
        "attn_q.weight": Random((queries * (1 + is_gated), hidden), 3 * hidden**-0.5),
        "attn_k.weight": reading(values, hidden),
        "attn_v.weight": reading(values, hidden),
        "attn_output.weight": writing(hidden, queries),
    }


def gated_delta(keys):
    """Its projections are apart, as in published files: ik_llama.cpp reads no merged ones."""
    hidden, values, heads = (
        keys["embedding_length"],
        keys["ssm.inner_size"],
        keys["ssm.time_step_rank"],
    )
    channels = 2 * keys["ssm.group_count"] * keys["ssm.state_size"] + values
    return {
        "attn_qkv.weight": reading(channels, hidden),
        "attn_gate.weight": reading(values, hidden),
        "ssm_alpha.weight": reading(heads, hidden),
        "ssm_beta.weight": reading(heads, hidden),
        "ssm_conv1d.weight": reading(channels, keys["ssm.conv_kernel"]),
        "ssm_a": Random((heads,), 0.02, -0.2),
        "ssm_dt.bias": Random((heads,), 0.5),
        "ssm_norm.weight": gain(values // heads),
        "ssm_out.weight": writing(hidden, values),
    }


def ernie_block(keys, number):
    hidden, count = keys["embedding_length"], keys["expert_count"]
    block = {"attn_norm.weight": gain(hidden), "ffn_norm.weight": gain(hidden), **attention(keys)}
    if number < keys["leading_dense_block_count"]:
        return block | mlp(hidden, keys["feed_forward_length"])
    return block | {
        "ffn_gate_inp.weight": reading(count, hidden),
        "exp_probs_b.bias": Random((count,), 0.001),
        **mlp(hidden, keys["expert_feed_forward_length"], "_exps", (count,)),
        **mlp(hidden, keys["expert_shared_feed_forward_length"], "_shexp"),
    }


def qwen_block(keys, number):
    hidden = keys["embedding_length"]
    block = {f"{name}_norm.weight": gain(hidden) for name in ("attn", "post_attention")}
    block |= mlp(hidden, keys["feed_forward_length"])
    if number >= keys["layers"]:
        block["nextn.eh_proj.weight"] = reading(hidden, 2 * hidden)
        block |= {f"nextn.{name}norm.weight": gain(hidden) for name in ("e", "h")}
        block["nextn.shared_head_norm.weight"] = last_gain(hidden)
    elif (number + 1) % keys["full_attention_interval"]:
        return block | gated_delta(keys)
    norms = {f"attn_{name}_norm.weight": gain(keys["attention.key_length"]) for name in "qk"}
    return block | attention(keys, is_gated=True) | norms


def last_gain(hidden):
    """Its signs vary, or else tied embeddings would make every token predict itself."""
    return Random((hidden,), 2.5 * hidden**-0.5)


def tensors_of(keys):
    hidden = keys["embedding_length"]
    block_of = {"ernie4_5-moe": ernie_block, "qwen35": qwen_block}[keys["architecture"]]
    tensors = {
        "output_norm.weight": last_gain(hidden),
        "token_embd.weight": Random((keys["vocab_size"], hidden), 1.0),
    }
    for number in range(keys["block_count"]):
        block = block_of(keys, number)
        tensors |= {f"blk.{number}.{name}": block[name] for name in sorted(block)}
    return tensors


def type_of(name, tensor, blocks):
    """Choose as llama-quantize does for Q4_K_M, where every block has one matrix of values."""
    if len(tensor.shape) == 1 or "ffn_gate_inp" in name or "ssm_conv1d" in name:
        return F32
    if name == "token_embd.weight":  # It is the output matrix too.
        return Q6_K
    _, number, module = name.split(".")[:3]
    place = int(number) - blocks // 8
    has_more_bits = place < 0 or int(number) >= 7 * blocks // 8 or place % 3 == 2
    is_sensitive = module.startswith(("ffn_down", "attn_v", "attn_qkv"))
    return Q6_K if has_more_bits and is_sensitive else Q4_K


def contents(tensor, kind, rng):
    if kind == F32:
        return rng.normal(tensor.mean, tensor.deviation, tensor.shape).astype(np.float32)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    count = math.prod(tensor.shape) // block
    halves = rng.bit_generator.random_raw(-(-count * size // 8)).view(np.float16)
    halves = halves[: count * size // 2].reshape(count, -1)
    # With random integers and a scale of 1, the weights' deviations would be 258 and 1,366.
    if kind == Q4_K:
        halves[:, :2] = np.float16([1, 7.5]) * np.float16(tensor.deviation / 258)  # The mean is 0.
    else:
        halves[:, -1] = tensor.deviation / 1366
    return halves.view(np.uint8)


def add_tokenizer(writer, size):
    """Byte-level BPE whose tokens are all the short runs of letters."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    bytes_ = [chr(code) for code in (*shown, *range(256, 512 - len(shown)))]
    letters, special = "etaoinshrdlcumwfgypbvkjxqz", ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    runs = (
        first + "".join(rest)
        for length in itertools.count(1)
        for rest in itertools.product(letters, repeat=length)
        for first in "Ġ" + letters  # That stands for a space.
    )
    words = list(itertools.islice(runs, size - len(bytes_) - len(special)))
    kinds = [gguf.TokenType.NORMAL] * (size - len(special))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(bytes_ + words + special)
    writer.add_token_types(kinds + [gguf.TokenType.CONTROL] * len(special))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(size - 3)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def write_random_gguf(path, keys, seed=0):
    """`keys` is like one of `SHAPES`."""
    keys = keys | {"block_count": keys["layers"] + keys.get("nextn_predict_layers", 0)}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    writer = gguf.GGUFWriter(partial, keys["architecture"])
    writer.add_name("random weights")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in keys.items():
        if key not in ("architecture", "layers"):
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else kind
            writer.add_key_value(f"{writer.arch}.{key}", value, kind)
    add_tokenizer(writer, keys["vocab_size"])
    tensors, rng = tensors_of(keys), np.random.Generator(np.random.SFC64(seed))
    kinds = {name: type_of(name, tensor, keys["block_count"]) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        block, size = gguf.GGML_QUANT_SIZES[kinds[name]]
        nbytes = math.prod(tensor.shape) // block * size
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), nbytes, kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        writer.write_tensor_data(contents(tensor, kinds[name], rng))
    writer.close()
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a trial")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    keys = SHAPES[arguments.shape]
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error("--layers must be at least 1")
        keys = keys | {"layers": arguments.layers}
    write_random_gguf(arguments.file, keys, arguments.seed)
    print(f"{arguments.file}: {arguments.file.stat().st_size / 1e9:.2f} GB of random weights")


if __name__ == "__main__":
    main()
