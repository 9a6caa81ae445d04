"""Attention for so few queries that most lanes would idle: a head's dimensions lie across them.

The scratch holds the queries as `dot` takes them, then each one's scores, then its sums and mass.
"""

import numpy as np

from mtp_kernels.cpu_ops.memory import Record, floats
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.tiles import TILE_ROWS, dot
from mtp_kernels.cpu_ops.vector import FP32, VECTOR_BYTES, exp, full, load, store, total

SLOTS = 64  # at a time, so that their scores stay in the first-level cache
_MOST_QUERIES = min(TILE_ROWS, LANES // 2)  # These fit in the scratch of one vector of queries.
_CHUNK = 4 * LANES  # dimensions whose sums are in registers together


@kernel
def is_narrow(step: Record, count: int) -> bool:
    is_dense = step.keys.dim_stride == 4 and step.values.dim_stride == 4
    return count <= _MOST_QUERIES and step.head_dim % _CHUNK == 0 and is_dense


@kernel
def _sums_at(step: Record, count: int, query: int, scratch: int) -> int:
    return scratch + 4 * count * (step.head_dim + SLOTS) + 4 * query * (step.head_dim + LANES)


@kernel
def start_query(step: Record, count: int, query: int, source: int, scratch: int) -> None:
    scale, sums = full(1 / np.sqrt(step.head_dim)), _sums_at(step, count, query, scratch)
    for offset in range(0, 4 * step.head_dim, VECTOR_BYTES):
        store(scratch + offset * count + query * VECTOR_BYTES, load(source + offset) * scale)
        store(sums + offset, full(0))
    store(sums + 4 * step.head_dim, full(0))


@kernel
def score(step: Record, count: int, keys: int, slots: int, ahead: int, scratch: int) -> int:
    """Return the address of the scores [count, SLOTS]."""
    size, stride = step.head_dim, step.keys.slot_stride
    scores = scratch + 4 * count * size
    dot(FP32, count, scratch, keys, stride, slots, size, scores, 4 * SLOTS, ahead, 1)
    return scores


@kernel
def add_values(step: Record, count: int, values: int, slots: int, bests: int, scratch: int) -> None:
    """One step of an online softmax. `bests` holds each query's highest score so far."""
    size = step.head_dim
    for query in range(count):
        scores = scratch + 4 * (count * size + query * SLOTS)
        weights, sums = floats(scores), _sums_at(step, count, query, scratch)
        old = best = floats(bests)[query]
        for slot in range(slots):
            best = weights[slot] if weights[slot] > best else best
        for slot in range(slots, SLOTS):
            weights[slot] = -np.inf
        floats(bests)[query], decay = best, exp(full(old - best))
        mass = load(sums + 4 * size) * decay
        for address in range(scores, scores + 4 * slots, VECTOR_BYTES):
            store(address, exp(load(address) - full(best)))
            mass = mass + load(address)
        store(sums + 4 * size, mass)
        for offset in range(0, 4 * size, 4 * _CHUNK):
            out = sums + offset
            a, b = load(out) * decay, load(out + VECTOR_BYTES) * decay
            c, d = load(out + 2 * VECTOR_BYTES) * decay, load(out + 3 * VECTOR_BYTES) * decay
            for slot in range(slots):
                weight = full(weights[slot])
                value = values + slot * step.values.slot_stride + offset
                a, b = a + weight * load(value), b + weight * load(value + VECTOR_BYTES)
                c = c + weight * load(value + 2 * VECTOR_BYTES)
                d = d + weight * load(value + 3 * VECTOR_BYTES)
            store(out, a)
            store(out + VECTOR_BYTES, b)
            store(out + 2 * VECTOR_BYTES, c)
            store(out + 3 * VECTOR_BYTES, d)


@kernel
def store_part(step: Record, count: int, part: int, scratch: int) -> None:
    """Give the masses and the sums a lane for each query, as in any other part."""
    for query in range(count):
        sums = _sums_at(step, count, query, scratch)
        floats(part + VECTOR_BYTES)[query] = total(load(sums + 4 * step.head_dim))
        for dim in range(step.head_dim):
            floats(part + (2 + dim) * VECTOR_BYTES)[query] = floats(sums)[dim]
