"""`norm_argmax`: after the product, a job picks from one row, which is still in cache."""

import numpy as np
import torch
from torch import Tensor

from mtp_kernels.cpu_ops.linear import linear_step
from mtp_kernels.cpu_ops.memory import fields, floats, integers, reader
from mtp_kernels.cpu_ops.operands import (
    BEST,
    HEADER,
    ROWS,
    Operands,
    Step,
    Tokens,
    as_rows,
    empty_rows,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.program import Program
from mtp_kernels.cpu_ops.vector import exp, full, higher, highest, load, store, total

_LAYOUT = fields(
    f"{HEADER} size token_ids token probability", products=ROWS, scale=np.float64, cap=np.float64
)
_step_at = reader(_LAYOUT)


def run(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    token_ids: Tensor | None,
    eps: float,
    logit_scale: float,
    logit_cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, size = as_rows(x), len(weight)
    tokens, matrix = Tokens(len(rows)), (weight, weight_scale, None)
    products, normed = empty_rows(rows, size + LANES)[:, :size], rows.new_empty(x.shape)
    best = rows.new_empty(x.shape[:-1], dtype=torch.int64), rows.new_empty(x.shape[:-1])
    steps = (
        linear_step(tokens, [(rows, gain)], eps, matrix, products, normed=normed.view_as(rows)),
        best_step(tokens, products, token_ids, logit_scale, logit_cap, *best),
    )
    Program(steps).run()
    return normed.to(x.dtype), *best


def best_step(
    tokens: Tokens,
    products: Tensor,
    token_ids: Tensor | None,
    logit_scale: float,
    logit_cap: float | None,
    token: Tensor,
    probability: Tensor,
) -> Step:
    """Each row of `products` must have room for a further vector. It is overwritten."""
    operands = Operands(tokens)
    ids = None if token_ids is None else token_ids.contiguous()
    values = products.shape[1], *map(operands.address, (ids, token, probability))
    scaling = logit_scale, logit_cap or 0.0
    return operands.step(BEST, _LAYOUT, *values, operands.rows(products), *scaling, scratch=0)


@kernel
def count_best_jobs(address: int) -> int:
    return int(tokens_at(_step_at(address).tokens).count)


@kernel
def best_job(address: int, row: int) -> None:
    step = _step_at(address)
    start = step.products.address + row * step.products.stride
    logits, vectors = floats(start), range(start, start + 4 * step.size, 4 * LANES)
    for i in range(step.size, step.size + LANES):
        logits[i] = 0
    spoiled = full(0)  # Zero times a logit is NaN unless the logit is finite.
    for vector in vectors:
        values = load(vector) * full(step.scale)
        spoiled = spoiled + values * full(0)
        if step.cap:
            decay = exp(values * full(-2 / step.cap))
            values = full(step.cap) * ((full(1) - decay) / (full(1) + decay))
        store(vector, values)
    for i in range(step.size, step.size + LANES):
        logits[i] = -np.inf
    bests, masses = full(-np.inf), full(0)
    for vector in vectors:
        bests = higher(bests, load(vector))
    best = highest(bests)
    for vector in vectors:
        masses = masses + exp(load(vector) - full(best))
    winner = 0
    while winner < step.size - 1 and logits[winner] != best:
        winner += 1
    integers(step.token)[row] = integers(step.token_ids)[winner] if step.token_ids else winner
    floats(step.probability)[row] = 1 / total(masses) + total(spoiled)
