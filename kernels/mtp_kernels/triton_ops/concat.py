"""`norm_concat_linear`: one launch for few rows, in which the concatenation is never built."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.triton_ops import linear
from mtp_kernels.triton_ops.dispatch import accept_quantized
from mtp_kernels.triton_ops.layout import as_rows, unit_stride
from mtp_kernels.triton_ops.norm import norm_block, normalize_row
from mtp_kernels.triton_ops.projection import (
    library_linear,
    project,
    tile_arguments,
    tile_grid,
    tile_indices,
)
from mtp_kernels.triton_ops.runtime import COMPILER_OPTIONS, launching_on
from mtp_kernels.triton_ops.tiles import Tiles, choose_tiles


# Positions are often slices, whose changing alignment must not cause a new compilation.
@triton.jit(do_not_specialize=["positions_ptr", "positions_stride"])
def concat_linear_kernel(
    embeds_ptr,
    hidden_ptr,
    embed_gain_ptr,
    hidden_gain_ptr,
    weight_ptr,
    scale_ptr,
    positions_ptr,
    out_ptr,
    embeds_stride,
    hidden_stride,
    weight_stride,
    positions_stride,
    n_rows,
    eps,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    rows, cols = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, col_mask = rows < n_rows, cols < SIZE
    if positions_ptr is not None:
        positions = tl.load(positions_ptr + rows * positions_stride, row_mask, 0)
    from_embeds = project(
        embeds_ptr + rows * embeds_stride, embed_gain_ptr, weight_ptr, scale_ptr,
        weight_stride, eps, row_mask, cols, col_mask, SIZE, None, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    from_hidden = project(
        hidden_ptr + rows * hidden_stride, hidden_gain_ptr, weight_ptr + SIZE, scale_ptr,
        weight_stride, eps, row_mask, cols, col_mask, SIZE, None, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    if positions_ptr is not None:
        from_embeds = tl.where(positions[:, None] == 0, 0.0, from_embeds)
    mask = row_mask[:, None] & col_mask[None, :]
    tl.store(out_ptr + rows[:, None] * SIZE + cols[None, :], from_embeds + from_hidden, mask)


@triton.jit(do_not_specialize=["positions_ptr", "positions_stride"])
def norm_concat_kernel(
    embeds_ptr,
    hidden_ptr,
    embed_gain_ptr,
    hidden_gain_ptr,
    positions_ptr,
    out_ptr,
    embeds_stride,
    hidden_stride,
    positions_stride,
    eps,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    out_ptr += row * 2 * SIZE
    if tl.program_id(1) == 0:
        keep = True
        if positions_ptr is not None:
            keep = tl.load(positions_ptr + row * positions_stride) != 0
        embeds_row = embeds_ptr + row * embeds_stride
        normalize_row(embeds_row, embed_gain_ptr, out_ptr, eps, keep, SIZE, BLOCK)
    else:
        hidden_row = hidden_ptr + row * hidden_stride
        normalize_row(hidden_row, hidden_gain_ptr, out_ptr + SIZE, eps, True, SIZE, BLOCK)


def launch(
    embeds: Tensor,
    hidden: Tensor,
    embed_gain: Tensor,
    hidden_gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    positions: Tensor | None,
    eps: float,
    tiles: Tiles | None = None,
) -> Tensor:
    shape = embeds.shape
    embeds, hidden, weight = as_rows(embeds), as_rows(hidden), unit_stride(weight)
    positions = None if positions is None else positions.reshape(-1)
    rows, size = embeds.shape
    if rows == 0:
        return embeds.new_empty(shape)
    # A block may straddle the two halves, so a quantised weight needs them joined.
    is_quantized = isinstance(weight, QuantizedTensor)
    tiles = tiles or choose_tiles(rows, weight if is_quantized else weight[:, :size], embeds.dtype)
    arguments = {
        "embeds_ptr": embeds,
        "hidden_ptr": hidden,
        "embed_gain_ptr": unit_stride(embed_gain),
        "hidden_gain_ptr": unit_stride(hidden_gain),
        "positions_ptr": positions,
        "embeds_stride": embeds.stride(0),
        "hidden_stride": hidden.stride(0),
        "positions_stride": 0 if positions is None else positions.stride(0),
        "eps": eps,
        "SIZE": size,
    }
    if tiles.library or is_quantized:
        joined = embeds.new_empty(rows, 2 * size)
        norm_concat_kernel[(rows, 2)](
            **arguments, out_ptr=joined, BLOCK=norm_block(size), **COMPILER_OPTIONS
        )
        if tiles.library:
            return library_linear(joined, weight, weight_scale).view(shape)
        return linear.launch(joined, None, weight, None, None, eps, tiles)[1].view(shape)
    out = embeds.new_empty(shape)
    concat_linear_kernel[tile_grid(rows, size, tiles)](
        **arguments,
        **tile_arguments(tiles),
        weight_ptr=weight,
        scale_ptr=unit_stride(weight_scale),
        out_ptr=out,
        weight_stride=weight.stride(0),
        n_rows=rows,
    )
    return out


@torch.library.custom_op("mtp_kernels::norm_concat_linear", mutates_args=())
def operation(
    embeds: Tensor,
    hidden: Tensor,
    embed_gain: Tensor,
    hidden_gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    positions: Tensor | None,
    eps: float,
) -> Tensor:
    with launching_on(embeds):
        return launch(embeds, hidden, embed_gain, hidden_gain, weight, weight_scale, positions, eps)


@operation.register_fake
def _fake(embeds: Tensor, *_: object) -> Tensor:
    return embeds.new_empty(embeds.shape)


accept_quantized(operation, launch)
