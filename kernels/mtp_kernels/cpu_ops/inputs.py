"""The steps before a product: normalising rows, and packing them as the weight's tiles take them.

A row is packed once, and all threads read it. Only a lone tile is packed by each thread for
itself, since that takes less time than waiting for another to.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from mtp_kernels.cpu_ops.emitting import Value
from mtp_kernels.cpu_ops.float_product import STEP_INPUTS
from mtp_kernels.cpu_ops.int8_rows import BLOCK_UNIT, CHUNK_UNIT, Unit, emit_rounding
from mtp_kernels.cpu_ops.memory import Record, fields, floats, instruction, integers, reader
from mtp_kernels.cpu_ops.operands import (
    HEADER,
    NORM,
    PACK,
    POSITION,
    ROWS,
    TABLE_WIDTH,
    VECTOR,
    Operands,
    Step,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.tiles import TILE_ROWS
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
from mtp_kernels.settings import Norm

# How rows are packed: for a weight of a kind in `vector.py`, or in int8, in one of these units.
CHUNKS, BLOCKS = ROUNDING + 1, ROUNDING + 2

_PART = fields("size", x=ROWS, gain=VECTOR, eps=np.float64)
PACKED = fields("address own row_bytes")  # `own` is where a lone tile lies in a thread's scratch
_PACK = fields(f"{HEADER} kind skips_first rows", first=_PART, second=_PART, out=PACKED)
_NORM = fields(HEADER, part=_PART, out=ROWS)
_pack_at, _norm_at = reader(_PACK), reader(_NORM)


class Source(NamedTuple):
    """A product's input: one part, or two that are normalised apart and joined."""

    parts: Sequence[tuple[Tensor, Norm]]
    skips_first: bool = False  # Whether the first part counts as zero at position 0.
    rows: int = 0  # the address of the rows to take, if they aren't the first in their order

    @property
    def size(self) -> int:
        return sum(x.shape[1] for x, _ in self.parts)


def _part(operands: Operands, x: Tensor, norm: Norm) -> tuple[Any, ...]:
    size = x.shape[1]
    return size, operands.lines(x, size), operands.vector(norm.gain, size), norm.eps


def norm_step(operands: Operands, x: Tensor, norm: Norm, out: Tensor) -> Step:
    return operands.step(NORM, _NORM, _part(operands, x, norm), operands.lines(out, x.shape[1]))


def pack_steps(
    operands: Operands, source: Source, kinds: Sequence[int]
) -> tuple[list[Step], dict[int, tuple[int, int, int]]]:
    """Return a step and a `PACKED` for each kind. The last step's scratch holds them all."""
    first, second, *_ = *(_part(operands, *part) for part in source.parts), (0, (0, 0), (0, 0), 0)
    steps, packed, padded = [], dict[int, tuple[int, int, int]](), -(-source.size // 32) * 32
    own = 4 * padded + 128  # A row is normalised before that.
    for kind in dict.fromkeys(kinds):
        unit = {CHUNKS: CHUNK_UNIT, BLOCKS: BLOCK_UNIT}.get(kind)
        row_bytes = 4 * padded if unit is None else padded // unit.inputs * sum(unit)
        shared = operands.buffer(f"packed {kind}", row_bytes, torch.uint8)
        packed[kind] = operands.address(shared), own, row_bytes
        own += -(-TILE_ROWS * row_bytes // 64) * 64
        values = kind, source.skips_first, source.rows, first, second, packed[kind]
        steps.append(operands.step(PACK, _PACK, *values, scratch=own))
    return steps, packed


@kernel
def ceil_div(amount: int, unit: int) -> int:
    return (amount + unit - 1) // unit


@kernel
def tile_at(rows: int, tile: int) -> tuple[int, int]:
    """Return a tile's first row and its height. Tiles are as even as can be."""
    tiles = ceil_div(rows, TILE_ROWS)
    first = rows * tile // tiles
    return first, rows * (tile + 1) // tiles - first


@kernel
def count_tiles(tokens: Record) -> int:
    return tokens.tile_count if tokens.tiles else ceil_div(tokens.count, TILE_ROWS)


@kernel
def is_lone_tile(tokens: Record) -> bool:
    return not tokens.tiles and 0 < tokens.count <= TILE_ROWS


@kernel
def rows_of(tokens: Record, tile: int) -> tuple[int, int]:
    """As `tile_at` does, for a step's tokens."""
    if not tokens.tiles:
        return tile_at(tokens.count, tile)
    firsts = integers(tokens.tiles)
    return firsts[tile], firsts[tile + 1] - firsts[tile]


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
def norm_job(address: int, row: int) -> None:
    step = _norm_at(address)
    part, out = step.part, step.out.address + row * step.out.stride
    normalize(part.x.address + row * part.x.stride, part.size, part.gain, part.eps, out)


@kernel
def pack_floats(line: int, size: int, kind: int, out: int, stride: int) -> None:
    """Spread a row's vectors `stride` apart, in the order in which they meet the weights."""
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


def _int8_packer(unit: Unit) -> Any:
    inputs, summary = unit

    @instruction(types.void(*[types.int64] * 3))
    def round_unit(builder: ir.IRBuilder, *addresses: Value) -> None:
        emit_rounding(builder, unit, *addresses)

    @kernel
    def pack(line: int, size: int, tile: int, height: int, row: int) -> None:
        for number in range(size // inputs):
            start = tile + number * height * (inputs + summary)
            summaries = start + height * inputs
            round_unit(line + 4 * number * inputs, start + row * inputs, summaries + row * summary)

    return pack


_pack_chunks, _pack_blocks = map(_int8_packer, (CHUNK_UNIT, BLOCK_UNIT))


@kernel
def pack_job(address: int, tile: int, scratch: int) -> None:
    step = _pack_at(address)
    tokens, size = tokens_at(step.tokens), step.first.size + step.second.size
    first, height = rows_of(tokens, tile)
    out = tile_address(step.out, tokens, first, scratch)
    for row in range(height):
        line, source = scratch, integers(step.rows)[first + row] if step.rows else first + row
        for part in (step.first, step.second):
            x = part.x.address + source * part.x.stride
            normalize(x, part.size, part.gain, part.eps, line)
            line += 4 * part.size
        if step.skips_first and not integers(tokens.table)[TABLE_WIDTH * (first + row) + POSITION]:
            for i in range(step.first.size):
                floats(scratch)[i] = 0
        if step.kind == CHUNKS:
            _pack_chunks(scratch, size, out, height, row)
        elif step.kind == BLOCKS:
            _pack_blocks(scratch, size, out, height, row)
        else:
            pack_floats(scratch, size, step.kind, out + row * VECTOR_BYTES, height * VECTOR_BYTES)


@kernel
def tile_address(packed: Record, tokens: Record, first: int, scratch: int) -> int:
    if is_lone_tile(tokens):
        return scratch + packed.own
    return packed.address + first * packed.row_bytes
