"""Building a transformers model around a GGUF's tensors."""

import re

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from mtp.model.gguf.architectures import ROPE_FACTORS, architecture_of, stored_name
from mtp.model.gguf.config import read_config
from mtp.model.gguf.file import GgufFile
from mtp.model.gguf.header import StoredTensor
from mtp.model.gguf.source import GgufSource
from mtp.model.gguf.tensors import check_types, read_tensor
from mtp.model.gguf.tokenizer import read_tokenizer
from mtp.model.linear import QuantizedLinear
from mtp_kernels.compact import CompactTensor


def gguf_tokenizer(found: GgufSource) -> PreTrainedTokenizerBase:
    return read_tokenizer(GgufFile(found.paths), found.name)


def load_gguf(
    found: GgufSource, dtype: torch.dtype, device: torch.device | str
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return the model, frozen and in eval mode, and its tokenizer. `dtype` is the activations'."""
    file, device = GgufFile(found.paths), torch.device(device)
    config = read_config(file, found.name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.config.architectures = [type(model).__name__]
    tensors = _match(model, file)
    tokenizer = read_tokenizer(file, found.name)
    check_types(tensors.values())
    permuted = architecture_of(file).permuted
    del file  # Its vocabulary is tens of megabytes of strings.

    for name, stored in tensors.items():
        owner, _, attribute = name.rpartition(".")
        head = config.head_dim if owner.endswith(permuted) else 0
        parameter = nn.Parameter(read_tensor(stored, dtype, device, head), requires_grad=False)
        setattr(model.get_submodule(owner), attribute, parameter)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and isinstance(module.weight, CompactTensor):
            model.set_submodule(name, QuantizedLinear(module.weight, module.bias))
    # Its frequencies are computed, not stored, and so are still on the meta device.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model.eval(), tokenizer


def _match(model: PreTrainedModel, file: GgufFile) -> dict[str, StoredTensor]:
    """Find each parameter's tensor, and leave none of the base's over."""
    matched, left = {}, dict(file.tensors)
    for name, parameter in model.named_parameters():
        if (stored := left.pop(stored_name(name), None)) is None:
            raise file.invalid(f"tensor {stored_name(name)} is missing")
        if stored.shape != parameter.shape:
            raise file.invalid(
                f"tensor {stored.name} is {list(stored.shape)}, and its metadata calls for "
                f"{list(parameter.shape)}"
            )
        matched[name] = stored
    mtp_blocks = range(model.config.num_hidden_layers, file.get(".block_count", int))
    for name in left:
        block = re.match(r"blk\.(\d+)\.", name)
        if name != ROPE_FACTORS and not (block and int(block[1]) in mtp_blocks):
            raise file.unsupported(f"{type(model).__name__} has no place for its tensor {name}")
    return matched
