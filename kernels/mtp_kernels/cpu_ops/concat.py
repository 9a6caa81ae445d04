"""`norm_concat_linear`: the two halves are joined as they are packed."""

from torch import Tensor

from mtp_kernels.cpu_ops.linear import linear_step
from mtp_kernels.cpu_ops.operands import Tokens, as_rows, empty_rows
from mtp_kernels.cpu_ops.program import Program


def run(
    embeds: Tensor,
    hidden: Tensor,
    embed_gain: Tensor,
    hidden_gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    positions: Tensor | None,
    eps: float,
) -> Tensor:
    if positions is not None:
        embeds = embeds.masked_fill((positions == 0).unsqueeze(-1), 0)
    rows = as_rows(embeds)
    parts = (rows, embed_gain), (as_rows(hidden), hidden_gain)
    out = empty_rows(rows, len(weight))
    Program([linear_step(Tokens(len(rows)), parts, eps, (weight, weight_scale, None), out)]).run()
    return out.view(embeds.shape).to(embeds.dtype)
