"""`cache_attention`: all the queries of one key/value head share a single pass over its slots.

The number of splits is fixed by the capacity, but each takes its share of the slots really in
use, so a short context in a large cache is spread over the GPU as well as a long one. A draft
tree has a loop of its own, so that the long loop over the verified slots reads no mask.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.layout import (
    TREE_PARAMETERS,
    cache_arguments,
    token_arguments,
    token_parameters,
    tree_arguments,
    unit_stride,
)
from mtp_kernels.triton_ops.runtime import COMPILER_OPTIONS, launching_on, register_option
from mtp_kernels.triton_ops.tiles import MAX_SPLITS, AttentionTiles, choose_attention_tiles

# These change from call to call, and their alignment must not cause a new compilation.
_CHANGING = [*token_parameters("positions"), *TREE_PARAMETERS, "tokens", "window"]


@triton.jit
def _attend_block(q, keys_ptr, values_ptr, live, seen, log2_scale, best, mass, out):
    """Add the `live` [S, D] entries of a block to the online softmax, where `seen` [Q, S]."""
    keys = tl.load(keys_ptr, live, 0.0)
    values = tl.load(values_ptr, live, 0.0)
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * log2_scale
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(best, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
    mass = mass * decay + tl.sum(weights, 1)
    out = tl.dot(weights.to(q.dtype), values, out * decay[:, None], input_precision="ieee")
    return higher, mass, out


@triton.jit(do_not_specialize=_CHANGING)
def attention_kernel(
    q_ptr,
    gates_ptr,
    keys_ptr,
    values_ptr,
    positions_ptr,
    verified_ptr,
    mask_ptr,
    out_ptr,
    log_mass_ptr,
    q_batch_stride,
    q_token_stride,
    q_head_stride,
    keys_batch_stride,
    keys_head_stride,
    keys_slot_stride,
    keys_dim_stride,
    values_batch_stride,
    values_head_stride,
    values_slot_stride,
    values_dim_stride,
    positions_batch_stride,
    positions_token_stride,
    verified_stride,
    mask_batch_stride,
    mask_token_stride,
    mask_draft_stride,
    tokens,
    drafts,
    window,
    capacity,
    log2_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Store one split's attention in out [B, S, heads, splits, D], and log2 of its mass.

    Any gates have the queries' strides. They scale each split, and so the splits' average.
    """
    split, splits = tl.program_id(1), tl.num_programs(1)
    query_tiles = tl.cdiv(tokens * GROUP, BLOCK_Q)
    context = (tl.program_id(0) // query_tiles).to(tl.int64)
    batch, kv_head = context // KV_HEADS, context % KV_HEADS
    queries = tl.program_id(0) % query_tiles * BLOCK_Q + tl.arange(0, BLOCK_Q)
    token, head = (queries // GROUP).to(tl.int64), kv_head * GROUP + queries % GROUP
    dims = tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    query_mask, dim_mask = token < tokens, dims < HEAD_DIM
    mask = query_mask[:, None] & dim_mask

    positions_ptr += batch * positions_batch_stride
    positions = tl.load(positions_ptr + token * positions_token_stride, query_mask, -1)
    q_rows = (batch * q_batch_stride + token * q_token_stride + head * q_head_stride)[:, None]
    q = tl.load(q_ptr + q_rows + dims, mask, 0.0)

    # Outside the tree, a query sees the slots from its start up to, but not including, its end.
    ends = tl.minimum(positions, capacity - 1) + 1
    if mask_ptr is not None:
        verified = tl.load(verified_ptr + batch * verified_stride)
        ends = tl.minimum(ends, verified)
    ends = tl.maximum(ends, 0).to(tl.int32)
    first = 0
    if window is not None:
        starts = tl.maximum(tl.maximum(positions, 0) - window + 1, 0)
        ends = tl.where(starts < ends, ends, 0)
        starts = tl.where(starts < ends, starts, capacity).to(tl.int32)
        first = tl.minimum(tl.min(starts), tl.max(ends))
    last = tl.max(ends)
    share = tl.cdiv(last - first, splits * BLOCK_S) * BLOCK_S
    end = tl.minimum(first + (split + 1) * share, last)

    keys_ptr += batch * keys_batch_stride + kv_head * keys_head_stride + dims * keys_dim_stride
    values_ptr += (
        batch * values_batch_stride + kv_head * values_head_stride + dims * values_dim_stride
    )
    best = tl.full((BLOCK_Q,), -1e30, tl.float32)  # finite, as -inf minus -inf is NaN
    mass = tl.zeros((BLOCK_Q,), tl.float32)
    out = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for start in range(first + split * share, end, BLOCK_S):
        slots = start + tl.arange(0, BLOCK_S)
        index, live = slots.to(tl.int64)[:, None], (slots < end)[:, None] & dim_mask
        seen = slots[None, :] < ends[:, None]
        if window is not None:
            seen &= slots[None, :] >= starts[:, None]
        best, mass, out = _attend_block(
            q, keys_ptr + index * keys_slot_stride, values_ptr + index * values_slot_stride,
            live, seen, log2_scale, best, mass, out,
        )  # fmt: skip

    if mask_ptr is not None:
        mask_rows = mask_ptr + batch * mask_batch_stride + token * mask_token_stride
        # The last split has had the least to do, so it takes the tree's first block.
        for start in tl.range(
            (splits - 1 - split) * BLOCK_S, drafts, splits * BLOCK_S, num_stages=1
        ):
            nodes = (start + tl.arange(0, BLOCK_S)).to(tl.int64)
            node_slots = verified + nodes
            inside = (nodes < drafts) & (node_slots >= 0) & (node_slots < capacity)
            entries = mask_rows[:, None] + nodes[None, :] * mask_draft_stride
            allowed = tl.load(entries, (positions >= 0)[:, None] & inside[None, :], 0) != 0
            # A slot that nobody sees may hold NaN, which a weight of zero would not stop.
            used = tl.max(allowed.to(tl.int32), 0) != 0
            best, mass, out = _attend_block(
                q, keys_ptr + node_slots[:, None] * keys_slot_stride,
                values_ptr + node_slots[:, None] * values_slot_stride,
                used[:, None] & dim_mask, allowed, log2_scale, best, mass, out,
            )  # fmt: skip

    if gates_ptr is not None:
        out *= tl.sigmoid(tl.load(gates_ptr + q_rows + dims, mask, 0.0).to(tl.float32))
    empty = mass == 0
    mass = tl.where(empty, 1.0, mass)
    out = tl.where(empty[:, None], 0.0, out / mass[:, None])
    parts = ((batch * tokens + token) * (KV_HEADS * GROUP) + head) * splits + split
    tl.store(out_ptr + parts[:, None] * HEAD_DIM + dims, out, mask)
    if log_mass_ptr is not None:
        tl.store(log_mass_ptr + parts, best + tl.log2(mass), query_mask)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    parts_ptr,
    log_mass_ptr,
    out_ptr,
    splits,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Average one query's splits by their masses. If all are empty, that averages zeros."""
    query = tl.program_id(0).to(tl.int64)
    split, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_D)
    parts = query * splits + split
    log_mass = tl.load(log_mass_ptr + parts, split < splits, float("-inf"))
    mask = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    outs = tl.load(parts_ptr + parts[:, None] * HEAD_DIM + dims[None, :], mask, 0.0)
    weights = tl.exp2(log_mass - tl.max(log_mass))
    out = tl.sum(outs * weights[:, None], 0) / tl.sum(weights)
    tl.store(out_ptr + query * HEAD_DIM + dims, out, dims < HEAD_DIM)


def launch(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    verified: Tensor | None,
    mask: Tensor | None,
    window: int | None,
    scale: float | None = None,
    is_gated: bool = False,
    tiles: AttentionTiles | None = None,
) -> Tensor:
    out = _empty_result(q, is_gated)
    if out.numel() == 0:
        return out
    q = unit_stride(q)
    q, gates = (q[:, :, ::2], q[:, :, 1::2]) if is_gated else (q, None)
    batch, tokens, heads, head_dim = q.shape
    kv_heads = key_cache.shape[1]
    group, queries = heads // kv_heads, batch * tokens * heads
    tiles = tiles or choose_attention_tiles(q, key_cache, window, mask is not None)
    block_d = max(triton.next_power_of_2(head_dim), 16)
    parts, log_mass = out, None
    if tiles.splits > 1:
        parts = q.new_empty(queries, tiles.splits, head_dim, dtype=torch.float32)
        log_mass = q.new_empty(queries, tiles.splits, dtype=torch.float32)
    attention_kernel[(batch * kv_heads * triton.cdiv(tokens * group, tiles.queries), tiles.splits)](
        **cache_arguments(key_cache, value_cache),
        **token_arguments(q=q, positions=positions),
        **tree_arguments(verified, mask),
        gates_ptr=gates,
        out_ptr=parts,
        log_mass_ptr=log_mass,
        q_head_stride=q.stride(2),
        tokens=tokens,
        window=window,
        log2_scale=math.log2(math.e) * (head_dim**-0.5 if scale is None else scale),
        GROUP=group,
        BLOCK_Q=tiles.queries,
        BLOCK_S=tiles.slots,
        BLOCK_D=block_d,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **COMPILER_OPTIONS,
        **register_option(tiles.registers),
    )
    if tiles.splits > 1:
        # One size for all, so that a growing cache meets no kernel that first use didn't check.
        block_splits = max(triton.next_power_of_2(tiles.splits), MAX_SPLITS)
        merge_splits_kernel[(queries,)](
            parts, log_mass, out, tiles.splits, head_dim, block_splits, block_d, **COMPILER_OPTIONS
        )
    return out


def _empty_result(q: Tensor, is_gated: bool) -> Tensor:
    batch, tokens, heads, head_dim = q.shape
    return q.new_empty(batch, tokens, heads // (1 + is_gated) * head_dim)


@torch.library.custom_op("mtp_kernels::cache_attention", mutates_args=())
def operation(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    verified: Tensor | None,
    mask: Tensor | None,
    window: int | None,
    scale: float | None = None,
    is_gated: bool = False,
) -> Tensor:
    with launching_on(q):
        return launch(q, key_cache, value_cache, positions, verified, mask, window, scale, is_gated)


@operation.register_fake
def _fake(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    verified: Tensor | None,
    mask: Tensor | None,
    window: int | None,
    scale: float | None = None,
    is_gated: bool = False,
) -> Tensor:
    return _empty_result(q, is_gated)
