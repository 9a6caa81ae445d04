"""`cache_attention`: the queries of one key/value head lie across the lanes, and share its slots.

So neither product sums across lanes, nor does the softmax, and the caches may have any strides.
A few queries go to `narrow_attention` instead.
Where there are too few jobs, each is split by slots, and a second step merges the parts.
"""

import math

import numpy as np
from torch import Tensor

from mtp_kernels.cpu_ops.memory import Record, fields, flags, floats, integers, reader
from mtp_kernels.cpu_ops.narrow_attention import (
    SLOTS,
    add_values,
    is_narrow,
    score,
    start_query,
    store_part,
)
from mtp_kernels.cpu_ops.operands import (
    ATTENTION,
    CACHE,
    HEADER,
    INDEX,
    MERGE,
    ROWS,
    TABLE_WIDTH,
    VERIFIED,
    Operands,
    Step,
    Tokens,
    as_rows,
    empty_rows,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.program import Program
from mtp_kernels.cpu_ops.projection import ceil_div
from mtp_kernels.cpu_ops.tiles import TILE_VECTORS, outer
from mtp_kernels.cpu_ops.vector import VECTOR_BYTES, exp, full, higher, load, store

_QUERIES = TILE_VECTORS * LANES  # in a job: pairs of a token and a head
_MAX_PARTS = 128
_LOWEST = -1e30  # finite, as -inf minus -inf is NaN

_LAYOUT = fields(
    f"{HEADER} kv_heads capacity head_dim group window", q=ROWS, keys=CACHE, values=CACHE, out=ROWS
)
_step_at = reader(_LAYOUT)


def run(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    verified: Tensor | None,
    mask: Tensor | None,
    window: int | None,
) -> Tensor:
    rows, tokens = as_rows(q.flatten(2)), Tokens()
    tokens.place(np.ones(positions.shape, bool), positions, positions, positions, verified, mask)
    out = empty_rows(rows, rows.shape[1])
    Program(attention_steps(tokens, rows, (keys.float(), values.float()), window, out)).run()
    return out.view(*positions.shape, rows.shape[1]).to(q.dtype)


def attention_steps(
    tokens: Tokens, q: Tensor, caches: tuple[Tensor, Tensor], window: int | None, out: Tensor
) -> list[Step]:
    """`q` and `out` are [rows, heads * D], and the fp32 `caches` hold keys and values."""
    operands, (_, kv_heads, capacity, head_dim) = Operands(tokens), caches[0].shape
    group = q.shape[1] // (kv_heads * head_dim)
    sizes = kv_heads, capacity, head_dim, group, min(window or 1 << 62, 1 << 62)
    values = *sizes, operands.rows(q), *map(operands.cache, caches), operands.rows(out)
    part = 4 * _QUERIES * (head_dim + 10)
    scratch = part + 4 * _QUERIES * (head_dim + SLOTS + 1)
    return [
        operands.step(name, _LAYOUT, *values, scratch=scratch, shared=_MAX_PARTS * part)
        for name in (ATTENTION, MERGE)
    ]


@kernel
def _part_bytes(step: Record) -> int:
    """A part is a line of best scores, one of masses, and one for each dimension of the sums."""
    return 4 * _QUERIES * (step.head_dim + 10)


@kernel
def _count_blocks(step: Record) -> int:
    return ceil_div(tokens_at(step.tokens).longest * step.group, _QUERIES)


@kernel
def _count_unsplit(step: Record) -> int:
    return tokens_at(step.tokens).sequences * step.kv_heads * _count_blocks(step)


@kernel
def _count_splits(step: Record, threads: int) -> int:
    """Split so that every thread gets as many parts, unless there are plenty of jobs."""
    jobs = _count_unsplit(step)
    if not 0 < jobs < 4 * threads:
        return 1
    return max(min(threads // math.gcd(jobs, threads), _MAX_PARTS // jobs), 1)


@kernel
def count_attention_jobs(address: int, threads: int) -> int:
    step = _step_at(address)
    splits = _count_splits(step, threads)
    if step.kernel == MERGE:
        return _count_unsplit(step) if splits > 1 else 0
    return _count_unsplit(step) * splits


@kernel
def _locate(step: Record, unsplit: int) -> tuple[int, int, int, int]:
    """Return a job's sequence and key/value head, its first query and its number of them.

    Query `n` is of row `n // group`.
    """
    context, block = divmod(unsplit, _count_blocks(step))
    sequence, head = divmod(context, step.kv_heads)
    firsts = integers(tokens_at(step.tokens).firsts)
    first = firsts[sequence] * step.group + block * _QUERIES
    return sequence, head, first, min(_QUERIES, firsts[sequence + 1] * step.group - first)


@kernel
def _query_offset(step: Record, rows: Record, head: int, query: int) -> int:
    row, member = divmod(query, step.group)
    return rows.address + row * rows.stride + 4 * step.head_dim * (head * step.group + member)


@kernel
def _reach(step: Record, row: int) -> tuple[int, int, int, int]:
    """Return the range of verified slots that a row sees, and the range that its mask marks."""
    tokens = tokens_at(step.tokens)
    token = integers(tokens.table + 8 * TABLE_WIDTH * row)
    index, verified = token[INDEX], token[VERIFIED]
    if index < 0:
        return 0, 0, 0, 0
    marks, marked = flags(tokens.mask + row * tokens.mask_width), tokens.mask_width
    while marked > 0 and (verified + marked > step.capacity or not marks[marked - 1]):
        marked -= 1
    stop = min(min(index, step.capacity - 1) + 1, verified)
    return max(index - step.window + 1, 0), stop, verified, verified + marked


@kernel
def _span(step: Record, first: int, count: int) -> tuple[int, int]:
    """Return the range of slots that holds all that these queries see."""
    low, high = step.capacity, 0
    for row in range(first // step.group, (first + count - 1) // step.group + 1):
        start, stop, verified, end = _reach(step, row)
        if start < stop:
            low, high = min(low, start), max(high, stop)
        if verified < end:
            low, high = min(low, max(verified, 0)), max(high, end)
    return low, high


@kernel
def _hide(
    step: Record, first: int, count: int, low: int, high: int, scores: int, strides: tuple[int, int]
) -> None:
    """Set to -inf the scores of the slots from `low` to `high` that a query doesn't see.

    `strides` lead to the next slot and the next query.
    """
    tokens = tokens_at(step.tokens)
    for row in range(first // step.group, (first + count - 1) // step.group + 1):
        start, stop, verified, end = _reach(step, row)
        marks = flags(tokens.mask + row * tokens.mask_width)
        lanes = range(max(row * step.group - first, 0), min((row + 1) * step.group - first, count))
        for slot in range(max(low, stop) if start <= low else low, high):
            if not (start <= slot < stop or (verified <= slot < end and marks[slot - verified])):
                for lane in lanes:
                    floats(scores + (slot - low) * strides[0] + lane * strides[1])[0] = -np.inf


@kernel
def _weigh(scores: int, slots: int, line: int, part: int, decays: int) -> None:
    """One step of an online softmax: turn scores into weights, and update the part's masses."""
    for lane in range(0, line, VECTOR_BYTES):
        old = best = load(part + lane)
        for slot in range(slots):
            best = higher(best, load(scores + slot * line + lane))
        mass, decay = full(0), exp(old - best)
        for slot in range(slots):
            weight = exp(load(scores + slot * line + lane) - best)
            store(scores + slot * line + lane, weight)
            mass = mass + weight
        store(part + lane, best)
        store(part + line + lane, load(part + line + lane) * decay + mass)
        store(decays + lane, decay)


@kernel
def _outer(
    width: int,
    left: int,
    strides: tuple[int, int],
    rows: int,
    depth: int,
    right: int,
    out: int,
    decay: int,
    ahead: int,
) -> None:
    outer(width, left, strides[0], strides[1], rows, depth, right, out, decay, ahead)


@kernel
def _finish(step: Record, unsplit: int, parts: int, splits: int, out: int) -> None:
    """Average the parts by their masses in `out`, and store each query's result."""
    _, head, first, count = _locate(step, unsplit)
    line = ceil_div(count, LANES) * VECTOR_BYTES
    addresses = range(parts, parts + splits * _part_bytes(step), _part_bytes(step))
    for lane in range(0, line, VECTOR_BYTES):
        best, mass = full(_LOWEST), full(0)
        for part in addresses:
            best = higher(best, load(part + lane))
        for part in addresses:
            store(part + lane, exp(load(part + lane) - best))
            mass = mass + load(part + line + lane) * load(part + lane)
        inverse = full(1) / higher(mass, full(1))  # A mass is less only if nothing was seen.
        for dim in range(step.head_dim):
            sums = full(0)
            for part in addresses:
                sums = sums + load(part + (2 + dim) * line + lane) * load(part + lane)
            store(out + dim * line + lane, sums * inverse)
    for query in range(count):
        result = floats(_query_offset(step, step.out, head, first + query))
        for dim in range(step.head_dim):
            result[dim] = floats(out + dim * line)[query]


@kernel
def attention_job(address: int, job: int, threads: int, scratch: int, shared: int) -> None:
    step = _step_at(address)
    splits, size = _count_splits(step, threads), step.head_dim
    if step.kernel == MERGE:
        _finish(step, job, shared + job * splits * _part_bytes(step), splits, scratch)
        return
    unsplit, split = divmod(job, splits)
    sequence, head, first, count = _locate(step, unsplit)
    if count <= 0:
        return
    width = ceil_div(count, LANES)
    line = width * VECTOR_BYTES
    queries, scores = scratch, scratch + size * line
    decays = scores + SLOTS * line
    part = shared + job * _part_bytes(step) if splits > 1 else decays + line
    for offset in range(0, size * line, VECTOR_BYTES):
        store(queries + offset, full(0))
        store(part + 2 * line + offset, full(0))
    for lane in range(0, line, VECTOR_BYTES):
        store(part + lane, full(_LOWEST))
        store(part + line + lane, full(0))
    scale, narrow = np.float32(1 / np.sqrt(size)), is_narrow(step, count)
    for query in range(count):
        source = _query_offset(step, step.q, head, first + query)
        if narrow:
            start_query(step, count, query, source, scratch)
            continue
        for dim in range(size):
            floats(queries + dim * line)[query] = floats(source)[dim] * scale

    low, high = _span(step, first, count)
    stop = low + (high - low) * (split + 1) // splits
    k, v = step.keys, step.values
    keys = k.address + sequence * k.sequence_stride + head * k.head_stride
    values = v.address + sequence * v.sequence_stride + head * v.head_stride
    for start in range(low + (high - low) * split // splits, stop, SLOTS):
        slots = min(SLOTS, stop - start)
        some_keys, some_values = keys + start * k.slot_stride, values + start * v.slot_stride
        if narrow:
            by_query = score(step, count, some_keys, slots, some_values, scratch)
            _hide(step, first, count, start, start + slots, by_query, (4, 4 * SLOTS))
            add_values(step, count, some_values, slots, part, scratch)
            continue
        strides = k.slot_stride, k.dim_stride
        _outer(width, some_keys, strides, slots, size, queries, scores, 0, some_values)
        _hide(step, first, count, start, start + slots, scores, (line, 4))
        _weigh(scores, slots, line, part, decays)
        strides, next_keys = (v.dim_stride, v.slot_stride), some_keys + slots * k.slot_stride
        _outer(width, some_values, strides, size, slots, scores, part + 2 * line, decays, next_keys)
    if narrow:
        store_part(step, count, part, scratch)
    if splits == 1:
        _finish(step, unsplit, part, 1, queries)
