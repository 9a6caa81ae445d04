"""A transformers config from a GGUF's metadata and its table of tensors."""

from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from mtp.model.gguf.architectures import EMBEDDINGS, OUTPUT, Architecture, architecture_of
from mtp.model.gguf.file import GgufFile
from mtp.model.gguf.rope import rope_parameters
from mtp.model.gguf.vocabulary import Vocabulary

_LARGEST_SIZE = 1 << 28  # Products of larger ones overflow in torch, even on the meta device.


def read_config(file: GgufFile, name: str) -> PreTrainedConfig:
    architecture = architecture_of(file)
    options = _sizes(file)
    if not file.get(".attention.causal", bool, True):
        raise file.unsupported("its attention isn't causal, so it can't generate text")
    options |= {
        "rms_norm_eps": file.get(".attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_parameters(
            file, options["head_dim"], options["max_position_embeddings"]
        ),
        "tie_word_embeddings": OUTPUT not in file.tensors,
        **{option: bias in file.tensors for option, bias in architecture.biases.items()},
        **_attention_type(file, architecture, options["num_hidden_layers"]),
        **_token_ids(file, options["vocab_size"]),
    }
    try:
        config: PreTrainedConfig = AutoConfig.for_model(**options, name_or_path=name)
    except (ValueError, StrictDataclassError) as error:
        reason = " ".join(str(error).split())
        raise file.invalid(f"transformers refuses its settings ({reason})") from error
    return config


def _sizes(file: GgufFile) -> dict[str, Any]:
    def size(key: str, default: int | None = None) -> int:
        if not 0 < (value := file.get(key, int, default)) < _LARGEST_SIZE:
            raise file.invalid(f"its {key[1:]} is {value}")
        return value

    if EMBEDDINGS not in file.tensors:
        raise file.invalid(f"tensor {EMBEDDINGS} is missing")
    layers = size(".block_count") - file.get(".nextn_predict_layers", int, 0)
    if not 0 < layers < len(file.tensors):
        raise file.invalid(f"it counts {layers} layers, and has {len(file.tensors)} tensors")
    hidden, heads = size(".embedding_length"), size(".attention.head_count")
    kv_heads = size(".attention.head_count_kv", heads)
    head_dim = size(".attention.key_length", hidden // heads)
    if heads % kv_heads or head_dim % 2 or heads * head_dim > _LARGEST_SIZE:
        raise file.invalid(f"it has {heads} query heads and {kv_heads} key heads of {head_dim}")
    return {
        "vocab_size": file.tensors[EMBEDDINGS].shape[0],
        "hidden_size": hidden,
        "intermediate_size": size(".feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": size(".context_length"),
    }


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


def _token_ids(file: GgufFile, rows: int) -> dict[str, Any]:
    vocabulary = Vocabulary(file)
    if len(vocabulary.tokens) > rows:
        raise file.invalid(f"it has {len(vocabulary.tokens)} tokens, and embeddings for {rows}")
    ends = vocabulary.end_ids()
    return {
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": vocabulary.id_of("padding"),
    }
