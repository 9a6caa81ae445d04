"""Grouped-query attention over a static cache, with a length for each query."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.backend import Backend, resolve_backend
from mtp_kernels.validation import check_activations, check_caches, check_tensor


def cache_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Attend from each query to slots 0 to its position; return [B, S, heads * D].

    `q` is [B, S, heads, D], the caches [B, kv_heads, capacity, D] and `positions` [B, S]. The
    scale is `D ** -0.5`. A negative position gives zeros. Slots that no query of a sequence sees
    may hold anything, NaN included.
    """
    check_activations("q", q, ("batch", "tokens", "heads", "head_dim"))
    kv_heads, _, head_dim = check_caches(key_cache, value_cache, q)
    if q.shape[3] != head_dim or q.shape[2] % kv_heads or q.shape[2] == 0:
        raise ValueError(
            f"q must have shape [batch, tokens, a multiple of {kv_heads}, {head_dim}] to match "
            f"the caches, got {list(q.shape)}"
        )
    check_tensor("positions", positions, q.shape[:2], q, (torch.int64,))

    tensors = (q, key_cache, value_cache, positions)
    if resolve_backend(backend, *tensors) == "torch":
        return _reference(*tensors)
    from mtp_kernels.triton_ops.attention import operation

    out: Tensor = operation(*tensors)
    return out


def _reference(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    if q.numel() == 0:
        return q.flatten(2).clone()
    if q.is_cpu and not torch.compiler.is_compiling():
        # Reading the positions costs nothing here, and spares the unused part of the cache.
        first, last = (int(end) for end in positions.aminmax())
        keys, values = keys[:, :, : max(last, 0) + 1], values[:, :, : max(last, 0) + 1]
        if first == last >= 0:
            return _attend(q, keys, values, None)
    slots = torch.arange(keys.shape[2], device=q.device)
    # A masked NaN would still spread through the products, so unseen slots are cleared.
    stale = (slots > positions.amax(1, keepdim=True))[:, None, :, None]
    visible = slots <= positions.clamp_min(0)[:, None, :, None]
    out = _attend(q, keys.masked_fill(stale, 0), values.masked_fill(stale, 0), visible)
    return out.masked_fill((positions < 0).unsqueeze(-1), 0)


def _attend(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
    out = F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, visible, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)
