"""`norm_gate`: the gates stay in fp32, and are never written out."""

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
def gate_kernel(
    x_ptr,
    gain_ptr,
    weight_ptr,
    scale_ptr,
    x_stride,
    weight_stride,
    n_rows,
    eps,
    bias_ptr,
    gated_ptr,
    out_ptr,
    gated_stride,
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
    gated = tl.load(gated_ptr + rows[:, None] * gated_stride + cols[None, :], mask, 0.0)
    gates = project(
        x_ptr + rows * x_stride, gain_ptr, weight_ptr, scale_ptr, weight_stride, eps,
        row_mask, cols, col_mask, INPUTS, PACKING, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    if bias_ptr is not None:
        gates += tl.load(bias_ptr + cols, col_mask, 0.0).to(tl.float32)[None, :]
    out = gated.to(tl.float32) * tl.sigmoid(gates)
    tl.store(out_ptr + rows[:, None] * OUTPUTS + cols[None, :], out, mask)


def launch(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    values: Tensor,
    eps: float,
    tiles: Tiles | None = None,
) -> Tensor:
    out = x.new_empty(values.shape)
    values = as_rows(values)
    rows, outputs = values.shape
    if rows == 0:
        return out
    tiles = tiles or choose_tiles(rows, weight, x.dtype)
    gate_kernel[tile_grid(rows, outputs, tiles)](
        **projection_arguments(x, gain, weight, weight_scale, eps, tiles),
        bias_ptr=unit_stride(bias),
        gated_ptr=values,
        out_ptr=out,
        gated_stride=values.stride(0),
    )
    return out


@torch.library.custom_op("mtp_kernels::norm_gate", mutates_args=())
def operation(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    values: Tensor,
    eps: float,
) -> Tensor:
    with launching_on(x):
        return launch(x, gain, weight, weight_scale, bias, values, eps)


@operation.register_fake
def _fake(x: Tensor, gain: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


accept_quantized(operation, launch)
