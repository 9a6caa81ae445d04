"""`norm_topk`: after the product, a job picks from one row of it, while that is in the cache."""

import numpy as np
import torch
from torch import Tensor

from mtp_kernels.cpu_ops.memory import Record, fields, floats, integers, reader
from mtp_kernels.cpu_ops.operands import HEADER, PICK, ROWS, Operands, Step, expect
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.vector import exceeds, exp, full, load, load_some, store, total
from mtp_kernels.settings import Ranking

_LAYOUT = fields(
    f"{HEADER} size k token_ids best probabilities",
    products=ROWS,
    noise=ROWS,
    scale=np.float64,
    cap=np.float64,
    temperature=np.float64,
)
_step_at = reader(_LAYOUT)


def pick_step(
    operands: Operands,
    products: Tensor,
    ranking: Ranking,
    noise: Tensor | None,
    results: tuple[Tensor, Tensor],
) -> Step:
    """`products` has room for a vector after each row. `results` are tokens and probabilities."""
    (k, scale, cap, temperature, ids), size = ranking, products.shape[1]
    expect(k <= size and (ids is None or (ids.shape, ids.dtype) == ((size,), torch.int64)))
    addresses = map(operands.address, (None if ids is None else ids.contiguous(), *results))
    lines = operands.lines(products, size), operands.lines(noise, size)
    return operands.step(PICK, _LAYOUT, size, k, *addresses, *lines, scale, cap or 0.0, temperature)


@kernel
def _score(step: Record, start: int, noise: int) -> float:
    """Turn a row of products into scores. Return 0, or NaN if any wasn't finite."""
    for i in range(step.size, step.size + LANES):
        floats(start)[i] = 0
    spoiled = full(0)
    for i in range(0, step.size, LANES):
        values = load(start + 4 * i) * full(step.scale)
        spoiled = spoiled + values * full(0)
        if step.cap:
            decay = exp(values * full(-2 / step.cap))
            values = full(step.cap) * ((full(1) - decay) / (full(1) + decay))
        values = values * full(1 / step.temperature)
        if noise:
            values = values + load_some(noise + 4 * i, step.size - i)
            spoiled = spoiled + values * full(0)
        store(start + 4 * i, values)
    for i in range(step.size, step.size + LANES):
        floats(start)[i] = -np.inf
    return total(spoiled)


@kernel
def pick_job(address: int, row: int) -> None:
    step = _step_at(address)
    start, k = step.products.address + row * step.products.stride, step.k
    spoiled = _score(step, start, step.noise.address + row * step.noise.stride)
    scores, best = floats(start), integers(step.best + 8 * k * row)
    tops = floats(step.probabilities + 4 * k * row)
    for place in range(k):
        best[place], tops[place] = place, -np.inf
    for first in range(0, step.size, LANES):
        if exceeds(load(start + 4 * first), tops[k - 1]):
            for i in range(first, first + LANES):
                place = k
                while place and scores[i] > tops[place - 1]:
                    place -= 1
                for later in range(k - 1, place, -1):
                    best[later], tops[later] = best[later - 1], tops[later - 1]
                if place < k:
                    best[place], tops[place] = i, scores[i]
    top, masses = tops[0], full(0)
    for first in range(0, step.size, LANES):
        masses = masses + exp(load(start + 4 * first) - full(top))
    for place in range(k):
        tops[place] = np.exp(tops[place] - top) / total(masses) + spoiled
        if step.token_ids:
            best[place] = integers(step.token_ids)[best[place]]
