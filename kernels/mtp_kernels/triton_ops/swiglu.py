"""`norm_swiglu`: each program takes matching gate and up rows, so neither is written out."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.dispatch import accept_quantized
from mtp_kernels.triton_ops.layout import unit_stride
from mtp_kernels.triton_ops.projection import split_pairs, tile_grid, tile_indices
from mtp_kernels.triton_ops.runtime import launching_on
from mtp_kernels.triton_ops.stack import (
    choose_stack_tiles,
    load_stack,
    project_stack,
    stack_arguments,
)
from mtp_kernels.triton_ops.tiles import Tiles


@triton.jit
def swiglu_kernel(
    x_ptr,
    gain_ptr,
    gate_weight_ptr,
    up_weight_ptr,
    gate_scale_ptr,
    up_scale_ptr,
    x_stride,
    gate_stride,
    up_stride,
    n_rows,
    eps,
    gate_bias_ptr,
    up_bias_ptr,
    out_ptr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    OUTPUTS: tl.constexpr = 2 * WIDTH
    rows, lanes = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, col_mask = rows < n_rows, lanes < OUTPUTS
    cols = lanes // 2 + lanes % 2 * WIDTH  # gate, up, gate, up, ...
    product = project_stack(
        x_ptr + rows * x_stride, gain_ptr, gate_weight_ptr, up_weight_ptr, None,
        gate_scale_ptr, up_scale_ptr, None, gate_stride, up_stride, None, eps,
        row_mask, cols, col_mask, WIDTH, OUTPUTS, ALIGNED, INPUTS, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    bias = load_stack(gate_bias_ptr, up_bias_ptr, None, cols, col_mask, WIDTH, OUTPUTS)
    gate, up = split_pairs(product + bias[None, :])
    _, units = tile_indices(n_rows, BLOCK_M, BLOCK_N // 2)
    mask = row_mask[:, None] & (units < WIDTH)[None, :]
    tl.store(out_ptr + rows[:, None] * WIDTH + units[None, :], gate * tl.sigmoid(gate) * up, mask)


def launch(
    x: Tensor,
    gain: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_scale: Tensor | None,
    up_scale: Tensor | None,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    eps: float,
    tiles: Tiles | None = None,
) -> Tensor:
    out = _empty_result(x, gain, gate_weight)
    rows, width = x.shape[:-1].numel(), len(gate_weight)
    if rows == 0:
        return out
    stack = {"gate": (gate_weight, gate_scale), "up": (up_weight, up_scale)}
    arguments, tiles = stack_arguments(x, gain, stack, eps, tiles or choose_stack_tiles(x, stack))
    swiglu_kernel[tile_grid(rows, 2 * width, tiles)](
        **arguments,
        gate_bias_ptr=unit_stride(gate_bias),
        up_bias_ptr=unit_stride(up_bias),
        out_ptr=out,
        WIDTH=width,
    )
    return out


def _empty_result(x: Tensor, gain: Tensor, gate_weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], gate_weight.shape[0])


@torch.library.custom_op("mtp_kernels::norm_swiglu", mutates_args=())
def operation(
    x: Tensor,
    gain: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_scale: Tensor | None,
    up_scale: Tensor | None,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    eps: float,
) -> Tensor:
    with launching_on(x):
        return launch(
            x, gain, gate_weight, up_weight, gate_scale, up_scale, gate_bias, up_bias, eps
        )


operation.register_fake(_empty_result)
accept_quantized(operation, launch)
