"""`norm_linear`: the product's tiles, then one more program for each row's normed input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.dispatch import accept_quantized
from mtp_kernels.triton_ops.layout import as_rows, unit_stride
from mtp_kernels.triton_ops.norm import norm_block, normalize_row, rms_norm
from mtp_kernels.triton_ops.projection import (
    library_linear,
    project,
    projection_arguments,
    tile_grid,
    tile_indices,
)
from mtp_kernels.triton_ops.runtime import launching_on
from mtp_kernels.triton_ops.tiles import Tiles, choose_tiles


@triton.jit
def norm_linear_kernel(
    x_ptr,
    gain_ptr,
    weight_ptr,
    scale_ptr,
    x_stride,
    weight_stride,
    n_rows,
    eps,
    bias_ptr,
    normed_ptr,
    out_ptr,
    BLOCK_NORM: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    tiles = tl.num_programs(0) - n_rows
    if tl.program_id(0) < tiles:
        rows, cols = tile_indices(n_rows, BLOCK_M, BLOCK_N)
        row_mask, col_mask = rows < n_rows, cols < OUTPUTS
        out = project(
            x_ptr + rows * x_stride, gain_ptr, weight_ptr, scale_ptr, weight_stride, eps,
            row_mask, cols, col_mask, INPUTS, PACKING, BLOCK_K, SPLITS, STAGES,
        )  # fmt: skip
        if bias_ptr is not None:
            out += tl.load(bias_ptr + cols, col_mask, 0.0).to(tl.float32)[None, :]
        mask = row_mask[:, None] & col_mask[None, :]
        tl.store(out_ptr + rows[:, None] * OUTPUTS + cols[None, :], out, mask)
    else:
        row = (tl.program_id(0) - tiles).to(tl.int64)
        normed_row = normed_ptr + row * INPUTS
        normalize_row(x_ptr + row * x_stride, gain_ptr, normed_row, eps, True, INPUTS, BLOCK_NORM)


def launch(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    eps: float,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Tensor]:
    rows, outputs = x.shape[:-1].numel(), weight.shape[0]
    if rows == 0:
        return _empty_results(x, gain, weight)
    tiles = tiles or choose_tiles(rows, weight, x.dtype)
    if tiles.library:
        normed = rms_norm(as_rows(x), unit_stride(gain), eps)
        out = library_linear(normed, weight, weight_scale, bias)
        return normed.view(x.shape), out.view(*x.shape[:-1], outputs)
    normed, out = _empty_results(x, gain, weight)
    (programs,) = tile_grid(rows, outputs, tiles)
    norm_linear_kernel[(programs + rows,)](
        **projection_arguments(x, gain, weight, weight_scale, eps, tiles),
        bias_ptr=unit_stride(bias),
        normed_ptr=normed,
        out_ptr=out,
        BLOCK_NORM=norm_block(x.shape[-1]),
    )
    return normed, out


def _empty_results(
    x: Tensor, gain: Tensor | None, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(*x.shape[:-1], weight.shape[0])


@torch.library.custom_op("mtp_kernels::norm_linear", mutates_args=())
def operation(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    with launching_on(x):
        return launch(x, gain, weight, weight_scale, bias, eps)


operation.register_fake(_empty_results)
accept_quantized(operation, launch)
