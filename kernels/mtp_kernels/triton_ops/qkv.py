"""`norm_qkv_rope`: each program takes whole RoPE pairs, and stores them where they belong."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.layout import cache_arguments, restack, unit_stride
from mtp_kernels.triton_ops.projection import (
    project,
    projection_arguments,
    split_pairs,
    tile_grid,
    tile_indices,
)
from mtp_kernels.triton_ops.runtime import launching_on
from mtp_kernels.triton_ops.tiles import Tiles, choose_tiles


@triton.jit
def _store_in_cache(
    cache_ptr,
    batch_stride,
    head_stride,
    slot_stride,
    dim_stride,
    batch,
    slots,
    heads,
    dims,
    values,
    mask,
):
    row_offsets = batch * batch_stride + slots * slot_stride
    col_offsets = heads.to(tl.int64) * head_stride + dims.to(tl.int64) * dim_stride
    tl.store(cache_ptr + row_offsets[:, None] + col_offsets[None, :], values, mask)


@triton.jit(do_not_specialize=["positions_ptr", "positions_stride"])
def qkv_rope_kernel(
    x_ptr,
    gain_ptr,
    weight_ptr,
    scale_ptr,
    x_stride,
    weight_stride,
    n_rows,
    eps,
    bias_ptr,
    positions_ptr,
    cos_sin_ptr,
    q_ptr,
    keys_ptr,
    values_ptr,
    positions_stride,
    cos_sin_stride,
    keys_batch_stride,
    keys_head_stride,
    keys_slot_stride,
    keys_dim_stride,
    values_batch_stride,
    values_head_stride,
    values_slot_stride,
    values_dim_stride,
    tokens,
    capacity,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    HALF: tl.constexpr = HEAD_DIM // 2
    HEADS: tl.constexpr = OUTPUTS // HEAD_DIM - 2 * KV_HEADS
    rows, lanes = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, col_mask = rows < n_rows, lanes < OUTPUTS
    # Neighbouring lanes hold the two members of a pair, in either style.
    heads, pairs = lanes // HEAD_DIM, lanes % HEAD_DIM // 2
    dims = lanes % HEAD_DIM if INTERLEAVED else pairs + lanes % 2 * HALF
    cols = heads * HEAD_DIM + dims
    positions = tl.load(positions_ptr + rows * positions_stride, row_mask, -1)
    product = project(
        x_ptr + rows * x_stride, gain_ptr, weight_ptr, scale_ptr, weight_stride, eps,
        row_mask, cols, col_mask, INPUTS, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    if bias_ptr is not None:
        product += tl.load(bias_ptr + cols, col_mask, 0.0).to(tl.float32)[None, :]

    slots = tl.minimum(tl.maximum(positions, 0), capacity - 1)
    angles = cos_sin_ptr + slots[:, None] * cos_sin_stride + pairs[None, :]
    first, second = split_pairs(product)
    turned = tl.reshape(tl.join(-second, first), (BLOCK_M, BLOCK_N))
    rotated = product * tl.load(angles) + turned * tl.load(angles + HALF)

    q_offsets = rows[:, None] * (HEADS * HEAD_DIM) + cols[None, :]
    tl.store(q_ptr + q_offsets, rotated, row_mask[:, None] & (heads < HEADS)[None, :])
    kept, batch = (slots == positions)[:, None], rows // tokens
    key_heads, value_heads = heads - HEADS, heads - HEADS - KV_HEADS
    _store_in_cache(
        keys_ptr, keys_batch_stride, keys_head_stride, keys_slot_stride, keys_dim_stride,
        batch, slots, key_heads, dims, rotated,
        kept & ((key_heads >= 0) & (value_heads < 0))[None, :],
    )  # fmt: skip
    _store_in_cache(
        values_ptr, values_batch_stride, values_head_stride, values_slot_stride, values_dim_stride,
        batch, slots, value_heads, dims, product,
        kept & ((value_heads >= 0) & col_mask)[None, :],
    )  # fmt: skip


def launch(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    eps: float,
    interleaved: bool,
    tiles: Tiles | None = None,
) -> Tensor:
    q = _empty_queries(x, weight, key_cache)
    rows = positions.numel()
    if rows == 0:
        return q
    positions, cos_sin = positions.reshape(-1), unit_stride(cos_sin)
    tiles = tiles or choose_tiles(rows, weight, x.dtype)
    qkv_rope_kernel[tile_grid(rows, weight.shape[0], tiles)](
        **projection_arguments(x, gain, weight, weight_scale, eps, tiles),
        **cache_arguments(key_cache, value_cache),
        bias_ptr=unit_stride(bias),
        positions_ptr=positions,
        cos_sin_ptr=cos_sin,
        q_ptr=q,
        positions_stride=positions.stride(0),
        cos_sin_stride=cos_sin.stride(0),
        tokens=x.shape[1],
        INTERLEAVED=interleaved,
    )
    return q


def _empty_queries(x: Tensor, weight: Tensor, key_cache: Tensor) -> Tensor:
    _, kv_heads, _, head_dim = key_cache.shape
    return x.new_empty(*x.shape[:2], weight.shape[0] // head_dim - 2 * kv_heads, head_dim)


@torch.library.custom_op("mtp_kernels::norm_qkv_rope", mutates_args=("key_cache", "value_cache"))
def operation(
    x: Tensor,
    gain: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    query_scale: Tensor | None,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    if query_gain is not None or not torch.equal(slots, positions):
        raise NotImplementedError("the kernel takes neither q/k norms nor slots")
    weight = restack(query_weight, key_weight, value_weight)
    assert weight is not None
    with launching_on(x):
        return launch(
            x, gain, weight, restack(query_scale, key_scale, value_scale),
            restack(query_bias, key_bias, value_bias), positions, cos_sin, key_cache, value_cache,
            eps, interleaved,
        )  # fmt: skip


@operation.register_fake
def _fake(x: Tensor, gain: Tensor, query_weight: Tensor, *rest: Any) -> Tensor:
    head_dim = rest[-3].shape[-1]
    return x.new_empty(*x.shape[:2], query_weight.shape[0] // head_dim, head_dim)
