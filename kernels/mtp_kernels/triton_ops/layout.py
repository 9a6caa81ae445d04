"""Bringing arguments into the layouts that kernels address, without a copy where possible."""

from typing import overload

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
