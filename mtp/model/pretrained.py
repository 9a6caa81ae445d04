"""A checkpoint's model and tokenizer, as transformers loads them."""

import warnings
from functools import partial
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from mtp.checkpoint.files import Checkpoint
from mtp.model.failures import explained, refuse_missing, require
from mtp.model.placement import device_map_options, move_model
from mtp.model.spec import ModelSpec, hub_arguments


def load_pretrained(
    checkpoint: Checkpoint, spec: ModelSpec, device: torch.device
) -> PreTrainedModel:
    dtype = spec.dtype or (torch.float32 if device.type == "cpu" else None)
    auto = AutoModelForMultimodalLM if spec.multimodal else AutoModelForCausalLM
    options: dict[str, Any] = {}
    if spec.load_in_4bit:
        require("--load-in-4bit", "bitsandbytes", "bitsandbytes", "accelerate")
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype or stored_dtype(checkpoint),
        )
    if spec.device_map is not None:
        skeleton = checkpoint, dtype or stored_dtype(checkpoint), spec.trust_remote_code, auto
        options |= device_map_options(spec.device_map, partial(empty_model, *skeleton))
    elif options or "quantization_config" in checkpoint.config:
        options["device_map"] = {"": device}  # Quantised weights can't be moved afterwards.
    with explained(checkpoint.source, "a causal language model"):
        loaded: Any = auto.from_pretrained(
            checkpoint.model,
            dtype=dtype or "auto",
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            **hub_arguments(checkpoint),
            **options,
        )
    model: PreTrainedModel = loaded[0]
    refuse_missing(checkpoint.source, loaded[1]["missing_keys"])
    if not options:
        move_model(model, device)
    _keep_odd_layers_unpacked(model)
    if spec.load_in_4bit:
        _warn_of_whole_experts(model)
    return model


def empty_model(
    checkpoint: Checkpoint, dtype: torch.dtype, trust: bool, auto: Any = AutoModelForCausalLM
) -> PreTrainedModel:
    """Build the model on the meta device, from its config alone."""
    with explained(checkpoint.source, "a causal language model"), torch.device("meta"):
        config = AutoConfig.from_pretrained(
            checkpoint.model, trust_remote_code=trust, **hub_arguments(checkpoint)
        )
        model: PreTrainedModel = auto.from_config(config, dtype=dtype, trust_remote_code=trust)
    return model


def pretrained_tokenizer(checkpoint: Checkpoint, trust: bool) -> PreTrainedTokenizerBase:
    name = checkpoint.model
    with explained(name, "a tokenizer"):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust, **hub_arguments(checkpoint)
        )
    # Without its files, transformers may build a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"{name} has no tokenizer; copy the model's tokenizer files there")
    return tokenizer


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    name = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"
    if not isinstance(dtype := getattr(torch, str(name), None), torch.dtype):
        raise ValueError(f"{checkpoint.source} has the unknown dtype {name!r}; correct config.json")
    return dtype


def _keep_odd_layers_unpacked(base: PreTrainedModel) -> None:
    """With AVX512-BF16, bitsandbytes repacks its 4-bit layers, and fails on one of other sizes."""
    layers: list[Any] = [m for m in base.modules() if hasattr(m, "support_avx512bf16_for_cpu")]
    for layer in layers:
        if layer.out_features % 32 or layer.in_features % layer.weight.blocksize:
            layer.support_avx512bf16_for_cpu = False


def _warn_of_whole_experts(base: PreTrainedModel) -> None:
    """bitsandbytes replaces linear layers, and most experts are slices of one parameter."""
    named = base.named_parameters()
    if size := sum(p.nbytes for name, p in named if p.ndim == 3 and "expert" in name):
        warnings.warn(
            f"--load-in-4bit leaves this model's experts as they are: {size / 1e9:.2g} GB. "
            "To save memory, load a checkpoint that is already quantised, or use --device-map.",
            stacklevel=1,
        )
