"""A view of a base model whose passes over a few tokens are cheap on a CPU.

The view is the base's own `forward` over the base's own weights. Only the module objects are
copied, so that the base itself is left as it is.
"""

import copy
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mtp_kernels import norm_linear

Module = TypeVar("Module", bound=nn.Module)

_ATTENTION_NAME = "fused_mtp_grouped"
_MAX_FOLDED_QUERIES = 32
_OPTIONS_THAT_CHANGE_SCORES = ("softcap", "position_bias", "s_aux", "dropout")


def cpu_view(model: Module) -> Module:
    """Return `model` with its fp32 CPU linear layers on our kernel; without any, itself."""
    AttentionInterface.register(_ATTENTION_NAME, _grouped_attention)
    return _view(model)


def _view(module: Module) -> Module:
    if "forward" in vars(module):  # accelerate's wrapper, which is bound to the original
        return module
    if isinstance(module, nn.Linear) and _is_plain_cpu_fp32(module):
        twin: Module = copy.copy(module)
        vars(twin)["forward"] = partial(_linear, weight=module.weight, bias=module.bias)
        return twin
    children = {
        name: None if child is None else _view(child) for name, child in module._modules.items()
    }
    if all(child is module._modules[name] for name, child in children.items()):
        return module
    twin = copy.copy(module)
    vars(twin)["_modules"] = children
    config: Any = vars(module).get("config")
    is_grouped = vars(module).get("num_key_value_groups", 1) > 1
    attention = ALL_ATTENTION_FUNCTIONS.get(getattr(config, "_attn_implementation", None))
    if is_grouped and attention is sdpa_attention_forward:
        vars(twin)["config"] = config = copy.copy(config)
        # The public setter also writes to nested configs, which the copy shares with the base.
        config._attn_implementation_internal = _ATTENTION_NAME
    return twin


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
    foldable = count == 1 if attention_mask is None else attention_mask.shape[1] == 1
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
