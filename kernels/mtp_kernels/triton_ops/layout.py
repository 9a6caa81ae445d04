"""Bringing arguments into the layouts that kernels address, without a copy where possible."""

from typing import overload

import torch
from torch import Tensor


@overload
def unit_stride(x: Tensor) -> Tensor: ...
@overload
def unit_stride(x: None) -> None: ...
def unit_stride(x: Tensor | None) -> Tensor | None:
    """Return `x` with adjacent elements along its last axis, which wide loads need."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """Return `x` [..., size] as [rows, size], with any stride between rows."""
    return unit_stride(x.reshape(-1, x.shape[-1]))


def restack(*parts: Tensor | None) -> Tensor | None:
    """Return the stacked tensor of which these are consecutive views."""
    first = parts[0]
    if first is None:
        if any(part is not None for part in parts):
            raise NotImplementedError("the kernels take only stacked biases")
        return None
    rows = 0
    for part in parts:
        start = first.data_ptr() + rows * first.stride(0) * first.itemsize
        if part is None:
            raise NotImplementedError("the kernels take only stacked biases")
        if part.data_ptr() != start or part.untyped_storage() is not first.untyped_storage():
            return torch.cat([part for part in parts if part is not None])
        rows += len(part)
    return first.as_strided((rows, *first.shape[1:]), first.stride())


def cache_arguments(key_cache: Tensor, value_cache: Tensor) -> dict[str, Tensor | int]:
    """Return the keyword arguments that give a kernel both caches, in any layout."""
    _, kv_heads, capacity, head_dim = key_cache.shape
    arguments: dict[str, Tensor | int] = {
        "capacity": capacity,
        "KV_HEADS": kv_heads,
        "HEAD_DIM": head_dim,
    }
    for name, cache in (("keys", key_cache), ("values", value_cache)):
        arguments[f"{name}_ptr"] = cache
        for axis, stride in zip(("batch", "head", "slot", "dim"), cache.stride(), strict=True):
            arguments[f"{name}_{axis}_stride"] = stride
    return arguments
