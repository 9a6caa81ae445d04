"""`norm_gate`."""

from torch import Tensor

from mtp_kernels.cpu_ops.linear import linear_step
from mtp_kernels.cpu_ops.operands import Tokens, as_rows, empty_rows
from mtp_kernels.cpu_ops.program import Program


def run(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    values: Tensor,
    eps: float,
) -> Tensor:
    rows, matrix = as_rows(x), (weight, weight_scale, bias)
    out, tokens = empty_rows(rows, len(weight)), Tokens(len(rows))
    Program([linear_step(tokens, [(rows, gain)], eps, matrix, out, gated=as_rows(values))]).run()
    return out.view(values.shape).to(x.dtype)
