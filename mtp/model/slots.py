"""Where a checkpoint's tensors go in its model, and which places can hold a compact matrix."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mtp.model.experts import can_be_quantized

# What one expert's matrices are stored as. The numbers are Mixtral's.
_STACKS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ONE_EXPERT = re.compile(r"\.experts\.(\d{1,9})\.(gate_proj|up_proj|down_proj|w[123])\.weight$")


class Slot(NamedTuple):
    """A layer that can hold a compact matrix, or a part of routed experts."""

    path: str
    shape: tuple[int, ...]  # as it is stored
    is_vocabulary: bool = False  # the embeddings or the output layer
    stack: str = ""  # which matrix of `QuantizedExperts` it is, or is a part of
    expert: int = 0  # the first that it holds


def model_keys(model: PreTrainedModel, names: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """Give each tensor that the model takes its `state_dict` key, and say if it is converted."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    state, prefix, keys = model.state_dict(), model.base_model_prefix, {}
    for name in names:
        key, converter = rename_source_key(name, renamings, converters, prefix, state)
        if key in state:
            keys[name] = key, converter is not None
        elif name in state:
            keys[name] = name, False
    return keys


def find_slots(empty: PreTrainedModel, names: list[str]) -> dict[str, Slot | None]:
    """Place the stored tensors that the model takes. None marks one that no such layer holds."""
    ends, modules = (empty.get_input_embeddings(), empty.get_output_embeddings()), {}
    for path, module in empty.named_modules():
        is_table = module is ends[0] and isinstance(module, nn.Embedding)
        if type(module) is nn.Linear or is_table or can_be_quantized(module):
            modules[path] = module

    def slot(name: str, key: str, is_converted: bool) -> Slot | None:
        path, _, own = key.rpartition(".")
        module: Any = modules.get(path)
        if isinstance(module, nn.Linear | nn.Embedding):
            is_matrix = own == "weight" and not is_converted
            return Slot(path, tuple(module.weight.shape), module in ends) if is_matrix else None
        if module is not None and not is_converted:
            return Slot(path, tuple(getattr(module, own).shape), stack=own)
        if module is None or not (found := _ONE_EXPERT.search(name)):
            return None
        stack, (_, hidden, inner) = _STACKS.get(found[2], found[2]), module.down_proj.shape
        shape = (hidden, inner) if stack == "down_proj" else (inner, hidden)
        return Slot(path, shape, stack=stack, expert=int(found[1]))

    return {name: slot(name, *key) for name, key in model_keys(empty, names).items()}
