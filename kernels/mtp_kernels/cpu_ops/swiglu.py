"""`norm_swiglu`: a job takes matching gate and up rows, so neither is written out."""

from torch import Tensor

from mtp_kernels.cpu_ops.memory import fields, reader
from mtp_kernels.cpu_ops.operands import (
    HEADER,
    MATRIX,
    ROWS,
    SWIGLU,
    Matrix,
    Operands,
    Step,
    Tokens,
    as_rows,
    empty_rows,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.program import Program
from mtp_kernels.cpu_ops.projection import (
    COLUMNS,
    INPUT,
    begin_job,
    ceil_div,
    count_blocks,
    describe_input,
    multiply,
)
from mtp_kernels.cpu_ops.vector import exp, full, load, store_some

_LAYOUT = fields(HEADER, input=INPUT, gate=MATRIX, up=MATRIX, out=ROWS)
_step_at = reader(_LAYOUT)


def run(
    x: Tensor,
    gain: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_scale: Tensor | None,
    up_scale: Tensor | None,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    eps: float,
) -> Tensor:
    rows, width = as_rows(x), len(up_weight)
    out = empty_rows(rows, width)
    gate, up = (gate_weight, gate_scale, gate_bias), (up_weight, up_scale, up_bias)
    Program([swiglu_step(Tokens(len(rows)), rows, gain, eps, gate, up, out)]).run()
    return out.view(*x.shape[:-1], width).to(x.dtype)


def swiglu_step(
    tokens: Tokens,
    x: Tensor,
    gain: Tensor,
    eps: float,
    gate: Matrix,
    up: Matrix,
    out: Tensor,
) -> Step:
    operands = Operands(tokens)
    source, scratch = describe_input(operands, [(x, gain)], eps, 2 * COLUMNS)
    values = source, operands.matrix(*gate), operands.matrix(*up), operands.rows(out)
    return operands.step(SWIGLU, _LAYOUT, *values, scratch=scratch)


@kernel
def count_swiglu_jobs(address: int) -> int:
    step = _step_at(address)
    return count_blocks(step) * ceil_div(step.gate.outputs, COLUMNS)


@kernel
def swiglu_job(address: int, job: int, jobs: int, previous: int, scratch: int) -> None:
    step = _step_at(address)
    number, first, rows, gates = begin_job(step, step.gate.kind, job, jobs, previous, scratch)
    column, ups = number * COLUMNS, gates + 4 * COLUMNS * rows
    columns = min(COLUMNS, step.gate.outputs - column)
    multiply(step.input, step.gate, column, columns, rows, scratch, gates, 4 * COLUMNS)
    multiply(step.input, step.up, column, columns, rows, scratch, ups, 4 * COLUMNS)
    for row in range(rows):
        out = step.out.address + (first + row) * step.out.stride + 4 * column
        for i in range(0, columns, LANES):
            offset = 4 * (row * COLUMNS + i)
            gate, up = load(gates + offset), load(ups + offset)
            store_some(out + 4 * i, gate / (full(1) + exp(full(0) - gate)) * up, columns - i)
