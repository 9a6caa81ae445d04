"""Attention over one part of the keys, for a tile of queries, and folding such parts together."""

import numpy as np

from mtp_kernels.cpu_ops.float_product import SCORES, SLOTS
from mtp_kernels.cpu_ops.inputs import ceil_div
from mtp_kernels.cpu_ops.memory import Record, fields, flags, floats, integers, reader
from mtp_kernels.cpu_ops.operands import (
    INDEX,
    TABLE_WIDTH,
    VERIFIED,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.tiles import TILE_ROWS, run_tile
from mtp_kernels.cpu_ops.vector import (
    VECTOR_BYTES,
    exp,
    full,
    fused,
    higher,
    highest,
    load,
    load_some,
    load_stored,
    store,
    total,
)

LOWEST = -1e30  # finite, as -inf minus -inf is NaN
# A summary of some keys has a line of weighted values, and then their highest score and mass.
SUMMARY = 64
# A row sees the slots from `start` to `stop`, and then those that are `marked` among the next
# `width` from `first`. The positions of those run on to `end`.
_REACH = fields("start stop end first width marks")
reach_at, REACH_BYTES = reader(_REACH), _REACH.itemsize


@kernel
def find_reach(step: Record, row: int, reach: Record) -> None:
    tokens = tokens_at(step.tokens)
    token = integers(tokens.table + 8 * TABLE_WIDTH * row)
    index, first = token[INDEX], token[VERIFIED]
    marks, width = tokens.mask + row * tokens.mask_width, tokens.mask_width * (index >= 0)
    stop = max(min(min(index, step.capacity - 1) + 1, first), 0)
    width = min(width, step.capacity - first)
    reach.start = min(max(index - step.window + 1, 0), stop)
    # Skip slots before the cache, and take a chain's as more of the text.
    while width > 0 and (first < 0 or (first == stop and flags(marks)[0])):
        stop, first, marks, width = stop + (first >= 0), first + 1, marks + 1, width - 1
    reach.stop, reach.end, reach.first, reach.width, reach.marks = stop, stop, first, width, marks
    for i in range(width):
        reach.end += flags(marks)[i]


@kernel
def _marked_slot(reach: Record, position: int) -> int:
    later, i = position - reach.stop, -1
    while later >= 0:
        i += 1
        later -= flags(reach.marks)[i]
    return reach.first + i


@kernel
def span(reaches: int, count: int, low: int, high: int) -> tuple[int, int, int]:
    """Return the least start, and the greatest stop and end, of queries from `low` to `high`."""
    start, stop, end = high, low, low
    for query in range(count):
        reach = reach_at(reaches + query * REACH_BYTES)
        if max(reach.start, low) < min(reach.end, high):
            start, stop, end = min(start, reach.start), max(stop, reach.stop), max(end, reach.end)
    return max(start, low), min(stop, high), min(end, high)


@kernel
def _weigh(scores: int, start: int, stop: int, summary: int) -> None:
    """Turn whole vectors of scores into weights, and store the highest score and their mass."""
    bests, masses = full(LOWEST), full(0)
    for i in range(start, stop, LANES):
        bests = higher(bests, load(scores + 4 * i))
    best = highest(bests)
    for i in range(start, stop, LANES):
        store(scores + 4 * i, exp(load(scores + 4 * i) - full(best)))
        masses = masses + load(scores + 4 * i)
    floats(summary)[0], floats(summary)[1] = best, total(masses)


@kernel
def attend(
    step: Record,
    height: int,
    queries: int,
    reaches: int,
    low: int,
    caches: tuple[int, int],
    out: int,
) -> None:
    """Summarise the part that begins at `low`, for a tile of queries. Scratch follows `out`."""
    (keys, values), size, stride = caches, step.size, step.line + SUMMARY
    key_stride, value_stride = step.keys.slot_stride, step.values.slot_stride
    scores = out + TILE_ROWS * stride - 4 * low  # Indexed by position, in rows of `SCORES`.
    spare = scores + 4 * SCORES * TILE_ROWS  # likewise
    start, stop, end = span(reaches, height, low, low + SLOTS)
    aligned = start - start % LANES
    if start < stop:
        run_tile(
            step.product, height, queries, keys + start * key_stride, key_stride, stop - start,
            size, scores + 4 * start, 4 * SCORES, values + start * value_stride, 1,
        )  # fmt: skip
    for query in range(height):
        reach, own = reach_at(reaches + query * REACH_BYTES), floats(scores + 4 * SCORES * query)
        for position in range(aligned, min(reach.start, low + SLOTS)):
            own[position] = -np.inf
        for position in range(max(reach.stop, aligned), ceil_div(end, LANES) * LANES):
            own[position] = -np.inf
            if position < reach.end:
                key, few = keys + _marked_slot(reach, position) * key_stride, spare + 4 * low
                run_tile(step.product, height, queries, key, key_stride, 1, size, few, 16, key, 1)
                own[position] = floats(few)[4 * query]
        _weigh(scores + 4 * SCORES * query, aligned, end, out + query * stride + step.line)
    for query in range(height):  # The marked keys' weights wait, as their values lie elsewhere.
        reach, own = reach_at(reaches + query * REACH_BYTES), floats(scores + 4 * SCORES * query)
        for position in range(max(reach.stop, low), min(reach.end, low + SLOTS)):
            floats(spare)[SCORES * query + position], own[position] = own[position], 0
        for i in range(0, step.line * (start >= stop), VECTOR_BYTES):
            store(out + query * stride + i, full(0))
    if start < stop:
        run_tile(
            step.weighted_sum, height, scores + 4 * start, values + start * value_stride,
            value_stride, stop - start, size, out, stride, keys + (low + SLOTS) * key_stride, 1,
        )  # fmt: skip
    for query in range(height):
        reach, sums = reach_at(reaches + query * REACH_BYTES), out + query * stride
        for position in range(max(reach.stop, low), min(reach.end, low + SLOTS)):
            value = values + _marked_slot(reach, position) * value_stride
            weight = full(floats(spare)[SCORES * query + position])
            for i in range(0, size, LANES):
                some = load_stored(value, step.values.kind, i, size - i)
                store(sums + 4 * i, fused(weight, some, load(sums + 4 * i)))


@kernel
def fold(step: Record, part: int, whole: int) -> None:
    ours, theirs = floats(whole + step.line), floats(part + step.line)
    best = max(ours[0], theirs[0])
    old, new = exp(full(ours[0] - best)), exp(full(theirs[0] - best))
    for i in range(0, step.size, LANES):
        some = load_some(part + 4 * i, step.size - i)
        store(whole + 4 * i, fused(some, new, load(whole + 4 * i) * old))
    ours[0], ours[1] = best, highest(fused(full(theirs[1]), new, full(ours[1]) * old))
