"""`norm_argmax`: each tile of logits leaves only a summary, and a second launch merges those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.layout import as_rows, unit_stride
from mtp_kernels.triton_ops.norm import norm_block, normalize_row
from mtp_kernels.triton_ops.projection import (
    project,
    projection_arguments,
    tile_grid,
    tile_indices,
)
from mtp_kernels.triton_ops.runtime import COMPILER_OPTIONS, launching_on
from mtp_kernels.triton_ops.tiles import Tiles, choose_tiles

_MAX_MERGED_PARTS = 2048  # in one step of the merge: 8 for each thread


@triton.jit
def _tanh(x):
    # Built from exp, since the interpreter has no libdevice.
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)


@triton.jit
def tile_best_kernel(
    x_ptr,
    gain_ptr,
    weight_ptr,
    scale_ptr,
    x_stride,
    weight_stride,
    n_rows,
    eps,
    best_ptr,
    winner_ptr,
    mass_ptr,
    logit_scale,
    logit_cap,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Store a tile's best logit, the column that holds it, and the sum of exp(logit - best)."""
    rows, cols = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, col_mask = rows < n_rows, cols < OUTPUTS
    logits = project(
        x_ptr + rows * x_stride, gain_ptr, weight_ptr, scale_ptr, weight_stride, eps,
        row_mask, cols, col_mask, INPUTS, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    logits *= logit_scale
    # Bad values show only in the mass, so that there is always a real column to win.
    finite = tl.abs(logits) < float("inf")
    logits = tl.where(finite, logits, 0.0)
    if logit_cap is not None:
        logits = logit_cap * _tanh(logits / logit_cap)
    logits = tl.where(col_mask[None, :], logits, float("-inf"))
    best = tl.max(logits, 1)
    winner = tl.min(tl.where(logits == best[:, None], cols[None, :], OUTPUTS), 1)
    mass = tl.sum(tl.where(finite, tl.exp(logits - best[:, None]), float("nan")), 1)
    parts = rows * PARTS + tl.program_id(0) // tl.cdiv(n_rows, BLOCK_M)
    tl.store(best_ptr + parts, best, row_mask)
    tl.store(winner_ptr + parts, winner, row_mask)
    tl.store(mass_ptr + parts, mass, row_mask)


@triton.jit
def _merge_row(best_ptr, winner_ptr, mass_ptr, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the winning column of one row's summaries, and its probability."""
    LOWEST: tl.constexpr = -3.4028234663852886e38  # finite, as -inf minus -inf is NaN
    best = tl.full((BLOCK,), LOWEST, tl.float32)
    winner = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, PARTS, BLOCK):
        parts = start + tl.arange(0, BLOCK)
        part_best = tl.load(best_ptr + parts, parts < PARTS, LOWEST)
        part_winner = tl.load(winner_ptr + parts, parts < PARTS, 0)
        part_mass = tl.load(mass_ptr + parts, parts < PARTS, 0.0)
        winner = tl.where(part_best > best, part_winner, winner)
        higher = tl.maximum(best, part_best)
        mass = mass * tl.exp(best - higher) + part_mass * tl.exp(part_best - higher)
        best = higher
    top = tl.max(best)
    return tl.min(tl.where(best == top, winner, 0x7FFFFFFF)), 1 / tl.sum(mass * tl.exp(best - top))


@triton.jit
def merge_best_kernel(
    best_ptr,
    winner_ptr,
    mass_ptr,
    token_ids_ptr,
    x_ptr,
    gain_ptr,
    normed_ptr,
    token_ptr,
    probability_ptr,
    x_stride,
    eps,
    PARTS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Pick each row's token in one program, and store its normed input in another."""
    row = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        first = row * PARTS
        winner, probability = _merge_row(
            best_ptr + first, winner_ptr + first, mass_ptr + first, PARTS, BLOCK_PARTS
        )
        if token_ids_ptr is not None:
            winner = tl.load(token_ids_ptr + winner)
        tl.store(token_ptr + row, winner)
        tl.store(probability_ptr + row, probability)
    else:
        x_row = x_ptr + row * x_stride
        normalize_row(x_row, gain_ptr, normed_ptr + row * SIZE, eps, True, SIZE, BLOCK)


def launch(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    token_ids: Tensor | None,
    eps: float,
    logit_scale: float,
    logit_cap: float | None,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    results = _empty_results(x)
    x, gain = as_rows(x), unit_stride(gain)
    rows, size = x.shape
    if rows == 0:
        return results
    tiles = tiles or choose_tiles(rows, weight, x.dtype)
    parts = triton.cdiv(weight.shape[0], tiles.outputs)
    summaries = {
        "best_ptr": x.new_empty(rows, parts, dtype=torch.float32),
        "winner_ptr": x.new_empty(rows, parts, dtype=torch.int32),
        "mass_ptr": x.new_empty(rows, parts, dtype=torch.float32),
        "PARTS": parts,
    }
    tile_best_kernel[tile_grid(rows, weight.shape[0], tiles)](
        **projection_arguments(x, gain, weight, weight_scale, eps, tiles),
        **summaries,
        logit_scale=logit_scale,
        logit_cap=logit_cap,
    )
    normed, token, probability = results
    merge_best_kernel[(rows, 2)](
        **summaries,
        token_ids_ptr=unit_stride(token_ids),
        x_ptr=x,
        gain_ptr=gain,
        normed_ptr=normed,
        token_ptr=token,
        probability_ptr=probability,
        x_stride=x.stride(0),
        eps=eps,
        BLOCK_PARTS=min(triton.next_power_of_2(parts), _MAX_MERGED_PARTS),
        SIZE=size,
        BLOCK=norm_block(size),
        num_warps=8,
        **COMPILER_OPTIONS,
    )
    return results


def _empty_results(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape),
        x.new_empty(x.shape[:-1], dtype=torch.int64),
        x.new_empty(x.shape[:-1], dtype=torch.float32),
    )


@torch.library.custom_op("mtp_kernels::norm_argmax", mutates_args=())
def operation(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    token_ids: Tensor | None,
    eps: float,
    logit_scale: float,
    logit_cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    with launching_on(x):
        return launch(x, gain, weight, weight_scale, token_ids, eps, logit_scale, logit_cap)


operation.register_fake(_empty_results)
