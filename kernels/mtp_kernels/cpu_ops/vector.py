"""A register of fp32 values, as a type for kernels, so that none relies on the auto-vectoriser."""

import math
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from mtp_kernels.cpu_ops.memory import I8, I16, I32, I64, Value, call, instruction, pointer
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


def spread(builder: ir.IRBuilder, scalar: Value) -> Value:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, WORDS(None))


def multiply_add(builder: ir.IRBuilder, *values: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *values)


def multiply_add_pairs(builder: ir.IRBuilder, left: Value, right: Value, total: Value) -> Value:
    """Each lane of `left` and `right` holds two of bf16."""
    words = (builder.bitcast(value, WORDS) for value in (left, right))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *words)


def alternate(builder: ir.IRBuilder, left: Value, right: Value, first: int) -> Value:
    """Take every other lane of two vectors laid end to end."""
    return builder.shuffle_vector(left, right, WORDS(list(range(first, 2 * LANES, 2))))


def widen(builder: ir.IRBuilder, stored: Value, kind: int) -> Value:
    """Convert a vector of `STORED[kind]` to fp32, exactly."""
    if kind == FP32:
        return stored
    if kind == INT8:
        return builder.sitofp(stored, FLOATS)
    if kind == BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), every(16)), FLOATS)
    if CONVERTS_FP16:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # LLVM would call a library function that isn't there. Move the bits, and mend the exponent.
    bits = builder.and_(builder.shl(builder.sext(stored, WORDS), every(13)), every(-0x70002000))
    is_special = builder.icmp_signed("==", builder.and_(bits, every(31 << 23)), every(31 << 23))
    bits = builder.select(is_special, builder.or_(bits, every(255 << 23)), bits)
    return builder.fmul(builder.bitcast(bits, FLOATS), every(2.0**112))


def _first_lanes(builder: ir.IRBuilder, count: Value) -> Value:
    lanes = WORDS(list(range(LANES)))
    return builder.icmp_signed("<", lanes, spread(builder, builder.trunc(count, I32)))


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
        return widen(builder, result, kind)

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


@instruction(types.void(types.int64, _VECTOR, types.int64))
def store_some(builder: ir.IRBuilder, address: Value, vector: Value, count: Value) -> None:
    target = pointer(builder, address, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as branches:
        with branches[0]:
            builder.store(vector, target, align=4)
        with branches[1]:
            name, mask = f"llvm.masked.store.v{LANES}f32.p0", _first_lanes(builder, count)
            call(builder, name, ir.VoidType(), vector, target, I32(4), mask)


@instruction(_VECTOR(types.float32))
def full(builder: ir.IRBuilder, scalar: Value) -> Value:
    return spread(builder, scalar)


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
    lanes = builder.fcmp_ordered(">", vector, spread(builder, limit))
    return call(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), lanes)


@instruction(types.float32(_VECTOR))
def total(builder: ir.IRBuilder, vector: Value) -> Value:
    for _ in range(LANES.bit_length() - 1):
        vector = builder.fadd(*(alternate(builder, vector, vector, first) for first in (0, 1)))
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
