"""A register of fp32 values, as a type for kernels, so that none relies on the auto-vectoriser."""

import math
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from mtp_kernels.cpu_ops.emitting import (
    I8,
    I16,
    I32,
    I64,
    Value,
    call,
    multiply_add,
    pointer,
    spread,
    widen,
)
from mtp_kernels.cpu_ops.memory import instruction
from mtp_kernels.cpu_ops.processor import CONVERTS_FP16, LANES, kernel

Vector: TypeAlias = Any

# How numbers are stored, and the bytes in each. A weight in `ROUNDING` is bf16, and its input is
# rounded to that too.
FP32, BF16, FP16, INT8, ROUNDING = range(5)
ITEM_BYTES = (4, 2, 2, 1, 2)
VECTOR_BYTES = 4 * LANES

FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
STORED = (FLOATS, *(ir.VectorType(item, LANES) for item in (I16, I16, I8)))


class _VectorType(types.Type):  # type: ignore[misc]
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


_VECTOR = _VectorType(f"float32x{LANES}")


def _define_operator(function: Any, name: str) -> None:
    @type_callable(function)
    def resolve(_: Any) -> Any:
        return lambda left, right: _VECTOR if left == right == _VECTOR else None

    @lower_builtin(function, _VectorType, _VectorType)
    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> Value:
        return getattr(builder, name)(*values, flags=["contract"])


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def every(value: float) -> Value:
    return (WORDS if isinstance(value, int) else FLOATS)([value] * LANES)


def multiply_add_pairs(builder: ir.IRBuilder, left: Value, right: Value, total: Value) -> Value:
    """Each lane of `left` and `right` holds two of bf16."""
    words = (builder.bitcast(value, WORDS) for value in (left, right))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *words)


def alternate(builder: ir.IRBuilder, left: Value, right: Value, first: int) -> Value:
    """Take every other lane of two vectors laid end to end."""
    return builder.shuffle_vector(left, right, WORDS(list(range(first, 2 * LANES, 2))))


def to_floats(builder: ir.IRBuilder, stored: Value, kind: int) -> Value:
    """Convert a vector of `STORED[kind]` to fp32, exactly."""
    if kind == FP32:
        return stored
    if kind == INT8:
        return builder.sitofp(stored, FLOATS)
    return widen(builder, stored, kind == BF16, CONVERTS_FP16)


def _first_lanes(builder: ir.IRBuilder, count: Value) -> Value:
    lanes = WORDS(list(range(LANES)))
    return builder.icmp_signed("<", lanes, spread(builder, builder.trunc(count, I32), LANES))


def _loader(kind: int) -> Any:
    stored = STORED[kind]
    name = f"llvm.masked.load.v{LANES}{('f32', 'i16', 'i16', 'i8')[kind]}.p0"

    @instruction(_VECTOR(types.int64, types.int64))
    def load_some(builder: ir.IRBuilder, address: Value, count: Value) -> Value:
        source = pointer(builder, address, stored)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as branches:
            with branches[0]:
                whole = builder.load(source, align=1), builder.block
            with branches[1]:
                mask = _first_lanes(builder, count)
                part = (
                    call(builder, name, stored, source, I32(1), mask, stored(None)),
                    builder.block,
                )
        result = builder.phi(stored)
        result.add_incoming(*whole)
        result.add_incoming(*part)
        return to_floats(builder, result, kind)

    return load_some


# These take an address and the count of values left there. Further lanes are zero.
load_some, _load_bf16, _load_fp16 = map(_loader, (FP32, BF16, FP16))


@kernel
def load_stored(address: int, kind: int, index: int, count: int) -> Vector:
    """Load from element `index` of an array of floats of any kind, with `count` left from there."""
    if kind == FP32:
        return load_some(address + 4 * index, count)
    if kind == BF16:
        return _load_bf16(address + 2 * index, count)
    return _load_fp16(address + 2 * index, count)


@instruction(_VECTOR(types.int64))
def load(builder: ir.IRBuilder, address: Value) -> Value:
    return builder.load(pointer(builder, address, FLOATS), align=4)


@instruction(types.void(types.int64, _VECTOR))
def store(builder: ir.IRBuilder, address: Value, vector: Value) -> None:
    builder.store(vector, pointer(builder, address, FLOATS), align=4)


def _store_lanes(builder: ir.IRBuilder, address: Value, vector: Value, count: Value) -> None:
    target = pointer(builder, address, vector.type)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as branches:
        with branches[0]:
            builder.store(vector, target, align=2)
        with branches[1]:
            name = f"llvm.masked.store.v{LANES}{vector.type.element.intrinsic_name}.p0"
            call(builder, name, ir.VoidType(), vector, target, I32(2), _first_lanes(builder, count))


store_some = instruction(types.void(types.int64, _VECTOR, types.int64))(_store_lanes)


@instruction(types.void(types.int64, _VECTOR, types.int64))
def store_halves(builder: ir.IRBuilder, address: Value, vector: Value, count: Value) -> None:
    """Round to fp16. Where the processor can't, no cache has that type."""
    if CONVERTS_FP16:
        halves = builder.fptrunc(vector, ir.VectorType(ir.HalfType(), LANES))
        _store_lanes(builder, address, builder.bitcast(halves, STORED[FP16]), count)


@instruction(_VECTOR(_VECTOR, _VECTOR, _VECTOR))
def fused(builder: ir.IRBuilder, left: Value, right: Value, term: Value) -> Value:
    """`left * right + term`, rounded as the tiles round it."""
    return multiply_add(builder, left, right, term)


@instruction(_VECTOR(types.float32))
def full(builder: ir.IRBuilder, scalar: Value) -> Value:
    return spread(builder, scalar, LANES)


@instruction(_VECTOR(_VECTOR, _VECTOR))
def evens(builder: ir.IRBuilder, left: Value, right: Value) -> Value:
    return alternate(builder, left, right, 0)


@instruction(_VECTOR(_VECTOR, _VECTOR))
def odds(builder: ir.IRBuilder, left: Value, right: Value) -> Value:
    return alternate(builder, left, right, 1)


@instruction(_VECTOR(_VECTOR, _VECTOR))
def rounded_pairs(builder: ir.IRBuilder, left: Value, right: Value) -> Value:
    """Round two vectors to bf16, ties away from zero, and keep them in order in one."""
    low, high = (
        builder.add(builder.bitcast(alternate(builder, left, right, first), WORDS), every(1 << 15))
        for first in (0, 1)
    )
    pairs = builder.or_(builder.lshr(low, every(16)), builder.and_(high, every(-1 << 16)))
    return builder.bitcast(pairs, FLOATS)


@instruction(_VECTOR(_VECTOR, _VECTOR))
def higher(builder: ir.IRBuilder, left: Value, right: Value) -> Value:
    """The greater in each lane. A NaN in `right` is passed over."""
    return builder.select(builder.fcmp_ordered(">", right, left), right, left)


@instruction(types.boolean(_VECTOR, types.float32))
def exceeds(builder: ir.IRBuilder, vector: Value, limit: Value) -> Value:
    """Whether any lane does."""
    lanes = builder.fcmp_ordered(">", vector, spread(builder, limit, LANES))
    return call(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), lanes)


@instruction(types.float32(_VECTOR))
def total(builder: ir.IRBuilder, vector: Value) -> Value:
    for _ in range(LANES.bit_length() - 1):
        vector = builder.fadd(*(alternate(builder, vector, vector, first) for first in (0, 1)))
    return builder.extract_element(vector, I32(0))


@instruction(types.float32(_VECTOR))
def highest(builder: ir.IRBuilder, vector: Value) -> Value:
    """No lane may be NaN."""
    for _ in range(LANES.bit_length() - 1):
        left, right = (alternate(builder, vector, vector, first) for first in (0, 1))
        vector = builder.select(builder.fcmp_ordered(">", right, left), right, left)
    return builder.extract_element(vector, I32(0))


@instruction(_VECTOR(_VECTOR))
def exp(builder: ir.IRBuilder, x: Value) -> Value:
    """Within two roundings, but zero below e^-70, lest products be denormal, and at most e^88."""
    is_tiny = builder.fcmp_ordered("<", x, every(-70.0))
    x = builder.select(builder.fcmp_ordered(">", x, every(88.0)), every(88.0), x)
    x = builder.select(is_tiny, every(0.0), x)
    # Adding 1.5 * 2^23 rounds to a whole number, which then stands in the lowest bits.
    magic = every(1.5 * 2**23)
    rounded = multiply_add(builder, x, every(math.log2(math.e)), magic)
    twos = builder.fsub(rounded, magic)
    for part in (355 / 512, math.log(2) - 355 / 512):
        x = multiply_add(builder, twos, every(-part), x)
    series = every(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(builder, series, x, every(1 / math.factorial(power)))
    exponent = builder.shl(builder.add(builder.bitcast(rounded, WORDS), every(127)), every(23))
    result = builder.fmul(series, builder.bitcast(exponent, FLOATS))
    return builder.select(is_tiny, every(0.0), result)
