"""Memory by address, which is how kernels are given everything."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from mtp_kernels.cpu_ops.emitting import I8, I32, I64, Value, call, pointer
from mtp_kernels.cpu_ops.processor import IS_ARM, IS_X86

# In a kernel, a view of a structured NumPy value, with its fields as attributes.
Record: TypeAlias = Any


def instruction(signature: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make `emit(builder, *values)` a function that kernels can call, with that Numba signature."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, given: Any, packed: Any) -> Value:
            values = zip(cgutils.unpack_tuple(builder, packed[0]), *given.args, signature.args)  # noqa: B905
            result = emit(builder, *(context.cast(builder, *value) for value in values))
            return context.get_dummy_value() if result is None else result

        def resolve(_: Any, *arguments: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

        resolve.__name__ = emit.__name__
        return intrinsic(resolve)

    return define


def fields(integers: str, **others: Any) -> np.dtype[np.void]:
    """Lay out a record: the named integers, and then fields of other types."""
    return np.dtype([*((name, np.int64) for name in integers.split()), *others.items()], align=True)


def reader(layout: np.dtype[np.void]) -> Any:
    """Return a function for kernels, which views the record at an address."""

    @instruction(from_dtype(layout)(types.int64))
    def view(builder: ir.IRBuilder, address: Value) -> Value:
        return pointer(builder, address, ir.ArrayType(I8, layout.itemsize))

    return view


@instruction(types.CPointer(types.float32)(types.int64))
def floats(builder: ir.IRBuilder, address: Value) -> Value:
    return pointer(builder, address, ir.FloatType())


@instruction(types.CPointer(types.int64)(types.int64))
def integers(builder: ir.IRBuilder, address: Value) -> Value:
    return pointer(builder, address, I64)


@instruction(types.CPointer(types.int32)(types.int64))
def words(builder: ir.IRBuilder, address: Value) -> Value:
    return pointer(builder, address, I32)


@instruction(types.CPointer(types.uint8)(types.int64))
def flags(builder: ir.IRBuilder, address: Value) -> Value:
    return pointer(builder, address, I8)


@instruction(types.int64(types.int64, types.int64))
def atomic_add(builder: ir.IRBuilder, address: Value, amount: Value) -> Value:
    """Return the old value. Whoever reads the new one also sees this thread's earlier writes."""
    return builder.atomic_rmw("add", pointer(builder, address, I64), amount, "acq_rel")


@instruction(types.int64(types.int64))
def atomic_load(builder: ir.IRBuilder, address: Value) -> Value:
    return builder.load_atomic(pointer(builder, address, I64), "acquire", 8, typ=I64)


@instruction(types.void())
def pause(builder: ir.IRBuilder) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:  # Its own hint, `yield`, takes no time on most cores.
        call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@instruction(types.void(types.int64, types.int32))
def call_address(builder: ir.IRBuilder, address: Value, argument: Value) -> None:
    """Call the C function at an address, which takes one int or ignores it."""
    builder.call(pointer(builder, address, ir.FunctionType(ir.VoidType(), [I32])), [argument])
