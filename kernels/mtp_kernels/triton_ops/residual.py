"""`linear_residual`: the product, its bias and the residual are summed in fp32 and rounded once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.dispatch import accept_quantized
from mtp_kernels.triton_ops.layout import as_rows, unit_stride
from mtp_kernels.triton_ops.projection import (
    project,
    projection_arguments,
    tile_grid,
    tile_indices,
)
from mtp_kernels.triton_ops.runtime import launching_on
from mtp_kernels.triton_ops.tiles import Tiles, choose_tiles


@triton.jit
def linear_residual_kernel(
    x_ptr,
    gain_ptr,
    weight_ptr,
    scale_ptr,
    x_stride,
    weight_stride,
    n_rows,
    eps,
    bias_ptr,
    residual_ptr,
    out_ptr,
    residual_stride,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    rows, cols = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, col_mask = rows < n_rows, cols < OUTPUTS
    mask = row_mask[:, None] & col_mask[None, :]
    residual = tl.load(residual_ptr + rows[:, None] * residual_stride + cols[None, :], mask, 0.0)
    out = project(
        x_ptr + rows * x_stride, gain_ptr, weight_ptr, scale_ptr, weight_stride, eps,
        row_mask, cols, col_mask, INPUTS, PACKING, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    if bias_ptr is not None:
        out += tl.load(bias_ptr + cols, col_mask, 0.0).to(tl.float32)[None, :]
    tl.store(out_ptr + rows[:, None] * OUTPUTS + cols[None, :], out + residual.to(tl.float32), mask)


def launch(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor,
    tiles: Tiles | None = None,
) -> Tensor:
    out = x.new_empty(residual.shape)
    residual = as_rows(residual)
    rows, outputs = residual.shape
    if rows == 0:
        return out
    tiles = tiles or choose_tiles(rows, weight, x.dtype)
    linear_residual_kernel[tile_grid(rows, outputs, tiles)](
        **projection_arguments(x, None, weight, weight_scale, 0.0, tiles),
        bias_ptr=unit_stride(bias),
        residual_ptr=residual,
        out_ptr=out,
        residual_stride=residual.stride(0),
    )
    return out


@torch.library.custom_op("mtp_kernels::linear_residual", mutates_args=())
def operation(
    x: Tensor, weight: Tensor, weight_scale: Tensor | None, bias: Tensor | None, residual: Tensor
) -> Tensor:
    with launching_on(x):
        return launch(x, weight, weight_scale, bias, residual)


@operation.register_fake
def _fake(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


accept_quantized(operation, launch)
