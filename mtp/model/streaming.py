"""Loading a checkpoint one matrix at a time, so that they never all exist as floats."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mtp.checkpoint.files import Checkpoint
from mtp.model.failures import explained, refuse_missing
from mtp.model.linear import QuantizedLinear
from mtp.model.saving import refuse_saving
from mtp_kernels.compact import CompactTensor, HalfTensor

_GENERATION_FILE = "generation_config.json"


class Slot(NamedTuple):
    """A layer that can hold a compact matrix."""

    path: str
    shape: tuple[int, ...]
    is_vocabulary: bool  # the embeddings or the output layer


def find_slots(empty: PreTrainedModel, names: list[str]) -> dict[str, Slot | None]:
    """Place the stored tensors that the model takes. None marks one that no such layer holds."""
    transforms = get_model_conversion_mapping(empty)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    state, prefix = empty.state_dict(), empty.base_model_prefix
    ends = empty.get_input_embeddings(), empty.get_output_embeddings()
    layers = {
        f"{path}.weight": Slot(path, tuple(layer.weight.shape), layer in ends)
        for path, layer in empty.named_modules()
        if type(layer) is nn.Linear or (layer is ends[0] and isinstance(layer, nn.Embedding))
    }
    slots = {}
    for name in names:
        key, converter = rename_source_key(name, renamings, converters, prefix, state)
        if key not in state and name in state:
            key, converter = name, None
        if key in state:
            slots[name] = layers.get(key) if converter is None else None
    return slots


def release_freed_memory() -> None:
    """glibc keeps the holes between the matrices, which can add up to their size as floats."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def kept_in_half(matrix: Tensor, dtype: torch.dtype, device: torch.device) -> HalfTensor | None:
    """The CPU's kernels get fp32's results from 16 bits."""
    is_half = matrix.dtype in (torch.float16, torch.bfloat16)
    is_wide_cpu = (device.type, dtype) == ("cpu", torch.float32)
    return HalfTensor(matrix.clone()) if is_half and is_wide_cpu else None


def assemble(
    empty: PreTrainedModel,
    checkpoint: Checkpoint,
    slots: Mapping[str, Slot | None],
    matrices: Mapping[str, CompactTensor],
    device: torch.device,
) -> PreTrainedModel:
    """Return a model like `empty` that holds `matrices`. transformers loads the other tensors."""
    state = checkpoint.read_all([name for name in slots if name not in matrices])
    for name, matrix in matrices.items():  # These take no memory.
        state[name] = torch.zeros((), dtype=empty.dtype).expand(matrix.shape)
    config = empty.config
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    with explained(checkpoint.source, "a causal language model"):
        loaded: Any = type(empty).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=empty.dtype,
            generation_config=_generation_config(checkpoint),
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    refuse_missing(checkpoint.source, loaded[1]["missing_keys"])
    _install(model, {slot.path: matrices[n] for n, slot in slots.items() if slot and n in matrices})
    model.name_or_path = model.config.name_or_path = checkpoint.model
    refuse_saving(model)
    return nn.Module.to(model, device)


def _generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    if not checkpoint.folder.has(_GENERATION_FILE):
        return GenerationConfig.from_model_config(checkpoint.config.copy())
    return GenerationConfig.from_pretrained(checkpoint.folder.fetch(_GENERATION_FILE).parent)


def _install(model: PreTrainedModel, matrices: Mapping[str, CompactTensor]) -> None:
    """Replace the placeholders. Tied layers stay tied, unless each has a matrix of its own."""
    layers = {p: m for p, m in model.named_modules() if isinstance(m, nn.Linear | nn.Embedding)}
    shared = {layers[path].weight: nn.Parameter(matrix, False) for path, matrix in matrices.items()}
    for path, layer in layers.items():
        weight: Any = shared.get(layer.weight)
        if weight is None:
            continue
        if path in matrices and not _is_same(matrices[path], weight):
            weight = nn.Parameter(matrices[path], False)
        if type(layer) is nn.Linear:
            model.set_submodule(path, QuantizedLinear(weight, layer.bias))
        else:
            layer.weight = weight


def _is_same(first: CompactTensor, second: CompactTensor) -> bool:
    if first.contents is second.contents:
        return True
    return repr(first) == repr(second) and torch.equal(first.contents, second.contents)
