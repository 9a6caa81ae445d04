"""Grouped-query attention over a static cache: causal, in a window, or along a draft tree."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.backend import Backend, ResolvedBackend, resolve_backend
from mtp_kernels.settings import AttentionMetadata, Caches, Scoring
from mtp_kernels.validation import check_activations, check_caches, check_pair, check_tensor


def cache_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    *,
    window: int | None = None,
    verified: Tensor | None = None,
    mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Attend from each query to the slots that it sees; return [B, S, heads * D].

    `q` is [B, S, heads, D], the caches [B, kv_heads, capacity, D] and `positions` [B, S]. The
    scale is `D ** -0.5`. A query sees slot j if `position - window < j <= position`.

    `verified` int64 [B] and `mask` bool [B, S, T] describe a draft tree. The rule above then holds
    only for `j < verified`. Slot `verified + t` is seen exactly if `mask[..., t]`; none later is.

    A query with a negative position sees nothing, whatever its mask, and one that sees nothing
    gives zeros. Slots after the last that a sequence's queries see may hold anything, NaN included.
    """
    check_activations("q", q, ("batch", "tokens", "heads", "head_dim"))
    kv_heads, _, head_dim = check_caches(key_cache, value_cache, q)
    if q.shape[3] != head_dim or q.shape[2] % kv_heads or q.shape[2] == 0:
        raise ValueError(
            f"q must have shape [batch, tokens, a multiple of {kv_heads}, {head_dim}] to match "
            f"the caches, got {list(q.shape)}"
        )
    check_tensor("positions", positions, q.shape[:2], q, (torch.int64,))
    if window is not None and not (isinstance(window, int) and 1 <= window < 2**63):
        raise ValueError(f"window must be an int of at least 1, or None, got {window!r}")
    check_pair("verified", verified, "mask", mask)
    if mask is not None:
        check_tensor("verified", verified, q.shape[:1], q, (torch.int64,))
        drafts = mask.shape[-1] if mask.ndim else 1
        check_tensor("mask", mask, (*q.shape[:2], drafts), q, (torch.bool,))

    backend = resolve_backend(backend, q, key_cache, value_cache, positions, verified, mask)
    metadata = AttentionMetadata(positions, positions, positions, verified, mask)
    return run(backend, q, (key_cache, value_cache), Scoring(window), metadata)


def run(
    backend: ResolvedBackend,
    q: Tensor,
    caches: Caches,
    scoring: Scoring,
    metadata: AttentionMetadata,
) -> Tensor:
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.attention(q, caches, scoring, metadata)
    tensors = *caches, metadata.indices, metadata.verified, metadata.mask
    if backend == "torch":
        window, scale, is_gated = scoring
        queries = q[:, :, :: 1 + is_gated]
        queries = queries if scale is None else queries * (scale * q.shape[3] ** 0.5)
        seen = _reference(queries, *tensors, window)
        return seen * q[:, :, 1::2].flatten(2).sigmoid() if is_gated else seen
    from mtp_kernels.triton_ops.attention import operation

    out: Tensor = operation(q, *tensors, *scoring)
    return out


def _reference(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    verified: Tensor | None,
    mask: Tensor | None,
    window: int | None,
) -> Tensor:
    if q.numel() == 0:
        return q.flatten(2).clone()
    seen = _seen_slots(keys.shape[2], positions, verified, mask, window)
    if q.is_cpu and not torch.compiler.is_compiling():
        # Looking at values costs nothing here, and spares the unused part of the cache.
        used = seen.any((0, 1)).nonzero()
        span = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(1)
        keys, values, seen = keys[:, :, span], values[:, :, span], seen[..., span]
        if seen.all():
            return _attend(q, keys, values, None)
    # A masked NaN would still spread through the products, so unseen slots are cleared.
    stale = ~seen.any(1)[:, None, :, None]
    blind = ~seen.any(2, keepdim=True)  # a softmax over no slots would be NaN
    out = _attend(q, keys.masked_fill(stale, 0), values.masked_fill(stale, 0), seen | blind)
    return out.masked_fill(blind, 0)


def _seen_slots(
    capacity: int,
    positions: Tensor,
    verified: Tensor | None,
    mask: Tensor | None,
    window: int | None,
) -> Tensor:
    """Return which slots each query sees, as bool [B, S, capacity]."""
    slots, positions = torch.arange(capacity, device=positions.device), positions.unsqueeze(-1)
    seen = slots <= positions
    if window is not None:
        seen = seen & (slots > positions - window)
    if verified is None or mask is None:
        return seen
    drafts = (slots - verified[:, None, None]).expand_as(seen)
    # The added column stands for every slot after the tree.
    in_tree = F.pad(mask, (0, 1)).gather(2, drafts.clamp(0, mask.shape[2]))
    return seen.where(drafts < 0, in_tree & (positions >= 0))


def _attend(q: Tensor, keys: Tensor, values: Tensor, seen: Tensor | None) -> Tensor:
    seen = None if seen is None else seen.unsqueeze(1)
    out = F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, seen, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)
