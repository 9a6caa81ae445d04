"""`norm_gate`: the gates stay in fp32, and are never written out.

A weight of one row gives one gate for each row of values, all of which its program then scales.
"""

from typing import Any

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

_BLOCK_SHARED = tl.constexpr(256)  # of the values that share a gate, in a step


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
    WIDTH: tl.constexpr,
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
    gated_rows, out_rows = gated_ptr + rows[:, None] * gated_stride, out_ptr + rows[:, None] * WIDTH
    if OUTPUTS == WIDTH:
        gated = tl.load(gated_rows + cols[None, :], mask, 0.0)
    gates = project(
        x_ptr + rows * x_stride, gain_ptr, weight_ptr, scale_ptr, weight_stride, eps,
        row_mask, cols, col_mask, INPUTS, PACKING, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    if bias_ptr is not None:
        gates += tl.load(bias_ptr + cols, col_mask, 0.0).to(tl.float32)[None, :]
    if OUTPUTS == WIDTH:
        tl.store(out_rows + cols[None, :], gated.to(tl.float32) * tl.sigmoid(gates), mask)
    else:
        shares = tl.sigmoid(tl.sum(tl.where(mask, gates, 0.0), 1))[:, None]
        for start in range(0, WIDTH, _BLOCK_SHARED):
            some = start + tl.arange(0, _BLOCK_SHARED)[None, :]
            inside = row_mask[:, None] & (some < WIDTH)
            scaled = tl.load(gated_rows + some, inside, 0.0).to(tl.float32) * shares
            tl.store(out_rows + some, scaled, inside)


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
    rows, width = values.shape
    if rows == 0:
        return out
    tiles = tiles or choose_tiles(rows, weight, x.dtype)
    gate_kernel[tile_grid(rows, len(weight), tiles)](
        **projection_arguments(x, gain, weight, weight_scale, eps, tiles),
        bias_ptr=unit_stride(bias),
        gated_ptr=values,
        out_ptr=out,
        gated_stride=values.stride(0),
        WIDTH=width,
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
def _fake(x: Tensor, *others: Any) -> Tensor:
    *_, values, _eps = others
    return x.new_empty(values.shape)


accept_quantized(operation, launch)
