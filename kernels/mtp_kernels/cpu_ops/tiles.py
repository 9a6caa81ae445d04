"""The innermost loops, each compiled for one format when that is first needed.

They share one signature, and `run_tile` calls them by address:

    height, x, matrix, stride, count, size, out, out_stride, ahead, share

`x` is a tile of `height` rows. `matrix` has `count` rows of `size`, which lie `stride` bytes apart,
or is one panel. Meanwhile, a `share` of as many bytes as it has is prefetched from `ahead`.
"""

from collections.abc import Callable
from dataclasses import astuple
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from mtp_kernels.cpu_ops.compiling import compile_function
from mtp_kernels.cpu_ops.emitting import I64, Prefetcher, Value, pointer
from mtp_kernels.cpu_ops.float_product import emit_product, emit_weighted_sum
from mtp_kernels.cpu_ops.integer_dots import dots_for
from mtp_kernels.cpu_ops.integer_product import IntegerProduct
from mtp_kernels.cpu_ops.memory import instruction
from mtp_kernels.cpu_ops.processor import CONVERTS_FP16, FEATURES, LANES
from mtp_kernels.formats import Format

TILE_ROWS = 6


@instruction(types.void(*[types.int64] * 11))
def run_tile(builder: ir.IRBuilder, address: Value, *values: Value) -> None:
    builder.call(pointer(builder, address, ir.FunctionType(ir.VoidType(), [I64] * 10)), values)


@cache
def product(format: Format | int) -> Any:
    """Multiply by a quantised weight, or by one of a kind in `vector.py`."""

    def emit(builder: ir.IRBuilder, height: int, ahead: Prefetcher, *values: Value) -> None:
        if isinstance(format, int):
            emit_product(builder, format, height, ahead, *values)
            return
        (x, panel, _, _, *rest), (dots, lanes) = values, dots_for(FEATURES, LANES)
        tile = IntegerProduct(dots(builder, lanes, format), height, CONVERTS_FP16)
        tile.emit(ahead, x, panel, *rest)

    parts = astuple(format) if isinstance(format, Format) else [format]
    return _compile("_".join(["product", *map(str, parts)]).replace("torch.", ""), emit)


@cache
def weighted_sum(kind: int) -> Any:
    return _compile(f"sum_{kind}", lambda builder, *rest: emit_weighted_sum(builder, kind, *rest))


def _compile(name: str, emit: Callable[..., None]) -> Any:
    @instruction(types.void(*[types.int64] * 10))
    def body(builder: ir.IRBuilder, height: Value, *values: Value) -> None:
        for each in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", height, I64(each))):
                emit(builder, each, Prefetcher(builder, *values[-2:]), *values[:-2])

    return compile_function(body, name, 10)
