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


def token_arguments(**tensors: Tensor) -> dict[str, Tensor | int]:
    """Return the keyword arguments that give a kernel tensors [B, S, ...], in any layout."""
    arguments: dict[str, Tensor | int] = {}
    for name, tensor in tensors.items():
        arguments |= zip(token_parameters(name), (tensor, *tensor.stride()[:2]), strict=True)
    return arguments


def token_parameters(name: str) -> tuple[str, str, str]:
    """Name a kernel's parameters for one tensor of `token_arguments`."""
    return f"{name}_ptr", f"{name}_batch_stride", f"{name}_token_stride"


TREE_PARAMETERS = [
    "verified_ptr",
    "verified_stride",
    *token_parameters("mask"),
    "mask_draft_stride",
    "drafts",
]


def tree_arguments(verified: Tensor | None, mask: Tensor | None) -> dict[str, Tensor | int | None]:
    """Return the keyword arguments that give a kernel a draft tree in any layout, or none."""
    if verified is None or mask is None:
        return dict.fromkeys(TREE_PARAMETERS)
    values: list[Tensor | int] = [verified, verified.stride(0), mask, *mask.stride(), mask.shape[2]]
    return dict(zip(TREE_PARAMETERS, values, strict=True))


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
