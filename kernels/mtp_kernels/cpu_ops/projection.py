"""The product that all but attention share, a job at a time: some columns for a block of tiles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mtp_kernels.compact import stored
from mtp_kernels.cpu_ops.float_product import STEP_INPUTS
from mtp_kernels.cpu_ops.inputs import (
    BLOCKS,
    CHUNKS,
    PACKED,
    Source,
    ceil_div,
    count_tiles,
    pack_steps,
    rows_of,
    tile_address,
)
from mtp_kernels.cpu_ops.memory import Record, fields, integers
from mtp_kernels.cpu_ops.operands import KINDS, VECTOR, Operands, Step, expect, tokens_at
from mtp_kernels.cpu_ops.processor import LANES, MULTIPLIES_BF16, kernel
from mtp_kernels.cpu_ops.tiles import TILE_ROWS, product, run_tile
from mtp_kernels.cpu_ops.vector import BF16, ROUNDING, full, load, load_some, load_stored, store
from mtp_kernels.experts import Stack
from mtp_kernels.formats import PANEL, Format
from mtp_kernels.weight import Weight

COLUMNS = PANEL  # in a job: a cache line of each row's result
_BLOCK_BYTES = 1 << 18  # of packed rows, which stay in the second-level cache
EXPERT_BLOCK_TILES = 8  # An expert's tiles are in blocks of at most so many.
_PANEL_LEAD = 12 << 10  # bytes; on Zen 4, a third of this is 12% slower, and twice it 3%

# `lead` is how far ahead it is prefetched. A quantised one's `stride` is a row's share of a panel.
# `outputs`, `period` and `first` are a `Stack`'s.
MATRIX = fields(
    "function address stride lead inputs outputs period first scale", bias=VECTOR, x=PACKED
)
# The tiles in a job, and where its products lie in a thread's scratch.
JOBS = fields("block_tiles products")


Block = tuple[int, int, int]  # a range of tiles, and their expert


class Projection(NamedTuple):
    steps: list[Step]  # that pack the input
    jobs: tuple[int, int]
    matrices: list[tuple[Any, ...]]
    scratch: int


def describe(
    operands: Operands, source: Source, weights: Sequence[Weight | Stack], columns: int
) -> Projection:
    """Describe the products of one input with some weights, in jobs of that many columns."""
    stacks = [w if isinstance(w, Stack) else Stack(w, w.outputs, 0) for w in weights]
    expect(all(stack.weight.has_sizes(source.size) for stack in stacks))
    kinds = [_input_kind(stack.weight) for stack in stacks]
    steps, packed = pack_steps(operands, source, kinds)
    matrices = [
        (*_matrix(operands, stack, kind), packed[kind])
        for stack, kind in zip(stacks, kinds, strict=True)
    ]
    tile_bytes = TILE_ROWS * sum(row_bytes for *_, row_bytes in packed.values())
    block_tiles, products = min(max(_BLOCK_BYTES // tile_bytes, 4), 16), steps[-1].scratch
    scratch = products + 4 * max(block_tiles, EXPERT_BLOCK_TILES) * TILE_ROWS * columns + 64
    return Projection(steps, (block_tiles, products), matrices, scratch)


def _input_kind(weight: Weight) -> int:
    if isinstance(format := weight.format, Format):
        return BLOCKS if format.group else CHUNKS
    kind = KINDS[format]
    return ROUNDING if kind == BF16 and weight.takes_bf16 and MULTIPLIES_BF16 else kind


def _matrix(operands: Operands, stack: Stack, kind: int) -> tuple[Any, ...]:
    weight = stack.weight
    data, (outputs, inputs) = stored(weight.data), weight.data.shape
    if isinstance(format := weight.format, Format):
        function, stride, lead = product(format), data.stride(0) // PANEL, _PANEL_LEAD
    else:
        if data.stride(1) != 1:
            data = data.contiguous()
        if (short := STEP_INPUTS[kind] - inputs) > 0:
            # A row's last load ends where the row does, so it would start before this one.
            data = F.pad(data, (short, 0)).contiguous()[:, short:]
        function, stride = product(kind), data.stride(0) * data.itemsize
        lead = max(8192, 8 * stride)
    expect(weight.scale is None or weight.scale.dtype == torch.float32)
    scale, bias = operands.vector(weight.scale, outputs)[0], operands.vector(weight.bias, outputs)
    return function.address, operands.address(data), stride, lead, inputs, *stack[1:], scale, bias


@kernel
def count_blocks(step: Record) -> int:
    tokens = tokens_at(step.tokens)
    return (
        tokens.block_count if tokens.tiles else ceil_div(count_tiles(tokens), step.jobs.block_tiles)
    )


@kernel
def locate_job(step: Record, job: int, jobs: int) -> tuple[int, Block, int, int]:
    """Return a job's number within its block, that block, its first row, and its rows."""
    tokens, blocks = tokens_at(step.tokens), count_blocks(step)
    (block, number), tiles = divmod(job, jobs // blocks), count_tiles(tokens)
    if tokens.tiles:
        entry = integers(tokens.blocks + 16 * block)
        start, expert, stop = entry[0], entry[1], entry[2]
    else:
        start, expert, stop = tiles * block // blocks, 0, tiles * (block + 1) // blocks
    first = rows_of(tokens, start)[0]
    return number, (start, stop, expert), first, rows_of(tokens, stop)[0] - first


@kernel
def multiply(
    matrix: Record,
    column: int,
    tokens: Record,
    tiles: Block,
    scratch: int,
    out: int,
    out_stride: int,
) -> None:
    """Store some tiles' products with the panel at `column`, scaled and biased."""
    columns, share = min(COLUMNS, matrix.outputs - column), tiles[1] - tiles[0]
    column += matrix.first + tiles[2] * matrix.period
    weight, span, rows = matrix.address + column * matrix.stride, columns * matrix.stride, 0
    # One tile streams the weight. Several share the fetching of the next job's.
    ahead = weight + (matrix.lead if share == 1 else span)
    for tile in range(share):
        first, height = rows_of(tokens, tiles[0] + tile)
        run_tile(
            matrix.function, height, tile_address(matrix.x, tokens, first, scratch),
            weight, matrix.stride, columns, matrix.inputs, out + rows * out_stride, out_stride,
            ahead + tile * span // share, share,
        )  # fmt: skip
        rows += height
    if matrix.scale or matrix.bias.address:
        for i in range(0, columns, LANES):
            scale, bias = full(1), full(0)
            if matrix.scale:
                scale = load_some(matrix.scale + 4 * (column + i), columns - i)
            if matrix.bias.address:
                bias = load_stored(matrix.bias.address, matrix.bias.kind, column + i, columns - i)
            for row in range(rows):
                products = out + row * out_stride + 4 * i
                store(products, load(products) * scale + bias)
