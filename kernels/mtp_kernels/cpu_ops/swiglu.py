"""`norm_swiglu`: a job takes matching gate and up rows, so neither is written out."""

from collections.abc import Sequence

from torch import Tensor

from mtp_kernels.cpu_ops.inputs import Source, ceil_div
from mtp_kernels.cpu_ops.memory import fields, reader
from mtp_kernels.cpu_ops.operands import HEADER, ROWS, SWIGLU, Operands, Step, expect, tokens_at
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.projection import (
    COLUMNS,
    JOBS,
    MATRIX,
    count_blocks,
    describe,
    locate_job,
    multiply,
)
from mtp_kernels.cpu_ops.vector import exp, full, load, store_some
from mtp_kernels.experts import Stack
from mtp_kernels.weight import Weight

_LAYOUT = fields(HEADER, jobs=JOBS, gate=MATRIX, up=MATRIX, out=ROWS)
_step_at = reader(_LAYOUT)


def swiglu_steps(
    operands: Operands, source: Source, weights: Sequence[Weight | Stack], out: Tensor
) -> list[Step]:
    expect(weights[0].outputs == weights[1].outputs)
    steps, jobs, matrices, scratch = describe(operands, source, weights, 2 * COLUMNS)
    values = jobs, *matrices, operands.lines(out, weights[0].outputs)
    return [*steps, operands.step(SWIGLU, _LAYOUT, *values, scratch=scratch)]


@kernel
def count_swiglu_jobs(address: int) -> int:
    step = _step_at(address)
    return count_blocks(step) * ceil_div(step.gate.outputs, COLUMNS)


@kernel
def swiglu_job(address: int, job: int, jobs: int, scratch: int) -> None:
    step = _step_at(address)
    number, tiles, first, rows = locate_job(step, job, jobs)
    column, gates = number * COLUMNS, scratch + step.jobs.products
    columns, tokens = min(COLUMNS, step.gate.outputs - column), tokens_at(step.tokens)
    ups = gates + 4 * COLUMNS * rows
    multiply(step.gate, column, tokens, tiles, scratch, gates, 4 * COLUMNS)
    multiply(step.up, column, tokens, tiles, scratch, ups, 4 * COLUMNS)
    for row in range(rows):
        out = step.out.address + (first + row) * step.out.stride + 4 * column
        for i in range(0, columns, LANES):
            offset = 4 * (row * COLUMNS + i)
            gate, up = load(gates + offset), load(ups + offset)
            store_some(out + 4 * i, gate / (full(1) + exp(full(0) - gate)) * up, columns - i)
