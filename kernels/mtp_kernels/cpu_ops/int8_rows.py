"""Rounding a row of activations to int8, for a product with a quantised weight.

A unit is the inputs that share a scale: 32, or a block's 256 for a format with groups. A tile of
rows holds its units in order, and each has every row's bytes and then every row's summary.
"""

from typing import NamedTuple

from llvmlite import ir

from mtp_kernels.cpu_ops.emitting import (
    I8,
    I16,
    I32,
    I64,
    Value,
    call,
    loop,
    multiply_add,
    offset,
    pointer,
    spread,
    variable,
)
from mtp_kernels.formats import CHUNK


class Unit(NamedTuple):
    inputs: int
    summary: int  # bytes


CHUNK_UNIT, BLOCK_UNIT = Unit(CHUNK, 12), Unit(256, 128)
# A summary begins with the fp32 scale. Then come the half sums: two int16, of every quad's first
# two bytes and of its last two. A chunk has one such pair, and a block one for each 16 inputs.
HALF_SUMS = 4
SCALED_SUM = 8  # of a chunk, in fp32
GROUP_SUMS = {16: 80, 32: 112}  # of a block: int16, for groups of either size

_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), CHUNK), ir.VectorType(I32, CHUNK)


def emit_rounding(builder: ir.IRBuilder, unit: Unit, x: Value, out: Value, summary: Value) -> None:
    """Round the unit of fp32 at `x`. A NaN or an infinity makes its scale one too."""

    def load(chunk: Value) -> Value:
        return builder.load(
            pointer(builder, offset(builder, x, chunk, 4 * CHUNK), _FLOATS), align=4
        )

    def store(value: Value, address: Value, index: Value | int = 0, stride: int = 0) -> None:
        target = pointer(builder, offset(builder, address, index, stride), value.type)
        builder.store(value, target, align=1)

    # As integers, magnitudes keep their order, and NaN is the greatest.
    greatest = variable(builder, _WORDS(None))
    with loop(builder, unit.inputs // CHUNK) as chunk:
        sizes = builder.and_(builder.bitcast(load(chunk), _WORDS), _WORDS([2**31 - 1] * CHUNK))
        both = call(builder, f"llvm.smax.v{CHUNK}i32", _WORDS, sizes, builder.load(greatest))
        builder.store(both, greatest)
    top = call(builder, f"llvm.vector.reduce.smax.v{CHUNK}i32", I32, builder.load(greatest))
    top, real = builder.bitcast(top, ir.FloatType()), ir.FloatType()
    top = builder.select(builder.fcmp_ordered("<", top, real(1e-30)), real(1e-30), top)
    scale, inverse = builder.fmul(top, real(1 / 127)), builder.fdiv(real(127), top)
    store(scale, summary)

    with loop(builder, unit.inputs // CHUNK) as chunk:
        # Adding 1.5 * 2^23 rounds to a whole number, which then stands in the lowest bits.
        magic = _FLOATS([1.5 * 2**23] * CHUNK)
        rounded = multiply_add(builder, load(chunk), spread(builder, inverse, CHUNK), magic)
        values = builder.trunc(builder.bitcast(rounded, _WORDS), ir.VectorType(I16, CHUNK))
        store(builder.trunc(values, ir.VectorType(I8, CHUNK)), out, chunk, CHUNK)
        halves = _fold(builder, _fold(builder, _fold(builder, values, 8), 4), 1)
        sums = _fold(builder, halves, 1)
        whole = builder.extract_element(_fold(builder, sums, 1), I32(0))
        if unit == CHUNK_UNIT:
            store(_fold(builder, halves, 2), summary, 1, HALF_SUMS)
            store(builder.fmul(builder.sitofp(whole, real), scale), summary, 1, SCALED_SUM)
        else:
            store(halves, builder.add(summary, I64(HALF_SUMS)), chunk, 8)
            store(sums, builder.add(summary, I64(GROUP_SUMS[16])), chunk, 4)
            store(whole, builder.add(summary, I64(GROUP_SUMS[32])), chunk, 2)


def _fold(builder: ir.IRBuilder, vector: Value, run: int) -> Value:
    """Add each second run of that many lanes to the run before it."""
    count = vector.type.count
    kind = ir.VectorType(I32, count // 2)
    orders = (kind([i for i in range(count) if i // run % 2 == side]) for side in (0, 1))
    return builder.add(*(builder.shuffle_vector(vector, vector, order) for order in orders))
