"""The innermost loops over floats, as LLVM code whose sums fill the register file."""

from llvmlite import ir

from mtp_kernels.cpu_ops.emitting import (
    I8,
    I32,
    I64,
    Prefetcher,
    Value,
    at_most,
    loop,
    multiply_add,
    offset,
    pointer,
    spread,
    variable,
)
from mtp_kernels.cpu_ops.processor import LANES, REGISTERS
from mtp_kernels.cpu_ops.vector import (
    BF16,
    FLOATS,
    ITEM_BYTES,
    ROUNDING,
    STORED,
    VECTOR_BYTES,
    WORDS,
    every,
    multiply_add_pairs,
    to_floats,
)

# The inputs that a product takes at a time, by the weight's kind. A word holds two of bf16.
STEP_INPUTS = tuple(
    2 * LANES if kind in (BF16, ROUNDING) else LANES for kind in range(len(ITEM_BYTES))
)
SLOTS = 128  # the most rows in a weighted sum
SCORES = SLOTS + 16  # the room for their weights: a product may store a few too many


def emit_product(
    builder: ir.IRBuilder, kind: int, height: int, ahead: Prefetcher, *values: Value
) -> None:
    """Multiply packed rows by `columns` rows of a weight, each `depth` long, where they lie.

    `out` needs room for a multiple of four columns.
    """
    x, weight, stride, columns, depth, out, out_stride = values
    width = _width(height)
    step, item = STEP_INPUTS[kind], ITEM_BYTES[kind]
    input_bytes, last = 2 if kind == ROUNDING else 4, builder.sub(depth, I64(step))
    with loop(builder, columns, width) as column:
        indices = _clamped(builder, column, range(width), builder.sub(columns, I64(1)))
        rows = [pointer(builder, offset(builder, weight, i, stride), I8) for i in indices]
        sums = _sums(builder, height, width)
        with loop(builder, depth, step) as start:
            ahead.fetch(width * step * item)
            # The last step overlaps the one before it, where packing has put zeros.
            distance = builder.mul(at_most(builder, start, last), I64(item))
            inputs = offset(builder, x, start, input_bytes * height)
            for half in range(step * input_bytes // VECTOR_BYTES):
                # Otherwise LLVM would keep bf16's words in registers, which the sums need.
                distance = builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [distance], False)
                addresses = (builder.gep(row, [distance]) for row in rows)
                weights = [_load_weights(builder, address, kind, half) for address in addresses]
                for row, row_sums in enumerate(sums):
                    source = offset(builder, inputs, half * height + row, VECTOR_BYTES)
                    vector = builder.load(pointer(builder, source, FLOATS), align=4)
                    _accumulate(builder, row_sums, vector, weights, kind)
        totals = _add_lanes(builder, [builder.load(total) for row in sums for total in row])
        for row in range(height):
            vector, lane = totals[row * width // LANES], row * width % LANES
            lanes = ir.VectorType(I32, width)(list(range(lane, lane + width)))
            result = builder.shuffle_vector(vector, vector, lanes)
            target = offset(builder, offset(builder, out, row, out_stride), column, 4)
            builder.store(result, pointer(builder, target, result.type), align=4)


def emit_weighted_sum(
    builder: ir.IRBuilder, kind: int, height: int, ahead: Prefetcher, *values: Value
) -> None:
    """Add up `count` rows of `size` values, in order, under each row of fp32 [height, SCORES]."""
    weights, first, stride, count, size, out, out_stride = values
    width, item = _width(height), ITEM_BYTES[kind]
    with loop(builder, size, width * LANES) as start:
        places = range(0, width * LANES, LANES)
        dims = _clamped(builder, start, places, builder.sub(size, I64(LANES)))
        sums = _sums(builder, height, width)
        with loop(builder, count) as index:
            ahead.fetch(width * LANES * item)
            line = offset(builder, first, index, stride)
            sources = (pointer(builder, offset(builder, line, dim, item), I8) for dim in dims)
            vectors = [_load_weights(builder, source, kind, 0) for source in sources]
            for row, row_sums in enumerate(sums):
                source = offset(builder, offset(builder, weights, row, 4 * SCORES), index, 4)
                weight = builder.load(pointer(builder, source, ir.FloatType()))
                _accumulate(builder, row_sums, spread(builder, weight, LANES), vectors, kind)
        for row, row_sums in enumerate(sums):
            for total, dim in zip(row_sums, dims, strict=True):
                target = offset(builder, offset(builder, out, row, out_stride), dim, 4)
                builder.store(builder.load(total), pointer(builder, target, FLOATS), align=4)


def _width(height: int) -> int:
    """Return the vectors of sums that each row has."""
    return 4 if 4 * height + 6 <= REGISTERS else 2


def _clamped(builder: ir.IRBuilder, first: Value, steps: range, last: Value) -> list[Value]:
    """Those past the end repeat the last, so that no size needs a loop of its own."""
    return [at_most(builder, builder.add(first, I64(step)), last) for step in steps]


def _sums(builder: ir.IRBuilder, rows: int, columns: int) -> list[list[Value]]:
    return [[variable(builder, FLOATS(None)) for _ in range(columns)] for _ in range(rows)]


def _accumulate(
    builder: ir.IRBuilder, sums: list[Value], left: Value, rights: list[Value], kind: int
) -> None:
    add = multiply_add_pairs if kind == ROUNDING else multiply_add
    for total, right in zip(sums, rights, strict=True):
        builder.store(add(builder, left, right, builder.load(total)), total)


def _load_weights(builder: ir.IRBuilder, address: Value, kind: int, half: int) -> Value:
    stored = FLOATS if kind == ROUNDING else WORDS if kind == BF16 else STORED[kind]
    vector = builder.load(builder.bitcast(address, stored.as_pointer()), align=1)
    if kind != BF16:
        return vector if kind == ROUNDING else to_floats(builder, vector, kind)
    bits = builder.and_(vector, every(-1 << 16)) if half else builder.shl(vector, every(16))
    return builder.bitcast(bits, FLOATS)


def _add_lanes(builder: ir.IRBuilder, vectors: list[Value]) -> list[Value]:
    """Sum each vector, sharing the shuffles. The sums come in order, `LANES` to a vector."""
    # Shuffles are cheapest within 128 bits, or of all 128.
    within = [b + i for b in range(0, LANES, 4) for i in (0, 2, LANES, LANES + 2)], 1
    across = [b + i for b in range(0, 2 * LANES, 8) for i in range(4)], 4
    for order, distance in [within] * 2 + [across] * (LANES.bit_length() - 3):
        sides = WORDS(order), WORDS([lane + distance for lane in order])
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [
            builder.fadd(*(builder.shuffle_vector(*pair, side) for side in sides)) for pair in pairs
        ]
    return vectors
