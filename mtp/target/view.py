"""Views of a base model that suit passes over a few tokens.

A view is the base's own `forward` over the base's own weights. Only the module objects are
copied, so that the base itself is left as it is.

It has our kernel for fp32 linear layers, since BLAS is slow for a few rows, and keeps transformers
from copying the cache for each attention head.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mtp_kernels import norm_linear

Module = TypeVar("Module", bound=nn.Module)

_ATTENTION_NAME = "fused_mtp_grouped"
_MAX_FOLDED_QUERIES = 256  # the largest tree
_OPTIONS_THAT_CHANGE_SCORES = ("softcap", "position_bias", "s_aux", "dropout")


def eager_view(model: Module) -> Module:
    """Return `model` without what the user has compiled, which each new shape would recompile."""
    return _view(model, lambda module: {})


def fast_view(model: Module) -> Module:
    """Also put fp32 CPU linear layers on our kernel, and read each key and value only once."""
    AttentionInterface.register(_ATTENTION_NAME, _grouped_attention)
    return _view(model, _speed_ups)


def _view(module: Module, changes_for: Callable[[nn.Module], dict[str, Any]]) -> Module:
    if isinstance(module, OptimizedModule):
        return cast(Module, _view(module._orig_mod, changes_for))
    forward = vars(module).get("forward")
    is_compiled = hasattr(forward, "_torchdynamo_orig_callable")
    if forward is not None and not (is_compiled and _is_own_forward(module, forward)):
        return module  # A wrapper, such as accelerate's, is bound to the original.
    changes = changes_for(module)
    children = {
        name: None if child is None else _view(child, changes_for)
        for name, child in module._modules.items()
    }
    if any(child is not module._modules[name] for name, child in children.items()):
        changes["_modules"] = children
    if not (changes or is_compiled or module._compiled_call_impl):
        return module
    twin = copy.copy(module)  # It leaves out what `module.compile()` made.
    vars(twin).pop("forward", None)
    vars(twin).update(changes)
    return twin


def _is_own_forward(module: nn.Module, compiled: Any) -> bool:
    return bool(compiled._torchdynamo_orig_callable == type(module).forward.__get__(module))


def _speed_ups(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, nn.Linear) and _is_plain_cpu_fp32(module):
        return {"forward": partial(_linear, weight=module.weight, bias=module.bias)}
    config: Any = vars(module).get("config")
    if vars(module).get("num_key_value_groups", 1) == 1 or config is None:
        return {}
    if ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation) is not sdpa_attention_forward:
        return {}
    config = copy.copy(config)
    # The public setter also writes to nested configs, which the copy shares with the base.
    config._attn_implementation_internal = _ATTENTION_NAME
    return {"config": config}


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    return norm_linear(x, None, weight, 0.0, bias=bias)[1]


def _is_plain_cpu_fp32(linear: nn.Linear) -> bool:
    weight = linear.weight
    return (
        type(linear) is nn.Linear
        and type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.is_contiguous()
    )


def _grouped_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Treat a group's heads as more queries of one head, and so read the cache only once.

    Given a mask, transformers' own SDPA path copies the whole cache for each head of a group.
    """
    batch, heads, count, size = query.shape
    # Without a mask, transformers has SDPA share the heads itself.
    foldable = attention_mask is not None and attention_mask.shape[1] == 1
    foldable |= attention_mask is None and count == 1 and query.is_cpu
    special = any(
        torch.is_tensor(options.get(name)) or options.get(name)
        for name in _OPTIONS_THAT_CHANGE_SCORES
    )
    if special or not foldable or count > _MAX_FOLDED_QUERIES:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    group = heads // key.shape[1]
    if attention_mask is not None:
        attention_mask = torch.cat([attention_mask] * group, dim=2)
    folded = query.reshape(batch, -1, group * count, size)
    out = F.scaled_dot_product_attention(
        folded, key, value, attention_mask, scale=options.get("scaling")
    )
    return out.reshape(batch, heads, count, -1).transpose(1, 2).contiguous(), None
