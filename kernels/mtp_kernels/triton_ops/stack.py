"""`project` for two or three matrices, read where they lie as if they were stacked.

`SECOND` and `THIRD` are the columns of the product at which those matrices begin.

Quantised matrices may differ in format, and their rows are read a panel at a time, not in the pairs
that RoPE and SwiGLU need. So one launch stores their product, and the caller's finishes it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.settings import Norm
from mtp_kernels.triton_ops.layout import as_rows, unit_stride
from mtp_kernels.triton_ops.norm import rms_norm
from mtp_kernels.triton_ops.panels import Packing
from mtp_kernels.triton_ops.projection import (
    library_weight,
    load_product,
    multiply,
    project,
    tile_arguments,
    tile_grid,
    tile_indices,
    weight_operands,
)
from mtp_kernels.triton_ops.runtime import launching_on
from mtp_kernels.triton_ops.tiles import LIBRARY, Tiles, choose_tiles
from mtp_kernels.weight import Weight

# A kernel's name for each matrix -> the matrix and its int8 scale, in the product's order
Stack = Mapping[str, tuple[Tensor, Tensor | None]]


@triton.jit
def load_stack(
    first_ptr, second_ptr, third_ptr, cols, col_mask, SECOND: tl.constexpr, THIRD: tl.constexpr
):
    """Return the fp32 entries `cols` [N] of stacked vectors. A missing vector counts as zeros."""
    out = tl.zeros(cols.shape, tl.float32)
    if first_ptr is not None:
        out += tl.load(first_ptr + cols, col_mask & (cols < SECOND), 0.0).to(tl.float32)
    if second_ptr is not None:
        inside = col_mask & (cols >= SECOND) & (cols < THIRD)
        out += tl.load(second_ptr + (cols - SECOND), inside, 0.0).to(tl.float32)
    if third_ptr is not None:
        out += tl.load(third_ptr + (cols - THIRD), col_mask & (cols >= THIRD), 0.0).to(tl.float32)
    return out


@triton.jit
def _row_addresses(weight_ptr, rows, stride):
    SIZE: tl.constexpr = weight_ptr.dtype.element_ty.primitive_bitwidth // 8
    return weight_ptr.to(tl.int64) + rows.to(tl.int64) * stride * SIZE


@triton.jit
def project_stack(
    x_rows,
    gain_ptr,
    first_ptr,
    second_ptr,
    third_ptr,
    first_scale_ptr,
    second_scale_ptr,
    third_scale_ptr,
    first_stride,
    second_stride,
    third_stride,
    eps,
    row_mask,
    cols,
    col_mask,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    ALIGNED: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Return the fp32 product [M, N] of the rows at `x_rows` [M] and the stack's rows `cols` [N].

    Without matrices, `x_rows` already holds the product.
    """
    if first_ptr is None:
        out = load_product(x_rows, row_mask, cols, col_mask)
    else:
        if first_scale_ptr is not None:
            scale = load_stack(
                first_scale_ptr, second_scale_ptr, third_scale_ptr, cols, col_mask, SECOND, THIRD
            )
        # Chosen as integers: AMD's compiler fails on a choice between tensors of pointers.
        addresses = tl.where(
            cols < SECOND,
            _row_addresses(first_ptr, cols, first_stride),
            _row_addresses(second_ptr, cols - SECOND, second_stride),
        )
        if third_ptr is not None:
            third = _row_addresses(third_ptr, cols - THIRD, third_stride)
            addresses = tl.where(cols < THIRD, addresses, third)
        weight_rows = addresses.to(first_ptr.dtype)
        if ALIGNED:  # The compiler forgets that on the way, and would load single elements.
            weight_rows = tl.multiple_of(weight_rows, 16)
        out = multiply(
            x_rows, gain_ptr, None, weight_rows, eps, row_mask, col_mask,
            INPUTS, None, BLOCK_K, SPLITS, STAGES,
        )  # fmt: skip
        if first_scale_ptr is not None:
            out *= scale[None, :]
    return out


@triton.jit
def _project_matrix(
    x_rows, gain_ptr, weight_ptr, scale_ptr, bias_ptr, stride, eps, row_mask, cols, col_mask,
    MATRICES: tl.constexpr, NUMBER: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    # Triton 3.6 passes on only a constant that has a name, and a loop can't declare one.
    PACKING: tl.constexpr = MATRICES.packings[NUMBER]
    out = project(
        x_rows, gain_ptr, weight_ptr, scale_ptr, stride, eps, row_mask, cols, col_mask,
        INPUTS, PACKING, BLOCK_K, SPLITS, STAGES,
    )  # fmt: skip
    if bias_ptr is not None:
        out += tl.load(bias_ptr + cols, col_mask, 0.0).to(tl.float32)[None, :]
    return out


@triton.jit
def mixed_product_kernel(
    x_ptr,
    gain_ptr,
    weight_ptrs,
    scale_ptrs,
    bias_ptrs,
    out_ptr,
    x_stride,
    weight_strides,
    n_rows,
    eps,
    MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Store the product of matrices in any formats. Each has whole tiles of its own."""
    rows, lanes = tile_indices(n_rows, BLOCK_M, BLOCK_N)
    row_mask, tile = rows < n_rows, tl.program_id(0) // tl.cdiv(n_rows, BLOCK_M)
    for i in tl.static_range(len(weight_ptrs)):
        if (tile >= MATRICES.tiles[i]) & (tile < MATRICES.tiles[i + 1]):
            cols = lanes - MATRICES.tiles[i] * BLOCK_N
            col_mask = cols < MATRICES.columns[i + 1] - MATRICES.columns[i]
            product = _project_matrix(
                x_ptr + rows * x_stride, gain_ptr, weight_ptrs[i], scale_ptrs[i], bias_ptrs[i],
                weight_strides[i], eps, row_mask, cols, col_mask,
                MATRICES, i, INPUTS, BLOCK_K, SPLITS, STAGES,
            )  # fmt: skip
            offsets = rows[:, None] * OUTPUTS + MATRICES.columns[i] + cols[None, :]
            tl.store(out_ptr + offsets, product, row_mask[:, None] & col_mask[None, :])


@dataclass(frozen=True)
class _Matrices:
    packings: tuple[Packing | None, ...]
    columns: tuple[int, ...]  # where each begins in the product, and where the last ends
    tiles: tuple[int, ...]  # likewise


def mixed_product(
    x: Tensor,
    gain: Tensor | None,
    weights: Sequence[Weight],
    eps: float,
    tiles: Tiles,
    dtype: torch.dtype,
) -> Tensor:
    """Return the products of `x` [rows, inputs], end to end and in `dtype`, by one launch."""
    memories, strides, packings = zip(*(weight_operands(w.data) for w in weights), strict=True)
    scales = tuple(unit_stride(weight.scale) for weight in weights)
    biases = tuple(unit_stride(weight.bias) for weight in weights)
    columns = (0, *accumulate(weight.outputs for weight in weights))
    firsts = (0, *accumulate(triton.cdiv(weight.outputs, tiles.outputs) for weight in weights))
    product = x.new_empty(len(x), columns[-1], dtype=dtype)
    mixed_product_kernel[tile_grid(len(x), firsts[-1] * tiles.outputs, tiles)](
        x, gain, memories, scales, biases, product, x.stride(0), strides, len(x), eps,
        _Matrices(packings, columns, firsts), columns[-1], x.shape[1], **tile_arguments(tiles),
    )  # fmt: skip
    return product


def products(x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor:
    """Do `Ops.project`: each matrix's product is written where it belongs."""
    rows, gain, outputs = as_rows(x), unit_stride(norm.gain), sum(w.outputs for w in weights)
    tiles = choose_tiles(len(rows), leader_of([w.data for w in weights]), x.dtype, outputs)
    with launching_on(x):
        if tiles.library:
            out = _library_product(rms_norm(rows, gain, norm.eps), weights)
        else:
            out = mixed_product(rows, gain, weights, norm.eps, tiles, x.dtype)
    return out.view(*x.shape[:-1], outputs)


def leader_of(matrices: Sequence[Tensor]) -> Tensor:
    """Return the one to choose tiles for. A float matrix can take a quantised one's."""
    return next((m for m in matrices if isinstance(m, QuantizedTensor)), matrices[0])


def choose_stack_tiles(x: Tensor, stack: Stack) -> Tiles:
    weights = [weight for weight, _ in stack.values()]
    return choose_tiles(x.shape[:-1].numel(), leader_of(weights), x.dtype, sum(map(len, weights)))


def stack_arguments(
    x: Tensor, gain: Tensor, stack: Stack, eps: float, tiles: Tiles
) -> tuple[dict[str, Any], Tiles]:
    """Return the keyword arguments and tiles of a kernel that calls `project_stack` on `x`.

    With library tiles or a quantised matrix, this computes the product and the kernel is given that
    instead, with library tiles.
    """
    x, gain = as_rows(x), unit_stride(gain)
    weights = [Weight(*parts) for parts in stack.values()]
    if tiles.library:
        product = _library_product(rms_norm(x, gain, eps), weights)
        return product_arguments(product, stack, eps, tiles), tiles
    if any(isinstance(weight.data, QuantizedTensor) for weight in weights):
        product = mixed_product(x, gain, weights, eps, tiles, torch.float32)
        return product_arguments(product, stack, eps, LIBRARY), LIBRARY
    arguments = _input_arguments(x, gain, eps, tiles)
    for name, (weight, scale) in stack.items():
        weight = unit_stride(weight)
        arguments[f"{name}_weight_ptr"] = weight
        arguments[f"{name}_scale_ptr"] = unit_stride(scale)
        arguments[f"{name}_stride"] = weight.stride(0)
        if weight.data_ptr() % 16 or weight.stride(0) * weight.itemsize % 16:
            arguments["ALIGNED"] = False
    return arguments, tiles


def product_arguments(product: Tensor, stack: Stack, eps: float, tiles: Tiles) -> dict[str, Any]:
    """Return the same arguments for a kernel that only finishes `product` [rows, outputs]."""
    unused = (f"{name}_{part}" for name in stack for part in ("weight_ptr", "scale_ptr", "stride"))
    return _input_arguments(product, None, eps, tiles) | dict.fromkeys(unused)


def _input_arguments(x: Tensor, gain: Tensor | None, eps: float, tiles: Tiles) -> dict[str, Any]:
    return {
        "x_ptr": x,
        "gain_ptr": gain,
        "x_stride": x.stride(0),
        "n_rows": x.shape[0],
        "eps": eps,
        "ALIGNED": True,  # every row of every matrix begins at a multiple of 16 bytes
        "INPUTS": x.shape[1],
        **tile_arguments(tiles),
    }


def _library_product(x: Tensor, weights: Sequence[Weight]) -> Tensor:
    """Have cuBLAS write each matrix's columns in place. With `out`, autocast changes nothing."""
    widths = [weight.outputs for weight in weights]
    product = x.new_empty(len(x), sum(widths))
    columns = product.split_with_sizes(widths, 1)
    for weight, out in zip(weights, columns, strict=True):
        matrix, scale, bias = weight.tensors
        torch.mm(x, library_weight(matrix, scale, x.dtype).T, out=out)
        if bias is not None:
            out += bias
    return product
