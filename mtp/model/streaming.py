"""Loading a checkpoint one matrix at a time, so that they never all exist as floats."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from mtp.checkpoint.files import Checkpoint
from mtp.model.experts import QuantizedExperts
from mtp.model.failures import explained, refuse_missing
from mtp.model.linear import QuantizedLinear
from mtp.model.saving import refuse_saving
from mtp.model.slots import Slot
from mtp_kernels.compact import CompactTensor, HalfTensor
from mtp_kernels.quantized import QuantizedTensor

_GENERATION_FILE = "generation_config.json"


class UnevenExpertsError(ValueError):
    """One layer's experts don't make whole stacks, each of one format."""


def release_freed_memory() -> None:
    """glibc keeps the holes between the matrices, which can add up to their size as floats."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def kept_in_half(matrix: Tensor, dtype: torch.dtype, device: torch.device) -> HalfTensor | None:
    """The CPU's kernels get fp32's results from 16 bits."""
    is_half = matrix.dtype in (torch.float16, torch.bfloat16)
    is_wide_cpu = (device.type, dtype) == ("cpu", torch.float32)
    return HalfTensor(matrix.flatten(0, -2).clone()) if is_half and is_wide_cpu else None


def assemble(
    empty: PreTrainedModel,
    checkpoint: Checkpoint,
    slots: Mapping[str, Slot | None],
    matrices: dict[str, CompactTensor],
    device: torch.device,
) -> PreTrainedModel:
    """Return a model like `empty` that takes `matrices`. transformers loads the other tensors."""
    state = checkpoint.read_all([name for name in slots if name not in matrices])
    experts = _stack_experts(empty, checkpoint.source, slots, matrices)
    shapes = {name: matrix.shape for name, matrix in matrices.items()}
    for path in experts:
        shapes |= {key: p.shape for key, p in empty.get_submodule(path).named_parameters(path)}
    for name, shape in shapes.items():  # These take no memory.
        state[name] = torch.zeros((), dtype=empty.dtype).expand(shape)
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
    for path, module in experts.items():
        model.set_submodule(path, module)
    model.name_or_path = model.config.name_or_path = checkpoint.model
    refuse_saving(model)
    return nn.Module.to(model, device)


def _stack_experts(
    empty: PreTrainedModel,
    source: str,
    slots: Mapping[str, Slot | None],
    matrices: dict[str, CompactTensor],
) -> dict[str, QuantizedExperts]:
    """Move the experts out of `matrices`, a layer at a time so that few are held twice."""
    layers: dict[str, dict[str, dict[int, str]]] = {}
    for name, slot in slots.items():
        if slot and slot.stack and name in matrices:
            layers.setdefault(slot.path, {}).setdefault(slot.stack, {})[slot.expert] = name
    modules = {}
    for path, stacks in layers.items():
        own: Any = empty.get_submodule(path)
        count, hidden, inner = own.down_proj.shape
        rows = {"gate_proj": inner, "up_proj": inner, "down_proj": hidden}
        rows = (
            {"gate_up_proj": 2 * inner, "down_proj": hidden} if "gate_up_proj" in stacks else rows
        )
        whole = []
        for stack, each in rows.items():
            names = stacks.get(stack, {})
            parts = [matrices.pop(names[expert]) for expert in sorted(names)]
            is_whole = sum(map(len, parts)) == count * each and max(names) < count
            if not is_whole or len({*map(repr, parts)}) > 1:
                raise UnevenExpertsError(
                    f"{source}: {path} should have one {stack} of the config's shape for each of "
                    f"{count} experts, and doesn't; download or export the checkpoint again"
                )
            whole.append(_joined(parts))
        modules[path] = QuantizedExperts(count, tuple(whole[:-1]), whole[-1])
        release_freed_memory()
    return modules


def _joined(parts: list[CompactTensor]) -> CompactTensor:
    """Each part is whole panels."""
    first = parts[0]
    if len(parts) == 1:
        return first
    contents = torch.cat([part.contents for part in parts])
    if isinstance(first, QuantizedTensor):
        return QuantizedTensor(contents, first.format, len(first) * len(parts), first.dtype)
    return HalfTensor(contents)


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
