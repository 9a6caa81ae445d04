"""Steps that few models need. Each kernel is compiled apart, when one of those first does."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from mtp_kernels.cpu_ops.compiling import compile_function
from mtp_kernels.cpu_ops.emitting import I64, Value, pointer
from mtp_kernels.cpu_ops.memory import fields, instruction, reader
from mtp_kernels.cpu_ops.operands import HEADER, tokens_at
from mtp_kernels.cpu_ops.processor import kernel

# How such a step's record starts. Its jobs are so many, and so many for each row and sequence.
EXTENDED_HEADER = f"{HEADER} function jobs row_jobs sequence_jobs"
_header_at = reader(fields(EXTENDED_HEADER))


def extension(job: Any, jobs: int = 0, per_row: int = 0, per_sequence: int = 0) -> tuple[int, ...]:
    """Return the rest of that header. `job` takes its step, its number and a thread's scratch."""
    return _compiled(job).address, jobs, per_row, per_sequence


@cache
def _compiled(job: Any) -> Any:
    return compile_function(job, job.__name__, 3)


@instruction(types.void(*[types.int64] * 4))
def _call(builder: ir.IRBuilder, address: Value, *values: Value) -> None:
    builder.call(pointer(builder, address, ir.FunctionType(ir.VoidType(), [I64] * 3)), values)


@kernel
def count_extension_jobs(address: int) -> int:
    step = _header_at(address)
    tokens = tokens_at(step.tokens)
    return step.jobs + step.row_jobs * tokens.count + step.sequence_jobs * tokens.sequences


@kernel
def extension_job(address: int, job: int, scratch: int) -> None:
    _call(_header_at(address).function, address, job, scratch)
