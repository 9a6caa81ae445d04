"""`norm_qkv_rope`: a job takes one whole head, and stores it where it belongs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mtp_kernels.cpu_ops.memory import Record, fields, floats, integers, reader
from mtp_kernels.cpu_ops.operands import (
    CACHE,
    HEADER,
    MATRIX,
    POSITION,
    QKV,
    ROWS,
    SEQUENCE,
    SLOT,
    TABLE_WIDTH,
    VECTOR,
    Matrix,
    Operands,
    Step,
    Tokens,
    as_rows,
    empty_rows,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.program import Program
from mtp_kernels.cpu_ops.projection import (
    COLUMNS,
    INPUT,
    begin_job,
    ceil_div,
    count_blocks,
    describe_input,
    multiply,
    normalize,
)
from mtp_kernels.cpu_ops.vector import load, load_some, store_some

_PROJECTION = fields("", matrix=MATRIX, gain=VECTOR, cache=CACHE)
_LAYOUT = fields(
    f"{HEADER} head_dim rotary_dim capacity table_rows interleaved",
    input=INPUT,
    query=_PROJECTION,
    key=_PROJECTION,
    value=_PROJECTION,
    cos_sin=ROWS,
    out=ROWS,
)
_step_at = reader(_LAYOUT)


def run(
    x: Tensor,
    gain: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    query_scale: Tensor | None,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    (batch, count), (_, kv_heads, capacity, head_dim) = slots.shape, key_cache.shape
    rows, tokens = as_rows(x), Tokens()
    caches, written = (key_cache, value_cache), slots
    if x.dtype != torch.float32:  # The kernel writes fp32, which torch then rounds into the slots.
        keys, values = rows.new_empty(2, batch, kv_heads, max(count, 1), head_dim)
        caches, written = (keys, values), torch.arange(count, device=x.device)
    tokens.place(np.ones(slots.shape, bool), written, positions, positions)
    matrices = (
        (query_weight, query_scale, query_bias),
        (key_weight, key_scale, key_bias),
        (value_weight, value_scale, value_bias),
    )
    out, rope = empty_rows(rows, len(query_weight)), (cos_sin.contiguous(), interleaved)
    step = qkv_step(tokens, rows, gain, eps, matrices, (query_gain, key_gain), *rope, caches, out)
    Program([step]).run()
    if written is not slots:
        sequence, token = ((slots >= 0) & (slots < capacity)).nonzero(as_tuple=True)
        for cache, new in zip((key_cache, value_cache), caches, strict=True):
            cache[sequence, :, slots[sequence, token]] = new[sequence, :, token].to(x.dtype)
    torch.autograd.graph.increment_version([key_cache, value_cache])
    return out.view(batch, count, len(query_weight) // head_dim, head_dim).to(x.dtype)


def qkv_step(
    tokens: Tokens,
    x: Tensor,
    gain: Tensor,
    eps: float,
    matrices: Sequence[Matrix],
    head_gains: tuple[Tensor | None, Tensor | None],
    cos_sin: Tensor,
    interleaved: bool,
    caches: tuple[Tensor, Tensor],
    out: Tensor,
) -> Step:
    """`matrices` are for q, k and v, `head_gains` for q and k, and the fp32 `caches` k and v."""
    operands, (_, _, capacity, head_dim) = Operands(tokens), caches[0].shape
    source, scratch = describe_input(operands, [(x, gain)], eps, head_dim)
    stores = (0, 0, 0, 0, 0), *map(operands.cache, caches)
    projections = (
        (operands.matrix(*matrix), operands.vector(head_gain), store)
        for matrix, head_gain, store in zip(matrices, (*head_gains, None), stores, strict=True)
    )
    sizes = head_dim, cos_sin.shape[1], capacity, len(cos_sin), interleaved
    values = *sizes, source, *projections, operands.rows(cos_sin), operands.rows(out)
    return operands.step(QKV, _LAYOUT, *values, scratch=scratch)


@kernel
def count_qkv_jobs(address: int) -> int:
    step = _step_at(address)
    outputs = step.query.matrix.outputs + 2 * step.key.matrix.outputs
    return count_blocks(step) * (outputs // step.head_dim)


@kernel
def _rotate(step: Record, head: int, position: int) -> None:
    half, row = step.rotary_dim // 2, min(max(position, 0), step.table_rows - 1)
    table = step.cos_sin.address + row * step.cos_sin.stride
    if step.interleaved:
        values, angles = floats(head), floats(table)
        for i in range(half):
            a, b, c, s = values[2 * i], values[2 * i + 1], angles[i], angles[half + i]
            values[2 * i], values[2 * i + 1] = a * c - b * s, b * c + a * s
        return
    for i in range(0, half, LANES):
        low, high, left = 4 * i, 4 * (half + i), half - i
        first, second = load_some(head + low, left), load_some(head + high, left)
        cos, sin = load_some(table + low, left), load_some(table + high, left)
        store_some(head + low, first * cos - second * sin, left)
        store_some(head + high, second * cos + first * sin, left)


@kernel
def _copy(source: int, size: int, out: int, stride: int) -> None:
    if stride == 4:
        for i in range(0, size, LANES):
            store_some(out + 4 * i, load(source + 4 * i), size - i)
    else:
        for i in range(size):
            floats(out + i * stride)[0] = floats(source)[i]


@kernel
def qkv_job(address: int, job: int, jobs: int, previous: int, scratch: int) -> None:
    step = _step_at(address)
    part, size = step.query, step.head_dim
    head, first, rows, products = begin_job(step, part.matrix.kind, job, jobs, previous, scratch)
    heads, kv_heads = part.matrix.outputs // size, step.key.matrix.outputs // size
    is_query, is_value = head < heads, head >= heads + kv_heads
    if not is_query:
        part, head = step.value if is_value else step.key, (head - heads) % kv_heads
    stride, cache = 4 * COLUMNS * ceil_div(size, COLUMNS), part.cache
    for i in range(0, size, COLUMNS):
        column, columns = head * size + i, min(COLUMNS, size - i)
        multiply(step.input, part.matrix, column, columns, rows, scratch, products + 4 * i, stride)
    for row in range(rows):
        values = products + row * stride
        token = integers(tokens_at(step.tokens).table + 8 * TABLE_WIDTH * (first + row))
        if part.gain.address:
            normalize(values, size, part.gain, step.input.eps, values)
        if not is_value:
            _rotate(step, values, token[POSITION])
        if is_query:
            out = step.out.address + (first + row) * step.out.stride + 4 * head * size
            _copy(values, size, out, 4)
        elif 0 <= token[SLOT] < step.capacity:
            out = cache.address + token[SEQUENCE] * cache.sequence_stride + head * cache.head_stride
            _copy(values, size, out + token[SLOT] * cache.slot_stride, cache.dim_stride)
