"""`linear_residual`."""

from torch import Tensor

from mtp_kernels.cpu_ops.linear import linear_step
from mtp_kernels.cpu_ops.operands import Tokens, as_rows, empty_rows
from mtp_kernels.cpu_ops.program import Program


def run(
    x: Tensor, weight: Tensor, weight_scale: Tensor | None, bias: Tensor | None, residual: Tensor
) -> Tensor:
    rows, matrix = as_rows(x), (weight, weight_scale, bias)
    out, tokens = empty_rows(rows, len(weight)), Tokens(len(rows))
    Program([linear_step(tokens, [(rows, None)], 0, matrix, out, residual=as_rows(residual))]).run()
    return out.view(residual.shape).to(x.dtype)
