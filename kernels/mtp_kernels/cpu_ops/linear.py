"""`norm_linear`, on a kernel that can also join two inputs, gate values and add a residual."""

from collections.abc import Sequence

from torch import Tensor

from mtp_kernels.cpu_ops.memory import fields, reader
from mtp_kernels.cpu_ops.operands import (
    HEADER,
    LINEAR,
    MATRIX,
    ROWS,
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
from mtp_kernels.cpu_ops.vector import exp, full, load, load_some, store_some

_LAYOUT = fields(HEADER, input=INPUT, matrix=MATRIX, gated=ROWS, residual=ROWS, out=ROWS)
_step_at = reader(_LAYOUT)


def run(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    eps: float,
    may_round: bool = False,
) -> tuple[Tensor, Tensor]:
    rows, matrix = as_rows(x), (weight, weight_scale, bias)
    out = empty_rows(rows, len(weight))
    normed = None if gain is None else empty_rows(rows, x.shape[-1])
    tokens = Tokens(len(rows), may_round)
    Program([linear_step(tokens, [(rows, gain)], eps, matrix, out, normed=normed)]).run()
    product = out.view(*x.shape[:-1], len(weight)).to(x.dtype)
    return x if normed is None else normed.view(x.shape).to(x.dtype), product


def linear_step(
    tokens: Tokens,
    parts: Sequence[tuple[Tensor, Tensor | None]],
    eps: float,
    matrix: Matrix,
    out: Tensor,
    *,
    gated: Tensor | None = None,
    residual: Tensor | None = None,
    normed: Tensor | None = None,
) -> Step:
    """`parts` are rows and their gains. With `gated`, the result is that times the sigmoid."""
    operands = Operands(tokens)
    source, scratch = describe_input(operands, parts, eps, COLUMNS, normed)
    values = source, operands.matrix(*matrix), *map(operands.rows, (gated, residual, out))
    return operands.step(LINEAR, _LAYOUT, *values, scratch=scratch)


@kernel
def count_linear_jobs(address: int) -> int:
    step = _step_at(address)
    return count_blocks(step) * ceil_div(step.matrix.outputs, COLUMNS)


@kernel
def linear_job(address: int, job: int, jobs: int, previous: int, scratch: int) -> None:
    step = _step_at(address)
    number, first, rows, products = begin_job(step, step.matrix.kind, job, jobs, previous, scratch)
    column = number * COLUMNS
    columns = min(COLUMNS, step.matrix.outputs - column)
    multiply(step.input, step.matrix, column, columns, rows, scratch, products, 4 * COLUMNS)
    for row in range(rows):
        out = step.out.address + (first + row) * step.out.stride + 4 * column
        gated = step.gated.address + (first + row) * step.gated.stride + 4 * column
        residual = step.residual.address + (first + row) * step.residual.stride + 4 * column
        for i in range(0, columns, LANES):
            values = load(products + 4 * (row * COLUMNS + i))
            if step.gated.address:
                values = load_some(gated + 4 * i, columns - i) / (full(1) + exp(full(0) - values))
            if step.residual.address:
                values = values + load_some(residual + 4 * i, columns - i)
            store_some(out + 4 * i, values, columns - i)
