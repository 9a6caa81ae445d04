"""The options of a transformers config, from a GGUF's metadata and its table of tensors."""

from typing import Any

from mtp.checkpoint.gguf.architectures import EMBEDDINGS, OUTPUT, Architecture, architecture_of
from mtp.checkpoint.gguf.file import LARGEST_SIZE, GgufFile
from mtp.checkpoint.gguf.rope import rope_parameters


def read_settings(file: GgufFile) -> dict[str, Any]:
    architecture = architecture_of(file)
    settings = _sizes(file)
    if not file.get(".attention.causal", bool, True):
        raise file.unsupported("its attention isn't causal, so it can't generate text")
    for key, values in architecture.fixed.items():
        if file.has(key) and (value := file.get(key, object)) not in values:
            raise file.unsupported(
                f"its {key[1:]} is {value}, which transformers' {architecture.model_type} can't do"
            )
    head_dim, context = settings["head_dim"], settings["max_position_embeddings"]
    settings |= {
        "rms_norm_eps": file.get(".attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_parameters(file, head_dim, context, architecture.has_partial_rope),
        "tie_word_embeddings": OUTPUT not in file.tensors,
        **{name: read(file) for name, read in architecture.options.items()},
        **_attention_type(file, architecture, settings["num_hidden_layers"]),
    }
    if architecture.has_experts:
        _check_routing(file, settings)
    keys, values = (settings.get(f"linear_num_{kind}_heads", 1) for kind in ("key", "value"))
    if values % keys:
        raise file.invalid(f"its recurrent layers have {keys} key heads and {values} value heads")
    return settings


def _sizes(file: GgufFile) -> dict[str, Any]:
    if EMBEDDINGS not in file.tensors:
        raise file.invalid(f"tensor {EMBEDDINGS} is missing")
    layers = file.base_layers
    if not (0 < layers < len(file.tensors) or file.has_head):
        raise file.invalid(f"it counts {layers} layers, and has {len(file.tensors)} tensors")
    hidden, heads = file.size(".embedding_length"), file.size(".attention.head_count")
    kv_heads = file.size(".attention.head_count_kv", heads)
    head_dim = file.size(".attention.key_length", hidden // heads)
    if heads % kv_heads or head_dim % 2 or heads * head_dim > LARGEST_SIZE:
        raise file.invalid(f"it has {heads} query heads and {kv_heads} key heads of {head_dim}")
    # A model that has experts in every layer needs no other width.
    expert_width = file.get(".expert_feed_forward_length", int, 0) or None
    return {
        "vocab_size": file.tensors[EMBEDDINGS].shape[0],
        "hidden_size": hidden,
        "intermediate_size": file.size(".feed_forward_length", expert_width),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": file.size(".context_length"),
    }


def _check_routing(file: GgufFile, settings: dict[str, Any]) -> None:
    count, top_k = file.size(".expert_count"), settings["num_experts_per_tok"]
    groups, top_groups = settings.get("n_group", 1), settings.get("topk_group", 1)
    if count % groups or top_groups > groups or top_k > count // groups * top_groups:
        among = f", in {top_groups} of {groups} groups" * ((groups, top_groups) != (1, 1))
        raise file.invalid(f"it chooses {top_k} of {count} experts{among}")


def _attention_type(file: GgufFile, architecture: Architecture, layers: int) -> dict[str, Any]:
    window, pattern = (
        file.get(".attention.sliding_window", int, 0),
        ".attention.sliding_window_pattern",
    )
    if not window:
        return {"model_type": architecture.model_type}
    slides = (
        file.array(pattern, int, file.get(".block_count", int))
        if file.has(pattern)
        else [1] * layers
    )
    if not architecture.windowed_type or not (all(slides) or architecture.has_layer_types):
        raise file.unsupported(
            f"transformers' {architecture.model_type} has no such sliding window"
        )
    options = {"model_type": architecture.windowed_type, "sliding_window": window}
    if architecture.has_layer_types:
        types = ["sliding_attention" if flag else "full_attention" for flag in slides[:layers]]
        options |= {"use_sliding_window": True, "layer_types": types}
    return options
