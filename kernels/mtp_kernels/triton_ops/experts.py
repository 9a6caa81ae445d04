"""Routed experts, as products over pairs of a row and an expert. No shape depends on the choice.

One launch sorts the pairs into tiles that each have one expert, and norms the rows. Two multiply,
and the last adds a row's results in the order of its choice. A single row needs no sorting.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.experts import Choice, Experts, Stack
from mtp_kernels.settings import Norm
from mtp_kernels.triton_ops.layout import as_rows, unit_stride
from mtp_kernels.triton_ops.norm import norm_block, normalize_row
from mtp_kernels.triton_ops.projection import project, tile_arguments, weight_operands
from mtp_kernels.triton_ops.runtime import COMPILER_OPTIONS, launching_on
from mtp_kernels.triton_ops.stack import leader_of
from mtp_kernels.triton_ops.tiles import choose_expert_rows, choose_expert_tiles

_BLOCK_PAIRS, _BLOCK_TILES, _BLOCK_SUM = 1024, 32, 512


@triton.jit
def _chosen(chosen_ptr, pairs, n_pairs, COUNT: tl.constexpr):
    """Return the pairs' experts, kept within the weights, and `COUNT` after the last pair."""
    experts = tl.minimum(tl.maximum(tl.load(chosen_ptr + pairs, pairs < n_pairs, 0), 0), COUNT - 1)
    return tl.where(pairs < n_pairs, experts, COUNT).to(tl.int32)


@triton.jit
def _first_tile(expert, before, BLOCK_M: tl.constexpr):
    """Place an expert's tiles, knowing only how many pairs come `before` its own.

    Either bound leaves room for every earlier expert's tiles. So no program waits for another.
    """
    return tl.minimum(before, before // BLOCK_M + expert)


@triton.jit(do_not_specialize=["n_pairs"])
def sort_kernel(
    chosen_ptr,
    order_ptr,
    tiles_ptr,
    x_ptr,
    gain_ptr,
    normed_ptr,
    x_stride,
    n_pairs,
    eps,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_NORM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
):
    """A program for each expert, then one for each row's normed input.

    `order` gets the pairs by expert. A tile gets its expert and its range of those, maybe empty.
    """
    expert = tl.program_id(0)
    if expert < COUNT:
        earlier = tl.zeros((BLOCK_PAIRS,), tl.int32)
        for start in range(0, n_pairs, BLOCK_PAIRS):
            pairs = start + tl.arange(0, BLOCK_PAIRS)
            earlier += (_chosen(chosen_ptr, pairs, n_pairs, COUNT) < expert).to(tl.int32)
        first = tl.sum(earlier)
        stop = first
        for start in range(0, n_pairs, BLOCK_PAIRS):
            pairs = start + tl.arange(0, BLOCK_PAIRS)
            own = (_chosen(chosen_ptr, pairs, n_pairs, COUNT) == expert).to(tl.int32)
            tl.store(order_ptr + (stop + tl.cumsum(own, 0) - 1), pairs, own != 0)
            stop += tl.sum(own)
        low, high = _first_tile(expert, first, BLOCK_M), _first_tile(expert + 1, stop, BLOCK_M)
        for start in range(low, high, BLOCK_TILES):
            tiles = start + tl.arange(0, BLOCK_TILES)
            tl.store(tiles_ptr + 3 * tiles, expert, tiles < high)
            tl.store(tiles_ptr + 3 * tiles + 1, first + (tiles - low) * BLOCK_M, tiles < high)
            tl.store(tiles_ptr + 3 * tiles + 2, stop, tiles < high)
    else:
        row = (expert - COUNT).to(tl.int64)
        normed_row = normed_ptr + row * HIDDEN
        normalize_row(x_ptr + row * x_stride, gain_ptr, normed_row, eps, True, HIDDEN, BLOCK_NORM)


@triton.jit
def expert_product_kernel(
    x_ptr,
    gain_ptr,
    chosen_ptr,
    order_ptr,
    tiles_ptr,
    out_ptr,
    x_stride,
    eps,
    weight_ptr,
    scale_ptr,
    stride,
    up_weight_ptr,
    up_scale_ptr,
    up_stride,
    PACKING: tl.constexpr,
    FIRST: tl.constexpr,
    PERIOD: tl.constexpr,
    UP_PACKING: tl.constexpr,
    UP_FIRST: tl.constexpr,
    UP_PERIOD: tl.constexpr,
    COUNT: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Store each pair's product or, with an up weight, the SwiGLU of its two."""
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // COLUMN_TILES
    cols = tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    if tiles_ptr is None:
        expert, first, stop = _chosen(chosen_ptr, tile, tile + 1, COUNT), tile, tile + 1
    else:
        entry = tiles_ptr + 3 * tile
        expert, first, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if first < stop:
        places = first + tl.arange(0, BLOCK_M)
        row_mask, col_mask = places < stop, cols < OUTPUTS
        pairs = places if tiles_ptr is None else tl.load(order_ptr + places, row_mask, 0)
        x_rows = x_ptr + (pairs // PAIRS_PER_ROW).to(tl.int64) * x_stride
        out = project(
            x_rows, gain_ptr, weight_ptr, scale_ptr, stride, eps, row_mask,
            expert * PERIOD + FIRST + cols, col_mask, INPUTS, PACKING, BLOCK_K, SPLITS, STAGES,
        )  # fmt: skip
        if up_weight_ptr is not None:
            out *= tl.sigmoid(out) * project(
                x_rows, gain_ptr, up_weight_ptr, up_scale_ptr, up_stride, eps, row_mask,
                expert * UP_PERIOD + UP_FIRST + cols, col_mask,
                INPUTS, UP_PACKING, BLOCK_K, SPLITS, STAGES,
            )  # fmt: skip
        offsets = pairs.to(tl.int64)[:, None] * OUTPUTS + cols[None, :]
        tl.store(out_ptr + offsets, out, row_mask[:, None] & col_mask[None, :])


@triton.jit
def sum_kernel(
    results_ptr,
    weights_ptr,
    stream_ptr,
    out_ptr,
    stream_stride,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    out = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        result = tl.load(results_ptr + pair * HIDDEN + cols, cols < HIDDEN, 0.0)
        out += result.to(tl.float32) * tl.load(weights_ptr + pair)
    out += tl.load(stream_ptr + row * stream_stride + cols, cols < HIDDEN, 0.0).to(tl.float32)
    tl.store(out_ptr + row * HIDDEN + cols, out, cols < HIDDEN)


class _Pairs:
    """The pairs of one call, in tiles of `height`. Pair `n` is the choice's `n`th entry."""

    def __init__(self, choice: Choice, count: int, dtype: torch.dtype) -> None:
        self.chosen, self.count = as_rows(choice.experts).contiguous(), count
        (rows, top_k), pairs = self.chosen.shape, self.chosen.numel()
        self.height = choose_expert_rows(rows, top_k, count, dtype)
        self.tile_count = min(pairs, pairs // self.height + count)  # as in `_first_tile`
        self.order: Tensor | None = None
        self.tiles: Tensor | None = None

    def sort(self, x: Tensor, norm: Norm) -> Tensor:
        """Also return `x`, normed."""
        (rows, hidden), pairs, normed = x.shape, self.chosen.numel(), x.new_empty(x.shape)
        self.order = x.new_empty(pairs, dtype=torch.int32)
        self.tiles = x.new_empty(self.tile_count, 3, dtype=torch.int32)
        sort_kernel[(self.count + rows,)](
            self.chosen, self.order, self.tiles, x, norm.gain, normed, x.stride(0), pairs, norm.eps,
            self.count, hidden, self.height, norm_block(hidden), _BLOCK_PAIRS, _BLOCK_TILES,
            **COMPILER_OPTIONS,
        )  # fmt: skip
        return normed

    def multiply(self, x: Tensor, norm: Norm, stack: Stack, up: Stack | None = None) -> Tensor:
        """Return a line for each pair. `x` has one for each row, or for each pair."""
        out = x.new_empty(self.chosen.numel(), stack.outputs)
        leader = leader_of([own.weight.data for own in (stack, up) if own])
        # The tiles don't follow the number of pairs, so a few passes launch every variant.
        experts = self.tile_count if self.height == 1 else self.count
        tiles = choose_expert_tiles(self.height, leader, x.dtype, experts * stack.outputs)
        expert_product_kernel[(self.tile_count * triton.cdiv(stack.outputs, tiles.outputs),)](
            x, norm.gain, self.chosen, self.order, self.tiles, out, x.stride(0), norm.eps,
            **_stack_arguments("", stack), **_stack_arguments("up_", up), **tile_arguments(tiles),
            COUNT=self.count, PAIRS_PER_ROW=len(out) // len(x),
            OUTPUTS=stack.outputs, INPUTS=x.shape[1],
        )  # fmt: skip
        return out


def _stack_arguments(prefix: str, stack: Stack | None) -> dict[str, Any]:
    names = [prefix + name for name in ("weight_ptr", "stride")]
    names += [prefix.upper() + name for name in ("PACKING", "FIRST", "PERIOD")]
    names.append(f"{prefix}scale_ptr")
    if stack is None:
        return dict.fromkeys(names)
    data, scale, *_ = stack.weight
    values = *weight_operands(data), stack.first, stack.period, unit_stride(scale)
    return dict(zip(names, values, strict=True))


def launch(stream: Tensor, x: Tensor, norm: Norm, experts: Experts, choice: Choice) -> Tensor:
    out = stream.new_empty(stream.shape)
    if out.numel() == 0:
        return out
    stream, x, norm = as_rows(stream), as_rows(x), Norm(unit_stride(norm.gain), norm.eps)
    (rows, hidden), (gate, up, down) = stream.shape, experts
    pairs = _Pairs(choice, down.weight.outputs // down.period, x.dtype)
    with launching_on(x):
        if rows > 1:
            x, norm = pairs.sort(x, norm), Norm()
        results = pairs.multiply(pairs.multiply(x, norm, gate, up), Norm(), down)
        sum_kernel[rows, triton.cdiv(hidden, _BLOCK_SUM)](
            results, choice.weights.contiguous(), stream, out, stream.stride(0),
            len(results) // rows, hidden, _BLOCK_SUM, **COMPILER_OPTIONS,
        )  # fmt: skip
    return out
