"""Folding a PEFT adapter into the weights of the model that it is loaded on."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# How far the logits may move, as a share of their norm.
_ROUNDING = 1e-3
_REMEDY = "use it unmerged, with `mtp generate`, `mtp chat` or mtp.enable"


@torch.no_grad()
def merge_adapter(base: PreTrainedModel, dtype: torch.dtype) -> None:
    """Turn an adapted fp32 model into a plain one with weights in `dtype`, or raise a ValueError.

    In bf16, rounding alone can move a real model's logits by more than its adapter does.
    """
    before = _logits(base)
    was_tied = _untie(base)
    try:
        _merge_layers(base)
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"this adapter can't be merged ({error}); {_REMEDY}") from error
    base.delete_adapter(list(base.peft_config))
    # Loading the adapter left its own renamings there, which saving would apply to every tensor.
    vars(base).pop("_weight_conversions", None)
    inputs, outputs = _matrices(base)
    if was_tied and torch.equal(inputs.weight, outputs.weight):
        outputs.weight = inputs.weight
    elif inputs.weight is not outputs.weight:
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    if not (_logits(base) - before).norm() <= _ROUNDING * before.norm():
        raise ValueError(f"merging this adapter changes what the model computes; {_REMEDY}")
    kept_wide = base._keep_in_fp32_modules_strict or ()
    for name, parameter in base.named_parameters():
        if parameter.is_floating_point() and not any(part in name for part in kept_wide):
            parameter.data = parameter.data.to(dtype)


def _logits(base: PreTrainedModel) -> Tensor:
    ids = torch.linspace(0, len(_matrices(base)[0].weight) - 1, 8, device=base.device).long()
    logits: Tensor = base(ids[None], use_cache=False).logits
    return logits.float()


def _matrices(base: PreTrainedModel) -> tuple[Any, Any]:
    return base.get_input_embeddings(), base.get_output_embeddings()


def _untie(base: PreTrainedModel) -> bool:
    """An adapter on one side of a tie must not reach the other through their shared matrix."""
    sides = [
        [module for module in layer.modules() if "weight" in module._parameters]
        for layer in _matrices(base)
    ]
    shared = [m for m in sides[1] if any(m.weight is other.weight for other in sides[0])]
    for module in shared:
        module.weight = nn.Parameter(module.weight.clone())
    return bool(shared)


def _merge_layers(parent: nn.Module) -> None:
    """PEFT's own `merge_and_unload` is only for a model that PEFT has wrapped itself."""
    children: list[tuple[str, Any]] = list(parent.named_children())
    for name, child in children:
        if hasattr(child, "unload_and_optionally_merge_module"):
            merged = child.unload_and_optionally_merge_module(True, True, None)
        elif hasattr(child, "base_layer"):
            child.merge(safe_merge=True)
            merged = child.get_base_layer()
        else:
            _merge_layers(child)
            continue
        setattr(parent, name, merged)
