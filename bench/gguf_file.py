"""Writing a Llama model as a GGUF file, for a llama.cpp that is given token ids."""

import json

import gguf


def write_gguf(base, tokenizer, path, weight_type="F32"):
    """`weight_type` is F32, BF16, F16 or Q8_0."""
    config = base.config
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied lm_head is left out, as llama.cpp wants.
    tensors = [
        (names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
        for name, tensor in base.named_parameters()
    ]
    if (
        config.model_type != "llama"
        or not all(name for name, _ in tensors)
        or config.rope_parameters["rope_type"] != "default"
        or (vocabulary["decoder"] or {}).get("type") != "ByteLevel"
    ):
        raise ValueError(
            f"{path} doesn't exist, and this script writes only Llama models with plain RoPE, a "
            "byte-level tokenizer and no adapter; make it with llama.cpp's "
            f"convert_hf_to_gguf.py --outtype {weight_type.lower()}"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    writer = gguf.GGUFWriter(partial, "llama")
    share = "ALL" if weight_type == "F32" else "MOSTLY"
    writer.add_file_type(gguf.LlamaFileType[f"{share}_{weight_type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    _add_vocabulary(writer, vocabulary["model"]["merges"], tokenizer, config.vocab_size)
    for name, tensor in tensors:
        if ".attn_q." in name or ".attn_k." in name:  # llama.cpp's RoPE turns adjacent pairs.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        kind = _stored_type(tensor, gguf.GGMLQuantizationType[weight_type])
        values = gguf.quantize(tensor.detach().float().cpu().numpy(), kind)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def _stored_type(tensor, wanted):
    """Choose as llama.cpp's converter does."""
    if tensor.ndim == 1:
        return gguf.GGMLQuantizationType.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return gguf.GGMLQuantizationType.F16 if tensor.shape[-1] % block else wanted


def _add_shape(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_vocabulary(writer, merges, tokenizer, size):
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    special, kind = tokenizer.added_tokens_decoder, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")  # Never used, since prompts arrive as token ids.
    writer.add_token_list([known.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([kind.CONTROL if i in special else kind.NORMAL for i in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
