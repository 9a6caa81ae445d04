"""`cache_attention`, with the same bits for a query whatever else is in the pass.

A query's keys are taken in the order of their positions, wherever a tree has put them, in parts
that begin at multiples of `SLOTS`. Each part has a softmax of its own, and the parts are folded
together in order. Where there are too few jobs, threads share out the parts, and a second step
folds them.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mtp_kernels.cpu_ops.attention_part import (
    LOWEST,
    REACH_BYTES,
    SUMMARY,
    attend,
    find_reach,
    fold,
    reach_at,
    span,
)
from mtp_kernels.cpu_ops.float_product import SCORES, SLOTS
from mtp_kernels.cpu_ops.inputs import ceil_div, pack_floats, tile_at
from mtp_kernels.cpu_ops.memory import Record, fields, floats, integers, reader
from mtp_kernels.cpu_ops.operands import (
    ATTENTION,
    CACHE,
    HEADER,
    KINDS,
    MERGE,
    ROWS,
    Operands,
    Step,
    expect,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.tiles import TILE_ROWS, product, weighted_sum
from mtp_kernels.cpu_ops.vector import (
    FP32,
    VECTOR_BYTES,
    exp,
    full,
    higher,
    load,
    load_some,
    store,
    store_some,
)
from mtp_kernels.settings import Caches, Scoring

_QUERIES = 8 * TILE_ROWS  # in a job: pairs of a token and a head
_MOST_SHARED_QUERIES = 512

# `size` is a head's, or a vector's if that is more. `line` is the bytes that hold as many floats.
_LAYOUT = fields(
    f"{HEADER} kv_heads capacity head_dim size line group window product weighted_sum parts "
    "is_gated",
    scale=np.float32,
    q=ROWS,
    keys=CACHE,
    values=CACHE,
    out=ROWS,
)
_step_at = reader(_LAYOUT)


def attention_steps(
    operands: Operands, q: Tensor, caches: Caches, scoring: Scoring, out: Tensor
) -> list[Step]:
    """The caches are fp32 or fp16. A head of under a vector's size must be followed by zeros."""
    (_, kv_heads, capacity, head_dim), kind = caches[0].shape, KINDS[caches[0].dtype]
    size, (group, rest) = max(head_dim, LANES), divmod(out.shape[1], kv_heads * head_dim)
    window, scale, is_gated = scoring
    expect(not rest and all(c.stride(3) == 1 and c.stride(2) >= size for c in caches))
    line = 4 * -(-size // 16) * 16
    shared = min(operands.rows * group * kv_heads, _MOST_SHARED_QUERIES) * -(-capacity // SLOTS)
    parts = operands.memory("parts", shared * (line + SUMMARY), torch.uint8)
    sizes = kv_heads, capacity, head_dim, size, line, group, min(window or 1 << 62, 1 << 62)
    addresses = product(kind).address, weighted_sum(kind).address, operands.address(parts)
    tensors = operands.lines(q, out.shape[1] * (1 + is_gated)), *map(operands.cache, caches)
    scale = 1 / math.sqrt(head_dim) if scale is None else scale
    values = *sizes, *addresses, is_gated, scale, *tensors, operands.lines(out, out.shape[1])
    scratch = (_QUERIES + TILE_ROWS + 1) * (2 * line + SUMMARY + REACH_BYTES)
    scratch += 8 * TILE_ROWS * SCORES
    return [operands.step(name, _LAYOUT, *values, scratch=scratch) for name in (ATTENTION, MERGE)]


@kernel
def _count_blocks(step: Record) -> int:
    return ceil_div(tokens_at(step.tokens).longest * step.group, _QUERIES)


@kernel
def _count_splits(step: Record, threads: int) -> tuple[int, int]:
    """Return the whole jobs, and the pieces of each that give every thread as many."""
    tokens = tokens_at(step.tokens)
    jobs = tokens.sequences * step.kv_heads * _count_blocks(step)
    if (
        not 0 < jobs < 4 * threads
        or tokens.count * step.group * step.kv_heads > _MOST_SHARED_QUERIES
    ):
        return jobs, 1
    return jobs, threads // math.gcd(jobs, threads)


@kernel
def count_attention_jobs(address: int, threads: int) -> int:
    step = _step_at(address)
    jobs, splits = _count_splits(step, threads)
    return jobs * splits if step.kernel == ATTENTION else jobs * (splits > 1)


@kernel
def _query_at(step: Record, rows: Record, head: int, query: int, gap: int) -> int:
    """Query `n` is of row `n // group`. `gap` heads lie between one query and the next."""
    (row, member), pitch = divmod(query, step.group), 4 * step.head_dim * (1 + gap)
    return rows.address + row * rows.stride + pitch * (head * step.group + member)


@kernel
def attention_job(address: int, job: int, threads: int, scratch: int) -> None:
    step = _step_at(address)
    splits, is_merge = _count_splits(step, threads)[1], step.kernel == MERGE
    whole, split = divmod(job, 1 if is_merge else splits)
    context, block = divmod(whole, _count_blocks(step))
    sequence, head = divmod(context, step.kv_heads)
    firsts = integers(tokens_at(step.tokens).firsts)
    first = firsts[sequence] * step.group + block * _QUERIES
    count = min(_QUERIES, firsts[sequence + 1] * step.group - first)
    if count <= 0:
        return
    line, stride, tiles = step.line, step.line + SUMMARY, ceil_div(count, TILE_ROWS)
    queries, wholes = scratch, scratch + _QUERIES * line
    reaches = wholes + _QUERIES * stride
    out = reaches + _QUERIES * REACH_BYTES
    for query in range(count):
        find_reach(step, (first + query) // step.group, reach_at(reaches + query * REACH_BYTES))
        for i in range(0, stride, VECTOR_BYTES):
            store(wholes + query * stride + i, full(0))
        floats(wholes + query * stride + line)[0] = LOWEST
    scale = full(step.scale)
    for tile in range(0 if is_merge else tiles):
        top, height = tile_at(count, tile)
        for query in range(height):
            source = _query_at(step, step.q, head, first + top + query, step.is_gated)
            for i in range(0, step.size, LANES):
                store(out + 4 * i, load_some(source + 4 * i, step.head_dim - i) * scale)
            target = queries + top * line + query * VECTOR_BYTES
            pack_floats(out, step.size, FP32, target, height * VECTOR_BYTES)

    k, v = step.keys, step.values
    keys = k.address + sequence * k.sequence_stride + head * k.head_stride
    values = v.address + sequence * v.sequence_stride + head * v.head_stride
    start, _, end = span(reaches, count, 0, step.capacity)
    low, parts = start // SLOTS, max(ceil_div(end, SLOTS) - start // SLOTS, 0)
    pieces, room = 1 if is_merge else splits, ceil_div(step.capacity, SLOTS)
    for part in range(low + parts * split // pieces, low + parts * (split + 1) // pieces):
        for tile in range(tiles):
            top, height = tile_at(count, tile)
            if not is_merge:
                some = queries + top * line, reaches + top * REACH_BYTES
                attend(step, height, some[0], some[1], part * SLOTS, (keys, values), out)
            for query in range(top, top + height):
                summary = out + (query - top) * stride
                shared = (
                    step.parts + (((first + query) * step.kv_heads + head) * room + part) * stride
                )
                if is_merge or splits == 1:
                    fold(step, shared if is_merge else summary, wholes + query * stride)
                else:
                    for i in range(0, line + VECTOR_BYTES, VECTOR_BYTES):
                        store(shared + i, load(summary + i))
    for query in range(count if is_merge or splits == 1 else 0):
        sums, result = wholes + query * stride, _query_at(step, step.out, head, first + query, 0)
        gates = _query_at(step, step.q, head, first + query, 1) + 4 * step.head_dim
        # A mass is less than 1 only if nothing was seen.
        inverse = full(1) / higher(full(floats(sums + line)[1]), full(1))
        for i in range(0, step.head_dim, LANES):
            seen, left = load(sums + 4 * i) * inverse, step.head_dim - i
            if step.is_gated:
                seen = seen / (full(1) + exp(full(0) - load_some(gates + 4 * i, left)))
            store_some(result + 4 * i, seen, left)
