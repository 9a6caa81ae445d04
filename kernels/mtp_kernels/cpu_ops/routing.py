"""Choosing a row's experts from the router's products."""

import numpy as np
from torch import Tensor

from mtp_kernels.cpu_ops.extension import EXTENDED_HEADER, extension
from mtp_kernels.cpu_ops.memory import Record, fields, floats, integers, reader
from mtp_kernels.cpu_ops.operands import EXTENSION, ROWS, VECTOR, Operands, Step
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.vector import exp, full, load, load_some, load_stored, store
from mtp_kernels.experts import Choice, Router

_LAYOUT = fields(
    f"{EXTENDED_HEADER} count top_k is_sigmoid groups top_groups renormalizes experts weights",
    least_sum=np.float32,
    scale=np.float32,
    logits=ROWS,
    correction=VECTOR,
)
_step_at = reader(_LAYOUT)
_LOWEST = -1e30  # for NaN, which still has to choose some experts


def route_step(operands: Operands, logits: Tensor, router: Router, out: Choice) -> Step:
    count, least = router.weight.outputs, router.least_sum
    sizes = count, router.top_k, router.is_sigmoid, router.groups, router.top_groups
    values = *sizes, least is not None, *map(operands.address, out), least or 0, router.scale
    tensors = operands.lines(logits, count), operands.vector(router.correction, count)
    header, scratch = extension(route_job, per_row=1), 12 * (count + LANES)
    return operands.step(EXTENSION, _LAYOUT, *header, *values, *tensors, scratch=scratch)


@kernel
def _take_best(address: int, count: int) -> int:
    """Return the index of the first of the highest floats, and put it below all others."""
    values, best = floats(address), 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    values[best] = -np.inf
    return best


@kernel
def _score(step: Record, logits: int, scores: int, ranked: int) -> None:
    top, mass = floats(logits)[0], np.float32(0)
    for i in range(step.count):
        top = max(top, floats(logits)[i])
    for i in range(0, step.count, LANES):
        x = load_some(logits + 4 * i, step.count - i)
        sigmoids = full(1) / (full(1) + exp(full(0) - x))
        store(scores + 4 * i, sigmoids if step.is_sigmoid else exp(x - full(top)))
    for i in range(step.count):
        mass += floats(scores)[i]
    for i in range(0, step.count, LANES):
        values, bias = load(scores + 4 * i) / full(1 if step.is_sigmoid else mass), step.correction
        store(scores + 4 * i, values)
        if bias.address:
            values = values + load_stored(bias.address, bias.kind, i, step.count - i)
        store(ranked + 4 * i, values)
    for i in range(step.count):
        if not floats(ranked)[i] > _LOWEST:
            floats(ranked)[i] = _LOWEST


@kernel
def _drop_groups(step: Record, ranked: int, merits: int) -> None:
    size, values = step.count // step.groups, floats(ranked)
    for group in range(step.groups):
        first = second = np.float32(_LOWEST)
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, values[i]), max(second, min(first, values[i]))
        floats(merits)[group] = first + second
    for _ in range(step.top_groups):
        _take_best(merits, step.groups)
    for i in range(step.count):
        if floats(merits)[i // size] > -np.inf:
            values[i] = -np.inf


@kernel
def route_job(address: int, row: int, scratch: int) -> None:
    step = _step_at(address)
    scores, ranked = scratch, scratch + 4 * (step.count + LANES)
    _score(step, step.logits.address + row * step.logits.stride, scores, ranked)
    if step.top_groups < step.groups:
        _drop_groups(step, ranked, ranked + 4 * (step.count + LANES))
    experts = integers(step.experts + 8 * row * step.top_k)
    weights, mass = floats(step.weights + 4 * row * step.top_k), np.float32(0)
    for rank in range(step.top_k):
        experts[rank] = _take_best(ranked, step.count)
        mass += floats(scores)[experts[rank]]
    mass = max(mass, step.least_sum) if step.renormalizes else np.float32(1)
    for rank in range(step.top_k):
        weights[rank] = floats(scores)[experts[rank]] / mass * step.scale
