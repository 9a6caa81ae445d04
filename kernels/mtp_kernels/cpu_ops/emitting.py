"""Small pieces of LLVM code that the emitters of kernels share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

Value: TypeAlias = Any  # of LLVM's

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: Value) -> Value:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def pointer(builder: ir.IRBuilder, address: Value, kind: ir.Type) -> Value:
    return builder.inttoptr(address, kind.as_pointer())


def offset(builder: ir.IRBuilder, address: Value, index: Value | int, stride: Value | int) -> Value:
    index, stride = (I64(value) if type(value) is int else value for value in (index, stride))
    return builder.add(address, builder.mul(index, stride))


def at_most(builder: ir.IRBuilder, left: Value, right: Value) -> Value:
    return call(builder, "llvm.smin.i64", I64, left, right)


def spread(builder: ir.IRBuilder, scalar: Value, lanes: int) -> Value:
    empty = ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def multiply_add(builder: ir.IRBuilder, *values: Value) -> Value:
    kind = values[0].type
    return call(builder, f"llvm.fmuladd.v{kind.count}f32", kind, *values)


@contextmanager
def loop(builder: ir.IRBuilder, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """Count from 0, at least once. The loop stays as it is written: none of it is unrolled."""
    entry, body = builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    yield index
    following, end = builder.add(index, I64(step)), builder.append_basic_block()
    index.add_incoming(I64(0), entry)
    index.add_incoming(following, builder.block)
    goes_on = builder.icmp_signed("<", following, I64(stop) if type(stop) is int else stop)
    module = builder.module
    # A loop's node must begin with itself, which llvmlite has no way of saying.
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, module.add_metadata(["llvm.loop.unroll.disable"]))
    builder.cbranch(goes_on, body, end).set_metadata("llvm.loop", node)
    builder.position_at_end(end)


def variable(builder: ir.IRBuilder, first: Value | ir.Type) -> Value:
    """Return the place of a local value, which is set here unless only its type is given."""
    with builder.goto_entry_block():
        builder.position_at_start(builder.block)
        place = builder.alloca(first if isinstance(first, ir.Type) else first.type)
    if not isinstance(first, ir.Type):
        builder.store(first, place)
    return place


class Prefetcher:
    """Fetches from an address on, at a `share` of the pace at which a loop reads its own data."""

    def __init__(self, builder: ir.IRBuilder, address: Value, share: Value) -> None:
        self._builder, self._cursor = builder, variable(builder, address)
        self._rate = builder.udiv(I64(1 << 16), share)  # Dividing in a loop would be slow.

    def fetch(self, size: int) -> None:
        builder = self._builder
        address = builder.load(self._cursor)
        pace = builder.lshr(builder.mul(I64(size), self._rate), I64(16))
        for line in range(0, size, 64):
            target = pointer(builder, builder.add(address, I64(line)), I8)
            # For reading, as data, into the second-level cache: the first has less bandwidth.
            call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(2), I32(1))
        builder.store(builder.add(address, pace), self._cursor)


def widen(builder: ir.IRBuilder, halves: Value, is_bf16: bool, converts_fp16: bool) -> Value:
    """Convert a vector of 16-bit floats, given as integers, to fp32, exactly."""
    lanes = halves.type.count
    words, floats = ir.VectorType(I32, lanes), ir.VectorType(ir.FloatType(), lanes)

    def every(value: int) -> Value:
        return words([value] * lanes)

    if is_bf16:
        return builder.bitcast(builder.shl(builder.zext(halves, words), every(16)), floats)
    if converts_fp16:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)
    # LLVM would call a library function that isn't there. Move the bits, and mend the exponent.
    bits = builder.and_(builder.shl(builder.sext(halves, words), every(13)), every(-0x70002000))
    is_special = builder.icmp_signed("==", builder.and_(bits, every(31 << 23)), every(31 << 23))
    bits = builder.select(is_special, builder.or_(bits, every(255 << 23)), bits)
    return builder.fmul(builder.bitcast(bits, floats), floats([2.0**112] * lanes))
