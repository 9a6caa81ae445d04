"""`norm_swiglu`: each program takes matching gate and up rows, so neither is written out."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.layout import restack
from mtp_kernels.triton_ops.projection import (
    project,
    projection_arguments,
    split_pairs,
    tile_grid,
    tile_indices,
)
from mtp_kernels.triton_ops.runtime import launching_on
from mtp_kernels.triton_ops.tiles import Tiles, choose_tiles


@triton.jit
def swiglu_kernel(
    x_ptr,
    gain_ptr,
    weight_ptr,
    scale_ptr,
    x_stride,
    weight_stride,
    n_rows,
    eps,
    out_ptr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    WIDTH: tl.constexpr = OUTPUTS // 2
    rows, lanes = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, col_mask = rows < n_rows, lanes < OUTPUTS
    cols = lanes // 2 + lanes % 2 * WIDTH  # gate, up, gate, up, ...
    product = project(
        x_ptr + rows * x_stride, gain_ptr, weight_ptr, scale_ptr, weight_stride, eps,
        row_mask, cols, col_mask, INPUTS, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    gate, up = split_pairs(product)
    _, units = tile_indices(n_rows, BLOCK_M, BLOCK_N // 2)
    mask = row_mask[:, None] & (units < WIDTH)[None, :]
    tl.store(out_ptr + rows[:, None] * WIDTH + units[None, :], gate * tl.sigmoid(gate) * up, mask)


def launch(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    eps: float,
    tiles: Tiles | None = None,
) -> Tensor:
    out = _empty_result(x, gain, weight)
    rows = x.shape[:-1].numel()
    if rows == 0:
        return out
    tiles = tiles or choose_tiles(rows, weight, x.dtype)
    swiglu_kernel[tile_grid(rows, weight.shape[0], tiles)](
        **projection_arguments(x, gain, weight, weight_scale, eps, tiles), out_ptr=out
    )
    return out


def _empty_result(x: Tensor, gain: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0] // 2)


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
    if gate_bias is not None or up_bias is not None:
        raise NotImplementedError("the kernel takes no biases")
    weight = restack(gate_weight, up_weight)
    assert weight is not None
    with launching_on(x):
        return launch(x, gain, weight, restack(gate_scale, up_scale), eps)


@operation.register_fake
def _fake(x: Tensor, gain: Tensor, gate_weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], gate_weight.shape[0])
