"""`norm_qkv_rope`: each program takes whole RoPE pairs, and stores them where they belong.

A q/k norm needs a whole head, and tiles that wide would leave most of the GPU idle. So with those
norms one launch stores the product, and a second finishes it a head at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.dispatch import accept_quantized
from mtp_kernels.triton_ops.layout import (
    cache_arguments,
    token_arguments,
    token_parameters,
    unit_stride,
)
from mtp_kernels.triton_ops.projection import split_pairs, tile_grid, tile_indices
from mtp_kernels.triton_ops.runtime import launching_on
from mtp_kernels.triton_ops.stack import (
    Stack,
    choose_stack_tiles,
    load_stack,
    product_arguments,
    project_stack,
    stack_arguments,
)
from mtp_kernels.triton_ops.tiles import Tiles, choose_head_tiles

# These change from call to call, and their alignment must not cause a new compilation.
_CHANGING = [*token_parameters("positions"), *token_parameters("slots"), "tokens", "table_rows"]


@triton.jit
def qkv_product_kernel(
    x_ptr,
    gain_ptr,
    query_weight_ptr,
    key_weight_ptr,
    value_weight_ptr,
    query_scale_ptr,
    key_scale_ptr,
    value_scale_ptr,
    x_stride,
    query_stride,
    key_stride,
    value_stride,
    n_rows,
    eps,
    out_ptr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    rows, cols = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, col_mask = rows < n_rows, cols < OUTPUTS
    product = project_stack(
        x_ptr + rows * x_stride, gain_ptr, query_weight_ptr, key_weight_ptr, value_weight_ptr,
        query_scale_ptr, key_scale_ptr, value_scale_ptr, query_stride, key_stride, value_stride,
        eps, row_mask, cols, col_mask, KEYS, VALUES, ALIGNED, INPUTS, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    mask = row_mask[:, None] & col_mask[None, :]
    tl.store(out_ptr + rows[:, None] * OUTPUTS + cols[None, :], product, mask)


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


@triton.jit(do_not_specialize=_CHANGING)
def qkv_rope_kernel(
    x_ptr,
    gain_ptr,
    query_weight_ptr,
    key_weight_ptr,
    value_weight_ptr,
    query_scale_ptr,
    key_scale_ptr,
    value_scale_ptr,
    x_stride,
    query_stride,
    key_stride,
    value_stride,
    n_rows,
    eps,
    query_bias_ptr,
    key_bias_ptr,
    value_bias_ptr,
    query_gain_ptr,
    key_gain_ptr,
    positions_ptr,
    slots_ptr,
    cos_sin_ptr,
    q_ptr,
    keys_ptr,
    values_ptr,
    positions_batch_stride,
    positions_token_stride,
    slots_batch_stride,
    slots_token_stride,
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
    table_rows,
    capacity,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    IS_GATED: tl.constexpr,
    ALIGNED: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Each head has `HEAD_LANES` lanes: its size or, with q/k norms, a whole tile.

    If it `IS_GATED`, every second one of the `HEADS` holds gates.
    """
    HALF: tl.constexpr = ROTARY_DIM // 2
    KEYS: tl.constexpr = HEADS * HEAD_DIM
    VALUES: tl.constexpr = KEYS + KV_HEADS * HEAD_DIM
    rows, lanes = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    # Neighbouring lanes hold the two members of a pair, in either style.
    heads, pairs = lanes // HEAD_LANES, lanes % HEAD_LANES // 2
    dims = lanes % HEAD_LANES if INTERLEAVED else pairs + lanes % 2 * HALF
    turns = pairs < HALF
    if ROTARY_DIM < HEAD_DIM:
        dims = tl.where(turns, dims, lanes % HEAD_LANES)
    cols = heads * HEAD_DIM + dims
    row_mask, col_mask = rows < n_rows, lanes < (HEADS + 2 * KV_HEADS) * HEAD_LANES
    if HEAD_LANES > HEAD_DIM:
        col_mask &= pairs < HEAD_DIM // 2
    if HEAD_LANES > ROTARY_DIM:
        pairs = tl.minimum(pairs, HALF - 1)
    batch, token = rows // tokens, rows % tokens
    positions_ptr += batch * positions_batch_stride + token * positions_token_stride
    slots_ptr += batch * slots_batch_stride + token * slots_token_stride
    positions, slots = tl.load(positions_ptr, row_mask, 0), tl.load(slots_ptr, row_mask, -1)
    product = project_stack(
        x_ptr + rows * x_stride, gain_ptr, query_weight_ptr, key_weight_ptr, value_weight_ptr,
        query_scale_ptr, key_scale_ptr, value_scale_ptr, query_stride, key_stride, value_stride,
        eps, row_mask, cols, col_mask, KEYS, VALUES, ALIGNED, INPUTS, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    bias = load_stack(query_bias_ptr, key_bias_ptr, value_bias_ptr, cols, col_mask, KEYS, VALUES)
    product += bias[None, :]

    normed = product
    if query_gain_ptr is not None:
        gains = tl.where(
            heads < HEADS,
            tl.load(query_gain_ptr + dims, col_mask, 0.0),
            tl.load(key_gain_ptr + dims, col_mask, 0.0),
        )
        shrink = tl.rsqrt(tl.sum(product * product, 1) / HEAD_DIM + eps)
        normed = product * shrink[:, None] * gains.to(tl.float32)[None, :]
    positions = tl.minimum(tl.maximum(positions, 0), table_rows - 1)
    angles = cos_sin_ptr + positions[:, None] * cos_sin_stride + pairs[None, :]
    first, second = split_pairs(normed)
    turned = tl.reshape(tl.join(-second, first), (BLOCK_M, BLOCK_N))
    rotated = normed * tl.load(angles) + turned * tl.load(angles + HALF)
    if ROTARY_DIM < HEAD_DIM:
        rotated = tl.where(turns[None, :], rotated, normed)

    queries = tl.where((heads % 2 == 1)[None, :], product, rotated) if IS_GATED else rotated
    q_mask = row_mask[:, None] & (col_mask & (heads < HEADS))[None, :]
    tl.store(q_ptr + rows[:, None] * KEYS + cols[None, :], queries, q_mask)
    kept = ((slots >= 0) & (slots < capacity))[:, None] & col_mask[None, :]
    key_heads, value_heads = heads - HEADS, heads - HEADS - KV_HEADS
    _store_in_cache(
        keys_ptr, keys_batch_stride, keys_head_stride, keys_slot_stride, keys_dim_stride,
        batch, slots, key_heads, dims, rotated,
        kept & ((key_heads >= 0) & (value_heads < 0))[None, :],
    )  # fmt: skip
    _store_in_cache(
        values_ptr, values_batch_stride, values_head_stride, values_slot_stride, values_dim_stride,
        batch, slots, value_heads, dims, product,
        kept & (value_heads >= 0)[None, :],
    )  # fmt: skip


def launch(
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
    is_gated: bool = False,
    tiles: Tiles | None = None,
) -> Tensor:
    q = _empty_queries(x, query_weight, key_cache)
    rows, (heads, head_dim) = positions.numel(), q.shape[2:]
    if rows == 0:
        return q
    stack = {
        "query": (query_weight, query_scale),
        "key": (key_weight, key_scale),
        "value": (value_weight, value_scale),
    }
    all_heads, head_lanes = heads + 2 * key_cache.shape[1], head_dim
    arguments, tiles = stack_arguments(x, gain, stack, eps, tiles or choose_stack_tiles(x, stack))
    if query_gain is not None:
        product = arguments["x_ptr"] if tiles.library else _store_product(arguments, stack, tiles)
        tiles = choose_head_tiles(head_dim)
        arguments, head_lanes = product_arguments(product, stack, eps, tiles), tiles.outputs
    cos_sin = unit_stride(cos_sin)
    qkv_rope_kernel[tile_grid(rows, all_heads * head_lanes, tiles)](
        **arguments,
        **cache_arguments(key_cache, value_cache),
        **token_arguments(positions=positions, slots=slots),
        query_bias_ptr=unit_stride(query_bias),
        key_bias_ptr=unit_stride(key_bias),
        value_bias_ptr=unit_stride(value_bias),
        query_gain_ptr=unit_stride(query_gain),
        key_gain_ptr=unit_stride(key_gain),
        cos_sin_ptr=cos_sin,
        q_ptr=q,
        cos_sin_stride=cos_sin.stride(0),
        tokens=x.shape[1],
        table_rows=len(cos_sin),
        HEADS=heads,
        HEAD_LANES=head_lanes,
        ROTARY_DIM=cos_sin.shape[1],
        INTERLEAVED=interleaved,
        IS_GATED=is_gated,
    )
    return q


def _store_product(arguments: dict[str, Any], stack: Stack, tiles: Tiles) -> Tensor:
    """Return the fp32 product [rows, outputs] that `stack_arguments` describes."""
    queries, keys, values = (len(weight) for weight, _ in stack.values())
    rows, outputs = arguments["n_rows"], queries + keys + values
    product: Tensor = arguments["x_ptr"].new_empty(rows, outputs, dtype=torch.float32)
    qkv_product_kernel[tile_grid(rows, outputs, tiles)](
        **arguments, out_ptr=product, KEYS=queries, VALUES=queries + keys, OUTPUTS=outputs
    )
    return product


def _empty_queries(x: Tensor, query_weight: Tensor, key_cache: Tensor) -> Tensor:
    head_dim = key_cache.shape[3]
    return x.new_empty(*x.shape[:2], query_weight.shape[0] // head_dim, head_dim)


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
    is_gated: bool = False,
) -> Tensor:
    with launching_on(x):
        return launch(
            x, gain, query_weight, key_weight, value_weight, query_scale, key_scale, value_scale,
            query_bias, key_bias, value_bias, query_gain, key_gain,
            positions, slots, cos_sin, key_cache, value_cache, eps, interleaved, is_gated,
        )  # fmt: skip


@operation.register_fake
def _fake(x: Tensor, gain: Tensor, query_weight: Tensor, *others: Any) -> Tensor:
    *_, key_cache, _value_cache = (other for other in others if isinstance(other, Tensor))
    return _empty_queries(x, query_weight, key_cache)


accept_quantized(operation, launch)
