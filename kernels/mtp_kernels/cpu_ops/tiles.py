"""The two innermost loops, as LLVM code whose sums fill the register file."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mtp_kernels.cpu_ops.memory import I8, I32, I64, Value, call, instruction, pointer
from mtp_kernels.cpu_ops.processor import LANES, MULTIPLIES_BF16, REGISTERS
from mtp_kernels.cpu_ops.vector import (
    BF16,
    FLOATS,
    FP32,
    ITEM_BYTES,
    ROUNDING,
    STORED,
    VECTOR_BYTES,
    WORDS,
    alternate,
    every,
    multiply_add,
    multiply_add_pairs,
    spread,
    widen,
)

TILE_ROWS = 6  # of `dot`
TILE_VECTORS = 3  # of `outer`
# The inputs that `dot` takes at a time, by the weight's kind. A word holds two of bf16.
STEP_INPUTS = tuple(
    2 * LANES if kind in (BF16, ROUNDING) else LANES for kind in range(len(ITEM_BYTES))
)


@contextmanager
def _loop(builder: ir.IRBuilder, stop: Value, step: int) -> Iterator[Value]:
    with cgutils.for_range_slice(builder, I64(0), stop, I64(step)) as (index, _):
        yield index


def _offset(builder: ir.IRBuilder, address: Value, index: Value | int, stride: Value) -> Value:
    return builder.add(address, builder.mul(I64(index) if type(index) is int else index, stride))


def _at_most(builder: ir.IRBuilder, left: Value, right: Value) -> Value:
    return call(builder, "llvm.smin.i64", I64, left, right)


def _row_addresses(
    builder: ir.IRBuilder, address: Value, stride: Value, first: Value, count: int, rows: Value
) -> list[Value]:
    """Rows past the end repeat the last, so that no size needs a loop of its own."""
    last = builder.sub(rows, I64(1))
    indices = (_at_most(builder, builder.add(first, I64(i)), last) for i in range(count))
    return [_offset(builder, address, index, stride) for index in indices]


def _prefetch(builder: ir.IRBuilder, cursor: Value, pace: Value, lines: int) -> None:
    address = builder.load(cursor)
    for line in range(lines):
        target = pointer(builder, builder.add(address, I64(64 * line)), I8)
        # For reading, as data, into the second-level cache: the first has a third less bandwidth.
        call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(2), I32(1))
    builder.store(builder.add(address, pace), cursor)


def _opaque(builder: ir.IRBuilder, value: Value) -> Value:
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [value], False)


def _sums(builder: ir.IRBuilder, rows: int, columns: int) -> list[list[Value]]:
    return [
        [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(columns)]
        for _ in range(rows)
    ]


def _accumulate(
    builder: ir.IRBuilder, sums: list[Value], left: Value, rights: list[Value], kind: int = FP32
) -> None:
    add = multiply_add_pairs if kind == ROUNDING else multiply_add
    for total, right in zip(sums, rights, strict=True):
        builder.store(add(builder, left, right, builder.load(total)), total)


def _load_weights(builder: ir.IRBuilder, address: Value, kind: int, half: int) -> Value:
    if kind == ROUNDING:
        return builder.load(builder.bitcast(address, FLOATS.as_pointer()), align=1)
    if kind != BF16:
        return widen(
            builder,
            builder.load(builder.bitcast(address, STORED[kind].as_pointer()), align=1),
            kind,
        )
    words = builder.load(builder.bitcast(address, WORDS.as_pointer()), align=1)
    bits = builder.and_(words, every(-1 << 16)) if half else builder.shl(words, every(16))
    return builder.bitcast(bits, FLOATS)


def _add_lanes(builder: ir.IRBuilder, vectors: list[Value]) -> list[Value]:
    """Sum each vector, sharing the shuffles. The sums come in order, `LANES` to a vector."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [
            builder.fadd(alternate(builder, *pair, 0), alternate(builder, *pair, 1))
            for pair in pairs
        ]
    return vectors


def _emit_dot(builder: ir.IRBuilder, kind: int, height: int, *values: Value) -> None:
    x, weight, stride, columns, depth, out, out_stride, ahead, share = values
    width = 4 if 4 * height + 6 <= REGISTERS else 2
    step, item = STEP_INPUTS[kind], ITEM_BYTES[kind]
    input_bytes = 2 if kind == ROUNDING else 4
    lines = -(-width * step * item // 64)
    pace = builder.sdiv(I64(width * step * item), share)
    cursor, last = cgutils.alloca_once_value(builder, ahead), builder.sub(depth, I64(step))
    with _loop(builder, columns, width) as column:
        starts = _row_addresses(builder, weight, stride, column, width, columns)
        rows = [pointer(builder, address, I8) for address in starts]
        sums = _sums(builder, height, width)
        with _loop(builder, depth, step) as start:
            _prefetch(builder, cursor, pace, lines)
            # The last step overlaps the one before it, where `pack` has put zeros.
            offset = builder.mul(_at_most(builder, start, last), I64(item))
            inputs = _offset(builder, x, start, I64(input_bytes * height))
            for half in range(step * input_bytes // VECTOR_BYTES):
                # Otherwise LLVM would keep bf16's words in registers, which the sums need.
                offset = _opaque(builder, offset)
                addresses = (builder.gep(row, [offset]) for row in rows)
                weights = [_load_weights(builder, address, kind, half) for address in addresses]
                for row, row_sums in enumerate(sums):
                    source = _offset(builder, inputs, half * height + row, I64(VECTOR_BYTES))
                    vector = builder.load(pointer(builder, source, FLOATS), align=4)
                    _accumulate(builder, row_sums, vector, weights, kind)
        totals = _add_lanes(builder, [builder.load(total) for row in sums for total in row])
        for row in range(height):
            vector, lane = totals[row * width // LANES], row * width % LANES
            lanes = ir.VectorType(I32, width)(list(range(lane, lane + width)))
            result = builder.shuffle_vector(vector, vector, lanes)
            target = _offset(builder, _offset(builder, out, row, out_stride), column, I64(4))
            builder.store(result, pointer(builder, target, result.type), align=4)


@instruction(types.void(*[types.int64] * 11))
def dot(builder: ir.IRBuilder, kind: Value, height: Value, *values: Value) -> None:
    """dot(kind, height, x, weight, stride, columns, depth, out, out_stride, ahead, share)

    Multiply `height` packed rows by `columns` rows of a weight, each `depth` long, where they lie.
    `out` needs room for a multiple of four columns. Meanwhile, as many bytes as the weight has,
    divided by `share`, are prefetched from `ahead`.
    """
    for each_kind in range(ROUNDING + MULTIPLIES_BF16):
        with builder.if_then(builder.icmp_signed("==", kind, I64(each_kind))):
            for each_height in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", height, I64(each_height))):
                    _emit_dot(builder, each_kind, each_height, *values)


def _emit_outer(builder: ir.IRBuilder, width: int, *values: Value) -> None:
    left, row_stride, depth_stride, rows, depth, right, out, decay, ahead = values
    height = 8 if 9 * width + 1 <= REGISTERS else 4
    cursor, line = cgutils.alloca_once_value(builder, ahead), I64(width * VECTOR_BYTES)

    def vectors(address: Value) -> list[Value]:
        starts = (_offset(builder, address, i, I64(VECTOR_BYTES)) for i in range(width))
        return [pointer(builder, start, FLOATS) for start in starts]

    with _loop(builder, rows, height) as first:
        sources = _row_addresses(builder, left, row_stride, first, height, rows)
        tile = _offset(builder, out, first, line)
        targets = [vectors(_offset(builder, tile, row, line)) for row in range(height)]
        sums = _sums(builder, height, width)
        with _loop(builder, depth, 1) as index:
            _prefetch(builder, cursor, I64(4 * height), 1)
            rights = [
                builder.load(v, align=4) for v in vectors(_offset(builder, right, index, line))
            ]
            for source, row_sums in zip(sources, sums, strict=True):
                address = _offset(builder, source, index, depth_stride)
                scalar = builder.load(pointer(builder, address, ir.FloatType()))
                _accumulate(builder, row_sums, spread(builder, scalar), rights)
        with builder.if_then(builder.icmp_signed("!=", decay, I64(0))):
            factors = [builder.load(v, align=4) for v in vectors(decay)]
            for row_sums, row_targets in zip(sums, targets, strict=True):
                for total, target, factor in zip(row_sums, row_targets, factors, strict=True):
                    _accumulate(builder, [total], builder.load(target, align=4), [factor])
        for row_sums, row_targets in zip(sums, targets, strict=True):
            for total, target in zip(row_sums, row_targets, strict=True):
                builder.store(builder.load(total), target, align=4)


@instruction(types.void(*[types.int64] * 10))
def outer(builder: ir.IRBuilder, width: Value, *values: Value) -> None:
    """outer(width, left, row_stride, depth_stride, rows, depth, right, out, decay, ahead)

    Set `out = left @ right`, plus `out * decay` unless that address is 0. `left` is fp32 with any
    strides, and the others have rows of `width` vectors. `out` needs room for a multiple of eight
    rows. Meanwhile, as many bytes as `left` has are prefetched from `ahead`.
    """
    for each_width in range(1, TILE_VECTORS + 1):
        with builder.if_then(builder.icmp_signed("==", width, I64(each_width))):
            _emit_outer(builder, each_width, *values)
