"""`norm_topk`: each tile of scores leaves only a summary, and a second launch merges those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.dispatch import accept_quantized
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


@triton.jit(do_not_specialize=["tokens"])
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
    noise_ptr,
    noise_sequence_stride,
    noise_token_stride,
    tokens,
    logit_scale,
    logit_cap,
    sharpness,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Store a tile's K best scores and columns [rows, K, PARTS], and sum(exp(score - best))."""
    rows, cols = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, col_mask = rows < n_rows, cols < OUTPUTS
    logits = project(
        x_ptr + rows * x_stride, gain_ptr, weight_ptr, scale_ptr, weight_stride, eps,
        row_mask, cols, col_mask, INPUTS, PACKING, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    logits *= logit_scale
    # Bad values show only in the mass, so that there is always a real column to win.
    finite = tl.abs(logits) < float("inf")
    logits = tl.where(finite, logits, 0.0)
    if logit_cap is not None:
        logits = logit_cap * _tanh(logits / logit_cap)
    scores = logits * sharpness
    if noise_ptr is not None:
        noise_rows = rows // tokens * noise_sequence_stride + rows % tokens * noise_token_stride
        inside = row_mask[:, None] & col_mask[None, :]
        noise = tl.load(noise_ptr + noise_rows[:, None] + cols[None, :], inside, 0.0)
        finite &= tl.abs(noise) < float("inf")
        scores += tl.where(finite, noise, 0.0)
    scores = tl.where(col_mask[None, :], scores, float("-inf"))
    part = tl.program_id(0) // tl.cdiv(n_rows, BLOCK_M)
    for place in tl.static_range(K):
        best = tl.max(scores, 1)
        winner = tl.min(tl.where(scores == best[:, None], cols[None, :], OUTPUTS), 1)
        if place == 0:
            mass = tl.sum(tl.where(finite, tl.exp(scores - best[:, None]), float("nan")), 1)
            tl.store(mass_ptr + rows * PARTS + part, mass, row_mask)
        tl.store(best_ptr + (rows * K + place) * PARTS + part, best, row_mask)
        tl.store(winner_ptr + (rows * K + place) * PARTS + part, winner, row_mask)
        scores = tl.where(cols[None, :] == winner[:, None], float("-inf"), scores)


@triton.jit
def _next_part(best_ptr, ceiling, last, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the best score and the number of the part that ranks next after part `last`."""
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    numbers = tl.full((BLOCK,), PARTS, tl.int32)
    for start in range(0, PARTS, BLOCK):
        parts = start + tl.arange(0, BLOCK)
        scores = tl.load(best_ptr + parts, parts < PARTS, float("-inf"))
        is_later = (scores < ceiling) | ((scores == ceiling) & (parts > last))
        is_better = is_later & (scores > best)
        best, numbers = tl.where(is_better, scores, best), tl.where(is_better, parts, numbers)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, numbers, PARTS))


@triton.jit
def _merge_row(
    best_ptr, winner_ptr, mass_ptr, K: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr
):
    """Return a row's K best columns and their probabilities, in the first of 8 lanes.

    They lie in the K parts that have the best scores.
    """
    places = tl.arange(0, 8)
    top, part = _next_part(best_ptr, float("inf"), -1, PARTS, BLOCK)
    ceiling, chosen = top, tl.where(places == 0, part, PARTS)
    for place in range(1, K):
        ceiling, part = _next_part(best_ptr, ceiling, part, PARTS, BLOCK)
        chosen = tl.where(places == place, part, chosen)
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, PARTS, BLOCK):
        parts = start + tl.arange(0, BLOCK)
        part_best = tl.load(best_ptr + parts, parts < PARTS, float("-inf"))
        mass += tl.load(mass_ptr + parts, parts < PARTS, 0.0) * tl.exp(part_best - top)

    offsets = places[:, None] * PARTS + chosen[None, :]
    inside = (places < K)[:, None] & (chosen < PARTS)[None, :]
    scores = tl.load(best_ptr + offsets, inside, float("-inf"))
    columns = tl.load(winner_ptr + offsets, inside, 0)
    winners, bests = tl.zeros((8,), tl.int32), tl.full((8,), float("-inf"), tl.float32)
    for place in range(K):
        best = tl.max(scores)
        winner = tl.min(tl.where(scores == best, columns, 0x7FFFFFFF))
        winners = tl.where(places == place, winner, winners)
        bests = tl.where(places == place, best, bests)
        scores = tl.where(columns == winner, float("-inf"), scores)
    return winners, tl.exp(bests - top) / tl.sum(mass)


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
    K: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Pick each row's tokens in one program, and store its normed input in another."""
    row = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        first, places = row * K * PARTS, tl.arange(0, 8)
        winners, probabilities = _merge_row(
            best_ptr + first, winner_ptr + first, mass_ptr + row * PARTS, K, PARTS, BLOCK_PARTS
        )
        if token_ids_ptr is not None:
            winners = tl.load(token_ids_ptr + winners, places < K)
        tl.store(token_ptr + row * K + places, winners, places < K)
        tl.store(probability_ptr + row * K + places, probabilities, places < K)
    else:
        x_row = x_ptr + row * x_stride
        normalize_row(x_row, gain_ptr, normed_ptr + row * SIZE, eps, True, SIZE, BLOCK)


def launch(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    token_ids: Tensor | None,
    noise: Tensor | None,
    eps: float,
    k: int,
    logit_scale: float,
    logit_cap: float | None,
    temperature: float,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    results, tokens = _empty_results(x, k), x.shape[-2] if x.ndim > 1 else 1
    x, gain = as_rows(x), unit_stride(gain)
    rows, size = x.shape
    if rows == 0:
        return results
    if noise is not None:  # The tokens of a sequence often share theirs, which is not copied.
        noise = unit_stride(noise.reshape(-1, tokens, weight.shape[0]))
    tiles = tiles or choose_tiles(rows, weight, x.dtype)
    parts = triton.cdiv(weight.shape[0], tiles.outputs)
    summaries = {
        "best_ptr": x.new_empty(rows, k, parts, dtype=torch.float32),
        "winner_ptr": x.new_empty(rows, k, parts, dtype=torch.int32),
        "mass_ptr": x.new_empty(rows, parts, dtype=torch.float32),
        "K": k,
        "PARTS": parts,
    }
    tile_best_kernel[tile_grid(rows, weight.shape[0], tiles)](
        **projection_arguments(x, gain, weight, weight_scale, eps, tiles),
        **summaries,
        logit_scale=logit_scale,
        logit_cap=logit_cap,
        sharpness=1 / temperature,
        noise_ptr=noise,
        noise_sequence_stride=0 if noise is None else noise.stride(0),
        noise_token_stride=0 if noise is None else noise.stride(1),
        tokens=tokens,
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


def _empty_results(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape),
        x.new_empty(*x.shape[:-1], k, dtype=torch.int64),
        x.new_empty(*x.shape[:-1], k, dtype=torch.float32),
    )


@torch.library.custom_op("mtp_kernels::norm_topk", mutates_args=())
def operation(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    token_ids: Tensor | None,
    noise: Tensor | None,
    eps: float,
    k: int,
    logit_scale: float,
    logit_cap: float | None,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    with launching_on(x):
        return launch(
            x,
            gain,
            weight,
            weight_scale,
            token_ids,
            noise,
            eps,
            k,
            logit_scale,
            logit_cap,
            temperature,
        )


@operation.register_fake
def _fake(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    token_ids: Tensor | None,
    noise: Tensor | None,
    eps: float,
    k: int,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_results(x, k)


accept_quantized(operation, launch)
