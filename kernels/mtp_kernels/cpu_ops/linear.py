"""A product, which can also gate values or add a residual."""

from torch import Tensor

from mtp_kernels.cpu_ops.inputs import Source, ceil_div
from mtp_kernels.cpu_ops.memory import fields, floats, reader
from mtp_kernels.cpu_ops.operands import HEADER, LINEAR, ROWS, Operands, Step, tokens_at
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
from mtp_kernels.cpu_ops.vector import exp, full, load, load_some, store_some
from mtp_kernels.experts import Stack
from mtp_kernels.weight import Weight

_LAYOUT = fields(f"{HEADER} size", jobs=JOBS, matrix=MATRIX, gated=ROWS, residual=ROWS, out=ROWS)
_step_at = reader(_LAYOUT)


def linear_steps(
    operands: Operands,
    source: Source,
    weight: Weight | Stack,
    out: Tensor,
    gated: Tensor | None = None,
    residual: Tensor | None = None,
) -> list[Step]:
    """With `gated`, the result is that times the product's sigmoid, which may be one for all."""
    steps, jobs, matrices, scratch = describe(operands, source, [weight], COLUMNS)
    size = out.shape[1] if weight.outputs == 1 else weight.outputs
    lines = (operands.lines(tensor, size) for tensor in (gated, residual, out))
    return [*steps, operands.step(LINEAR, _LAYOUT, size, jobs, *matrices, *lines, scratch=scratch)]


@kernel
def count_linear_jobs(address: int) -> int:
    step = _step_at(address)
    return count_blocks(step) * ceil_div(step.matrix.outputs, COLUMNS)


@kernel
def linear_job(address: int, job: int, jobs: int, scratch: int) -> None:
    step = _step_at(address)
    number, tiles, first, rows = locate_job(step, job, jobs)
    column, products = number * COLUMNS, scratch + step.jobs.products
    columns, tokens = min(COLUMNS, step.matrix.outputs - column), tokens_at(step.tokens)
    multiply(step.matrix, column, tokens, tiles, scratch, products, 4 * COLUMNS)
    is_spread = step.size > step.matrix.outputs
    columns = step.size if is_spread else columns
    for row in range(rows):
        out = step.out.address + (first + row) * step.out.stride + 4 * column
        gated = step.gated.address + (first + row) * step.gated.stride + 4 * column
        residual = step.residual.address + (first + row) * step.residual.stride + 4 * column
        for i in range(0, columns, LANES):
            values = load(products + 4 * (row * COLUMNS + i * (not is_spread)))
            if is_spread:
                values = full(floats(products)[row * COLUMNS])
            if step.gated.address:
                values = load_some(gated + 4 * i, columns - i) / (full(1) + exp(full(0) - values))
            if step.residual.address:
                values = values + load_some(residual + 4 * i, columns - i)
            store_some(out + 4 * i, values, columns - i)
