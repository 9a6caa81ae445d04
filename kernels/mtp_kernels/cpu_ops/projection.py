"""The product that all but attention share: `(rmsnorm(x) * gain) @ weight.T`, a job at a time.

A job is some columns for a block of rows. Each thread normalises and packs the block for itself,
which saves a barrier and leaves it in that thread's cache. The weight is read where it lies.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mtp_kernels.cpu_ops.memory import Record, fields, floats
from mtp_kernels.cpu_ops.operands import ROWS, VECTOR, Operands, tokens_at
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.tiles import STEP_INPUTS, TILE_ROWS, dot
from mtp_kernels.cpu_ops.vector import (
    BF16,
    ROUNDING,
    VECTOR_BYTES,
    evens,
    full,
    load,
    load_some,
    load_stored,
    odds,
    rounded_pairs,
    store,
    store_some,
    total,
)

COLUMNS = 16  # in a job: a cache line of each row's result
_BLOCK_BYTES = 1 << 18  # of packed rows, which stay in the second-level cache
_PREFETCH_BYTES = 8192

_PART = fields("size", x=ROWS, gain=VECTOR)
# A row is one part, or two that are normalised apart and joined. `normed` gets a copy of it.
INPUT = fields("size block_rows", first=_PART, second=_PART, normed=ROWS, eps=np.float64)


def describe_input(
    operands: Operands,
    parts: Sequence[tuple[Tensor, Tensor | None]],
    eps: float,
    columns: int,
    normed: Tensor | None = None,
) -> tuple[tuple[Any, ...], int]:
    """Return an `INPUT` of rows and gains, and the scratch for jobs of `columns` products."""
    size = sum(x.shape[1] for x, _ in parts)
    block_rows = TILE_ROWS * min(max(_BLOCK_BYTES // (4 * size * TILE_ROWS), 4), 16)
    described = [(x.shape[1], operands.rows(x), operands.vector(gain)) for x, gain in parts]
    first, second, *_ = *described, (0, (0, 0), (0, 0))
    rows = min(block_rows, len(parts[0][0])) + 1
    scratch = 4 * rows * (size + columns + 64)
    return (size, block_rows, first, second, operands.rows(normed), eps), scratch


@kernel
def ceil_div(amount: int, unit: int) -> int:
    return (amount + unit - 1) // unit


@kernel
def count_blocks(step: Record) -> int:
    return ceil_div(tokens_at(step.tokens).count, step.input.block_rows)


@kernel
def normalize(x: int, size: int, gain: Record, eps: float, out: int) -> None:
    """Store `rmsnorm(x) * gain`, or without a gain, a copy."""
    if not gain.address:
        for i in range(0, size, LANES):
            store_some(out + 4 * i, load_some(x + 4 * i, size - i), size - i)
        return
    squares = full(0)
    for i in range(0, size, LANES):
        values = load_some(x + 4 * i, size - i)
        squares = squares + values * values
    scale = full(1 / np.sqrt(total(squares) / size + eps))
    for i in range(0, size, LANES):
        gains = load_stored(gain.address, gain.kind, i, size - i)
        store_some(out + 4 * i, load_some(x + 4 * i, size - i) * scale * gains, size - i)


@kernel
def _padded_size(source: Record) -> int:
    return ceil_div(source.size, 32) * 32


@kernel
def _tile_height(rows: int) -> int:
    return ceil_div(rows, ceil_div(rows, TILE_ROWS))


@kernel
def _pack_row(line: int, size: int, kind: int, out: int, stride: int) -> None:
    """Spread a row's vectors `stride` apart, in the order in which `dot` meets the weights."""
    step = STEP_INPUTS[kind]
    gap, values = -size % step, floats(line)
    if gap:
        for i in range(size - 1, size + gap - step - 1, -1):
            values[i + gap] = values[i]
        for i in range(size + gap - step, size + 2 * gap - step):
            values[i] = 0
    for i in range(0, size, step):
        vector, target = load(line + 4 * i), out + i // LANES * stride
        if kind == BF16:
            following = load(line + 4 * i + VECTOR_BYTES)
            store(target, evens(vector, following))
            store(target + stride, odds(vector, following))
        elif kind == ROUNDING:
            store(out + i // step * stride, rounded_pairs(vector, load(line + 4 * (i + LANES))))
        else:
            store(target, vector)


@kernel
def _pack(source: Record, kind: int, first: int, rows: int, scratch: int, copies: bool) -> None:
    line_bytes, height = 4 * _padded_size(source), _tile_height(rows)
    line = scratch + rows * line_bytes
    for row in range(rows):
        offset = 0
        for part in (source.first, source.second):
            x = part.x.address + (first + row) * part.x.stride
            normalize(x, part.size, part.gain, source.eps, line + offset)
            offset += 4 * part.size
        if copies:
            normed = source.normed.address + (first + row) * source.normed.stride
            for i in range(0, source.size, LANES):
                store_some(normed + 4 * i, load(line + 4 * i), source.size - i)
        top = row - row % height
        out = scratch + top * line_bytes + (row - top) * VECTOR_BYTES
        _pack_row(line, source.size, kind, out, min(height, rows - top) * VECTOR_BYTES)


@kernel
def begin_job(
    step: Record, kind: int, job: int, jobs: int, previous: int, scratch: int
) -> tuple[int, int, int, int]:
    """Have a job's rows packed, given the `previous` job that this thread did for the step.

    Returns its number within the block, the first row, the rows, and where the products go.
    """
    count, blocks = tokens_at(step.tokens).count, count_blocks(step)
    block, number = divmod(job, jobs // blocks)
    # Blocks are whole tiles, and as even as that allows.
    tiles = ceil_div(count, TILE_ROWS)
    first = tiles * block // blocks * TILE_ROWS
    rows = min(tiles * (block + 1) // blocks * TILE_ROWS, count) - first
    copies = number == 0 and step.input.normed.address != 0
    if copies or previous // (jobs // blocks) != block:
        _pack(step.input, kind, first, rows, scratch, copies)
    return number, first, rows, scratch + 4 * (rows + 1) * _padded_size(step.input)


@kernel
def multiply(
    source: Record,
    matrix: Record,
    first: int,
    columns: int,
    rows: int,
    scratch: int,
    out: int,
    out_stride: int,
) -> None:
    """Store the packed rows' products with up to `COLUMNS` rows of a weight, scaled and biased."""
    height, weight = _tile_height(rows), matrix.address + first * matrix.stride
    tiles, line_bytes = ceil_div(rows, height), 4 * _padded_size(source)
    span = columns * matrix.stride
    # One tile streams the weight. Several share the fetching of the next job's.
    ahead = weight + (max(_PREFETCH_BYTES, 8 * matrix.stride) if tiles == 1 else span)
    for tile in range(tiles):
        top = tile * height
        dot(
            matrix.kind, min(height, rows - top), scratch + top * line_bytes,
            weight, matrix.stride, columns, source.size, out + top * out_stride, out_stride,
            ahead + tile * span // tiles, tiles,
        )  # fmt: skip
    if matrix.scale or matrix.bias.address:
        for i in range(0, columns, LANES):
            scale, bias = full(1), full(0)
            if matrix.scale:
                scale = load_some(matrix.scale + 4 * (first + i), columns - i)
            if matrix.bias.address:
                bias = load_stored(matrix.bias.address, matrix.bias.kind, first + i, columns - i)
            for row in range(rows):
                products = out + row * out_stride + 4 * i
                store(products, load(products) * scale + bias)
