"""Building a transformers model around a GGUF's tensors."""

import re

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from mtp.checkpoint.gguf.architectures import ROPE_FACTORS
from mtp.checkpoint.gguf.file import GgufFile
from mtp.checkpoint.gguf.finding import SOURCE_ATTRIBUTE
from mtp.checkpoint.gguf.header import StoredTensor
from mtp.checkpoint.gguf.parameters import Parameters, in_block
from mtp.checkpoint.gguf.source import GgufSource
from mtp.checkpoint.gguf.tensors import check_types, is_float
from mtp.errors import CheckpointError
from mtp.model.delta import SplitProjection, TiledLinear
from mtp.model.experts import QuantizedExperts
from mtp.model.gguf.config import build_config
from mtp.model.gguf.tokenizer import read_tokenizer
from mtp.model.linear import QuantizedLinear
from mtp_kernels.compact import CompactTensor
from mtp_kernels.formats import PANEL

_ALWAYS_FP32 = (".A_log", ".dt_bias", ".e_score_correction_bias")
_LONE_EXPERT = re.compile(r"blk\.\d+\.ffn_up\.\d+\.weight")


def gguf_tokenizer(found: GgufSource) -> PreTrainedTokenizerBase:
    return read_tokenizer(GgufFile(found.paths), found.name)


def load_gguf(
    found: GgufSource, dtype: torch.dtype, device: torch.device | str
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return the model, frozen and in eval mode, and its tokenizer. `dtype` is the activations'."""
    file, device = GgufFile(found.paths), torch.device(device)
    parameters = Parameters(file)
    _check_layout(file)
    config = build_config(file, parameters.settings, found.name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        _adapt_modules(model, parameters)
    model.config.architectures = [type(model).__name__]
    tensors = _match(model, file, parameters)
    tokenizer = read_tokenizer(file, found.name)
    check_types(tensors.values())
    del file  # Its vocabulary is tens of megabytes of strings.

    for name, stored in tensors.items():
        _fill(model, name, stored, parameters, device)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    is_tiled = parameters.architecture.tiles_value_heads
    for name, module in list(model.named_modules()):
        if is_tiled and name.endswith(".linear_attn.out_proj"):
            sizes = config.linear_num_key_heads, config.linear_value_head_dim
            model.set_submodule(name, _untiled(module, *sizes))
        elif isinstance(module, nn.Linear) and isinstance(module.weight, CompactTensor):
            model.set_submodule(name, QuantizedLinear(module.weight, module.bias))
    # Its frequencies are computed, not stored, and so are still on the meta device.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    setattr(model, SOURCE_ATTRIBUTE, found.pinned())
    return model.eval(), tokenizer


def _check_layout(file: GgufFile) -> None:
    if file.has_only_head:
        raise CheckpointError(
            f"{file.path} holds only an MTP head; give the model's own file, and this one as its "
            "head, with --head or mtp.load_head"
        )
    if any(map(_LONE_EXPERT.fullmatch, file.tensors)):
        raise file.invalid("it has a tensor for each expert, an old layout that llama.cpp dropped")


def _adapt_modules(model: PreTrainedModel, parameters: Parameters) -> None:
    """Give the empty model a parameter for each of the file's matrices."""
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            count, hidden, inner = module.down_proj.shape
            is_merged = parameters.stored_name(f"{name}.gate_up_proj") in parameters.tensors
            rows = [2 * inner] if is_merged else [inner, inner]
            gate_up = tuple(module.down_proj.new_empty(count * size, hidden) for size in rows)
            down = module.down_proj.flatten(0, 1)
            model.set_submodule(name, QuantizedExperts(count, gate_up, down))
        elif name.endswith(".in_proj_qkvz"):
            if parameters.stored_name(f"{name}.weight") in parameters.tensors:
                continue
            config, (rows, hidden) = model.config, module.weight.shape
            values = config.linear_num_value_heads * config.linear_value_head_dim
            qkv, z = (
                nn.Linear(hidden, size, bias=False, dtype=module.weight.dtype)
                for size in (rows - values, values)
            )
            model.set_submodule(name, SplitProjection(qkv, z, config.linear_num_key_heads))


def _match(
    model: PreTrainedModel, file: GgufFile, parameters: Parameters
) -> dict[str, StoredTensor]:
    """Find each parameter's tensor, and leave none of the base's over."""
    saved = model.state_dict().keys()
    buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in saved)
    matched, left = {}, dict(parameters.tensors)
    for name, empty in (*model.named_parameters(), *buffers):
        if (stored := left.pop(parameters.stored_name(name), None)) is None:
            raise file.invalid(f"tensor {parameters.stored_name(name)} is missing")
        shape, owner = empty.shape, model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, QuantizedExperts):
            shape = empty.unflatten(0, (owner.num_experts, -1)).shape
        # The converter drops some axes of length 1.
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            raise file.invalid(
                f"tensor {stored.name} is {list(stored.shape)}, and its metadata calls for "
                f"{list(shape)}"
            )
        if isinstance(owner, QuantizedExperts) and not is_float(stored):
            inner = owner.get_parameter("down_proj").shape[1]
            if inner % PANEL or model.config.hidden_size % PANEL:
                raise file.unsupported(
                    f"{stored.name} is quantised, in experts whose size isn't a multiple of {PANEL}"
                )
        matched[name] = stored
    mtp_blocks = range(file.base_layers, file.size(".block_count"))
    for name in left:
        if name != ROPE_FACTORS and in_block(name)[0] not in mtp_blocks:
            raise file.unsupported(f"{type(model).__name__} has no place for its tensor {name}")
    return matched


def _fill(
    model: nn.Module, name: str, stored: StoredTensor, parameters: Parameters, device: torch.device
) -> None:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    empty: Tensor = getattr(owner, attribute)
    if isinstance(owner, nn.Linear | nn.Embedding | QuantizedExperts) and empty.ndim == 2:
        tensor = parameters.matrix(stored.as_matrix(), empty.dtype, device)
    else:
        dtype = torch.float32 if name.endswith(_ALWAYS_FP32) else empty.dtype
        tensor = parameters.floats(stored).to(device, dtype).reshape(empty.shape)
    is_buffer = not isinstance(empty, nn.Parameter)
    setattr(owner, attribute, tensor if is_buffer else nn.Parameter(tensor, requires_grad=False))


def _untiled(linear: nn.Linear, key_heads: int, value_dim: int) -> nn.Linear:
    """A block of quantised columns may span heads, so there the inputs are reordered instead."""
    if isinstance(linear.weight, CompactTensor):
        return TiledLinear(linear.weight, key_heads, value_dim)
    heads = linear.weight.unflatten(1, (-1, key_heads, value_dim))
    linear.weight = nn.Parameter(heads.transpose(1, 2).flatten(1), requires_grad=False)
    return linear
