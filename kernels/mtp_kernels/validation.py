"""Argument checks. Kernels trust their shapes, so every public operation runs these first."""

import torch
from torch import Tensor

_EXACT_IN_FP32 = (torch.float32, torch.float16, torch.bfloat16)
_FLOATS = (*_EXACT_IN_FP32, torch.float64)


def check_activations(name: str, x: Tensor, axes: tuple[str, ...] | None = None) -> None:
    """Check the tensor that sets an operation's dtype and device. `axes` fixes its rank."""
    if x.dtype not in _FLOATS:
        raise ValueError(f"{name} must be float32, float16, bfloat16 or float64, got {x.dtype}")
    if x.ndim == 0 or x.shape[-1] == 0 or (axes is not None and x.ndim != len(axes)):
        layout = ", ".join(axes or ("...", "features"))
        raise ValueError(f"{name} must be [{layout}], the last not empty, got {list(x.shape)}")


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    like: Tensor,
    dtypes: tuple[torch.dtype, ...] | None = None,
) -> None:
    """Check a tensor, if given: its shape, `like`'s device, and `dtypes` or else `like`'s dtype."""
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    dtypes = dtypes or (like.dtype,)
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, got {tensor.device}")


def check_parameter(name: str, tensor: Tensor | None, shape: tuple[int, ...], like: Tensor) -> None:
    """Check a bias, if given. Beside fp32 activations it may have 16 bits."""
    if tensor is not None:
        check_tensor(name, tensor, shape, like, _parameter_dtypes(like))


def check_gain(name: str, gain: Tensor | None, size: int, like: Tensor) -> None:
    """Check a gain as a bias, but allow fp32 beside 16 bits, in which `1 + w` would be coarse."""
    dtypes = dict.fromkeys((*_parameter_dtypes(like), torch.float32))
    check_tensor(name, gain, (size,), like, tuple(dtypes))


def _parameter_dtypes(like: Tensor) -> tuple[torch.dtype, ...]:
    return _EXACT_IN_FP32 if like.dtype == torch.float32 else (like.dtype,)


def check_pair(name: str, tensor: Tensor | None, other_name: str, other: Tensor | None) -> None:
    """Check that two optional arguments are given together or not at all."""
    if (tensor is None) != (other is None):
        given = other_name if tensor is None else name
        raise ValueError(f"{name} and {other_name} must be given together, got only {given}")


def check_matrix(weight: Tensor, inputs: int, like: Tensor) -> int:
    """Check a weight [outputs, inputs]; return the number of outputs."""
    if weight.ndim != 2 or weight.shape[0] == 0:
        raise ValueError(f"weight must have shape [outputs, {inputs}], got {list(weight.shape)}")
    outputs = weight.shape[0]
    check_tensor("weight", weight, (outputs, inputs), like, (*_parameter_dtypes(like), torch.int8))
    return outputs


def check_scale(scale: Tensor | None, weight: Tensor, outputs: int) -> None:
    """Check the scale [outputs] that an int8 weight needs, and no other may have."""
    if (weight.dtype == torch.int8) != (scale is not None):
        raise ValueError(
            "weight_scale must be given exactly when weight is int8, got a "
            f"{weight.dtype} weight and {'no' if scale is None else 'a'} weight_scale"
        )
    check_tensor("weight_scale", scale, (outputs,), weight, (torch.float32,))


def check_weight(weight: Tensor, scale: Tensor | None, inputs: int, like: Tensor) -> int:
    """Check a weight [outputs, inputs] and its int8 scale; return the number of outputs."""
    outputs = check_matrix(weight, inputs, like)
    check_scale(scale, weight, outputs)
    return outputs


def check_caches(key_cache: Tensor, value_cache: Tensor, like: Tensor) -> tuple[int, int, int]:
    """Check both caches against `like`'s batch; return kv_heads, capacity and head_dim."""
    if key_cache.ndim != 4 or 0 in key_cache.shape[1:]:
        raise ValueError(
            "key_cache must be [batch, kv_heads, capacity, head_dim], the last three not empty, "
            f"got {list(key_cache.shape)}"
        )
    _, kv_heads, capacity, head_dim = key_cache.shape
    if head_dim % 2 or head_dim > 256:
        raise ValueError(f"head_dim must be even and at most 256, got {head_dim}")
    shape = (like.shape[0], kv_heads, capacity, head_dim)
    check_tensor("key_cache", key_cache, shape, like)
    check_tensor("value_cache", value_cache, shape, like)
    return kv_heads, capacity, head_dim
