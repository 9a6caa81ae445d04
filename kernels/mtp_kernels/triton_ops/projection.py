"""The product that the operations share: `(rmsnorm(x) * gain) @ weight.T` for one tile.

Each program streams its own rows of the weight exactly once. The norm's statistics are gathered
in that same loop and applied to the fp32 sums afterwards, so the weight never waits for them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.compact import stored
from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.triton_ops import embedding
from mtp_kernels.triton_ops.layout import as_rows, unit_stride
from mtp_kernels.triton_ops.norm import rms_norm
from mtp_kernels.triton_ops.panels import Packing, packing_of, unpack_tile
from mtp_kernels.triton_ops.runtime import COMPILER_OPTIONS, register_option
from mtp_kernels.triton_ops.tiles import Tiles
from mtp_kernels.weight import Weight


@triton.jit
def tile_indices(n_rows, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return this program's rows and columns. Programs that share weights are neighbours."""
    row_tiles = tl.cdiv(n_rows, BLOCK_M)
    rows = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    return rows.to(tl.int64), tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def split_pairs(tile):
    """Return the even columns of a tile, and the odd ones."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def _to_fp32(weight):
    if weight.dtype == tl.int8:
        # Exact, by way of the bits of 1.5 * 2**23. The conversion instruction manages only 16
        # values a cycle on a multiprocessor, about as many as the memory delivers.
        wide = (weight.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        wide = weight.to(tl.float32)
    return wide


@triton.jit
def _vector_loop(
    x_rows,
    gain_ptr,
    panels_ptr,
    weight_rows,
    col_mask,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Return one row's products [1, N] and its sum of squares [1], all in fp32."""
    sums = tl.zeros((weight_rows.shape[0], BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.range(0, INPUTS, BLOCK_K, num_stages=STAGES):
        k, x_row = start + tl.arange(0, BLOCK_K), x_rows
        if PACKING is None:
            k, x_row = k[None, :], x_rows[:, None]
            weight = tl.load(weight_rows[:, None] + k, col_mask[:, None] & (k < INPUTS), 0.0)
        else:  # With `x` as a vector, the compiler moves it among threads, and not the weights.
            weight = unpack_tile(panels_ptr, weight_rows, start, BLOCK_K, PACKING)
        x = tl.load(x_row + k, k < INPUTS, 0.0).to(tl.float32)
        if gain_ptr is not None:
            squares += x * x
            x *= tl.load(gain_ptr + k, k < INPUTS, 0.0).to(tl.float32)
        sums += _to_fp32(weight) * x
    return tl.sum(sums, 1)[None, :], tl.sum(squares, 1)


@triton.jit
def _matrix_loop(
    x_rows,
    gain_ptr,
    panels_ptr,
    weight_rows,
    row_mask,
    col_mask,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Return a tile's products [M, N] and its rows' sums of squares [M].

    The inputs are split among the program's warps, as the batch axis of the dot. That lets a tile
    be narrow enough to fill the GPU, with neither atomics nor a buffer to clear.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    SLICE: tl.constexpr = BLOCK_K // SPLITS
    slices = tl.arange(0, SPLITS)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]
    sums = tl.zeros((SPLITS, x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    squares = tl.zeros((SPLITS, x_rows.shape[0]), tl.float32)
    shrink = tl.full((SPLITS, x_rows.shape[0]), 1.0, tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        k = start + slices
        inside = k < INPUTS
        if PACKING is None:
            weight = tl.load(weight_rows[None, :, None] + k, col_mask[None, :, None] & inside, 0.0)
        else:
            weight = unpack_tile(panels_ptr, weight_rows, start, BLOCK_K, PACKING)
            weight = tl.trans(tl.reshape(weight, (weight_rows.shape[0], SPLITS, SLICE)), 1, 0, 2)
        x = tl.load(x_rows[None, :, None] + k, row_mask[None, :, None] & inside, 0.0)
        if gain_ptr is not None:
            wide = x.to(tl.float32)
            squares += tl.sum(wide * wide, 2)
            if dtype == tl.float16:
                # An outlier times its gain would overflow. Norm by the squares seen so far, and
                # carry the sums over to that scale, as an online softmax does.
                latest = tl.rsqrt(squares / INPUTS + 1e-20)
                sums *= (latest / shrink)[:, :, None]
                shrink = latest
                wide *= shrink[:, :, None]
            x = (wide * tl.load(gain_ptr + k, inside, 0.0).to(tl.float32)).to(dtype)
        sums = tl.dot(x, tl.trans(weight.to(dtype), 0, 2, 1), sums, input_precision="ieee")
    return tl.sum(sums / shrink[:, :, None], 0), tl.sum(squares, 0)


@triton.jit
def _block_loop(
    x_rows,
    panels_ptr,
    weight_rows,
    row_mask,
    col_mask,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Return a tile's products [M, N], which the warps share out. For launches of many tiles."""
    sums = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    # The factor is 1, which ptxas can't know. It would unroll a gate's loop and an up's in full,
    # and keep the addresses that they share in some 150 more registers.
    for start in range(0, INPUTS * tl.num_programs(2), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        if PACKING is None:
            weight = tl.load(weight_rows[:, None] + k, col_mask[:, None] & (k < INPUTS), 0.0)
        else:
            weight = unpack_tile(panels_ptr, weight_rows, start, BLOCK_K, PACKING)
        x = tl.load(x_rows[:, None] + k, row_mask[:, None] & (k < INPUTS), 0.0)
        sums = tl.dot(x, tl.trans(weight.to(x.dtype)), sums, input_precision="ieee")
    return sums


@triton.jit
def multiply(
    x_rows,
    gain_ptr,
    panels_ptr,
    weight_rows,
    eps,
    row_mask,
    col_mask,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Return the fp32 product [M, N] of the rows at `x_rows` [M] and at `weight_rows` [N].

    With a `PACKING`, `weight_rows` are the numbers of rows in `panels_ptr`, and not addresses.
    """
    if x_rows.shape[0] == 1:
        out, squares = _vector_loop(
            x_rows, gain_ptr, panels_ptr, weight_rows, col_mask, INPUTS, PACKING, BLOCK_K, STAGES
        )
    elif SPLITS is None:
        tl.static_assert(gain_ptr is None, "tiles that aren't split take normed rows")
        out = _block_loop(
            x_rows, panels_ptr, weight_rows, row_mask, col_mask, INPUTS, PACKING, BLOCK_K
        )
    else:
        out, squares = _matrix_loop(
            x_rows, gain_ptr, panels_ptr, weight_rows, row_mask, col_mask,
            INPUTS, PACKING, BLOCK_K, SPLITS,
        )  # fmt: skip
    if gain_ptr is not None:
        out *= tl.rsqrt(squares / INPUTS + eps)[:, None]
    return out


@triton.jit
def load_product(product_rows, row_mask, cols, col_mask):
    """Return, in fp32, a tile of a product that an earlier launch stored."""
    mask = row_mask[:, None] & col_mask[None, :]
    return tl.load(product_rows[:, None] + cols[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def project(
    x_rows,
    gain_ptr,
    weight_ptr,
    scale_ptr,
    weight_stride,
    eps,
    row_mask,
    cols,
    col_mask,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Return the fp32 product [M, N] of the rows at `x_rows` [M] and the weight's rows `cols` [N].

    Without a gain there is no norm. Without a weight, `x_rows` already holds the product.
    """
    if weight_ptr is None:
        out = load_product(x_rows, row_mask, cols, col_mask)
    else:
        if scale_ptr is not None:
            scale = tl.load(scale_ptr + cols, col_mask, 0.0)
        weight_rows = weight_ptr + cols.to(tl.int64) * weight_stride if PACKING is None else cols
        out = multiply(
            x_rows, gain_ptr, weight_ptr, weight_rows, eps, row_mask, col_mask,
            INPUTS, PACKING, BLOCK_K, SPLITS, STAGES,
        )  # fmt: skip
        if scale_ptr is not None:
            out *= scale[None, :]
    return out


def tile_grid(rows: int, outputs: int, tiles: Tiles) -> tuple[int]:
    """Return the grid of `tile_indices`. It is flat, as only the first axis may pass 65535."""
    return (triton.cdiv(rows, tiles.rows) * triton.cdiv(outputs, tiles.outputs),)


def tile_arguments(tiles: Tiles) -> dict[str, int | None]:
    """Return the keyword arguments that give a kernel its tiles."""
    return {
        "BLOCK_M": tiles.rows,
        "BLOCK_N": tiles.outputs,
        "BLOCK_K": tiles.inputs,
        "SPLITS": tiles.warps if tiles.is_split else None,
        "STAGES": tiles.stages,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        **COMPILER_OPTIONS,
        **register_option(tiles.registers),
    }


def weight_operands(weight: Tensor) -> tuple[Tensor, int, Packing | None]:
    """Return what `project` takes for a weight: its memory, its rows' stride and any packing."""
    if isinstance(weight, QuantizedTensor):
        return weight.contents, 0, packing_of(weight)
    weight = unit_stride(stored(weight))
    return weight, weight.stride(0), None


def projection_arguments(
    x: Tensor, gain: Tensor | None, weight: Tensor, scale: Tensor | None, eps: float, tiles: Tiles
) -> dict[str, Any]:
    """Return the keyword arguments of a kernel that calls `project` on `x` [..., inputs].

    With library tiles, this computes the product and the kernel is given that instead.
    """
    x, gain, scale = as_rows(x), unit_stride(gain), unit_stride(scale)
    memory, stride, packing = weight_operands(weight)
    operands = {"gain_ptr": gain, "weight_ptr": memory, "scale_ptr": scale, "PACKING": packing}
    if tiles.library:
        x = library_linear(x if gain is None else rms_norm(x, gain, eps), weight, scale)
        operands = dict.fromkeys(operands)
    return {
        "x_ptr": x,
        **operands,
        "x_stride": x.stride(0),
        "weight_stride": stride,
        "n_rows": x.shape[0],
        "eps": eps,
        "OUTPUTS": weight.shape[0],
        "INPUTS": weight.shape[1],
        **tile_arguments(tiles),
    }


def library_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """Multiply with cuBLAS, in `x`'s dtype even under autocast, as the kernels do."""
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return Weight(library_weight(weight, scale, x.dtype), None, bias).multiply(x)


def library_weight(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the weight in `dtype`. With `out`, a GPU scales and casts with no fp32 copy."""
    if isinstance(weight, QuantizedTensor):
        return embedding.launch(weight)
    if scale is None:
        return weight.to(dtype)
    return torch.mul(weight, scale[:, None], out=torch.empty_like(weight, dtype=dtype))
