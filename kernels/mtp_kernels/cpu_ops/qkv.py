"""`norm_qkv_rope`: a job takes one whole head, and stores it where it belongs."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from mtp_kernels.cpu_ops.inputs import Source, ceil_div, normalize
from mtp_kernels.cpu_ops.memory import Record, fields, floats, integers, reader
from mtp_kernels.cpu_ops.operands import (
    CACHE,
    HEADER,
    POSITION,
    QKV,
    ROWS,
    SEQUENCE,
    SLOT,
    TABLE_WIDTH,
    VECTOR,
    Operands,
    Step,
    expect,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.projection import (
    COLUMNS,
    JOBS,
    MATRIX,
    count_blocks,
    describe,
    locate_job,
    multiply,
)
from mtp_kernels.cpu_ops.vector import FP16, FP32, load, load_some, store_halves, store_some
from mtp_kernels.settings import Caches, Rotation
from mtp_kernels.weight import Weight

_PROJECTION = fields("", matrix=MATRIX, gain=VECTOR, cache=CACHE)
_LAYOUT = fields(
    f"{HEADER} head_dim rotary_dim capacity table_rows interleaved is_gated",
    eps=np.float64,
    jobs=JOBS,
    query=_PROJECTION,
    key=_PROJECTION,
    value=_PROJECTION,
    cos_sin=ROWS,
    out=ROWS,
)
_step_at = reader(_LAYOUT)


def qkv_steps(
    operands: Operands,
    source: Source,
    weights: Sequence[Weight],
    rotation: Rotation,
    caches: Caches,
    out: Tensor,
) -> list[Step]:
    """The caches are fp32, or fp16 with adjacent dimensions."""
    (_, kv_heads, capacity, head_dim), (rows, turned) = caches[0].shape, rotation.cos_sin.shape
    queries, keys, values = (weight.outputs for weight in weights)
    expect(keys == values == kv_heads * head_dim and queries % keys == 0 and turned <= head_dim)
    steps, jobs, matrices, scratch = describe(operands, source, weights, head_dim + 2 * COLUMNS)
    gains = (operands.vector(gain, head_dim) for gain in (*rotation[2:4], None))
    stores = (0, FP32, 0, 0, 0, 4), *map(operands.cache, caches)
    sizes = head_dim, turned, capacity, rows, rotation.interleaved, rotation.is_gated
    tensors = operands.lines(rotation.cos_sin.contiguous(), turned), operands.lines(out, queries)
    record = (
        *sizes,
        source.parts[0][1].eps,
        jobs,
        *zip(matrices, gains, stores, strict=True),
        *tensors,
    )
    return [*steps, operands.step(QKV, _LAYOUT, *record, scratch=scratch)]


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
def _copy(source: int, size: int, out: int, cache: Record) -> None:
    if cache.kind == FP16:
        for i in range(0, size, LANES):
            store_halves(out + 2 * i, load(source + 4 * i), size - i)
    elif cache.dim_stride == 4:
        for i in range(0, size, LANES):
            store_some(out + 4 * i, load(source + 4 * i), size - i)
    else:
        for i in range(size):
            floats(out + i * cache.dim_stride)[0] = floats(source)[i]


@kernel
def qkv_job(address: int, job: int, jobs: int, scratch: int) -> None:
    step = _step_at(address)
    part, size, tokens = step.query, step.head_dim, tokens_at(step.tokens)
    head, tiles, first, rows = locate_job(step, job, jobs)
    heads, kv_heads = part.matrix.outputs // size, step.key.matrix.outputs // size
    is_query, is_value = head < heads, head >= heads + kv_heads
    is_plain = is_value or (is_query and step.is_gated != 0 and head % 2 == 1)
    if not is_query:
        part, head = step.value if is_value else step.key, (head - heads) % kv_heads
    # A head may begin inside a panel.
    products, skipped, cache = scratch + step.jobs.products, head * size % COLUMNS, part.cache
    stride = 4 * COLUMNS * ceil_div(skipped + size, COLUMNS)
    for i in range(0, skipped + size, COLUMNS):
        column = head * size - skipped + i
        multiply(part.matrix, column, tokens, tiles, scratch, products + 4 * i, stride)
    for row in range(rows):
        values = products + row * stride + 4 * skipped
        token = integers(tokens.table + 8 * TABLE_WIDTH * (first + row))
        if part.gain.address and not is_plain:
            normalize(values, size, part.gain, step.eps, values)
        if not is_plain:
            _rotate(step, values, token[POSITION])
        if is_query:
            out = step.out.address + (first + row) * step.out.stride + 4 * head * size
        elif 0 <= token[SLOT] < step.capacity:
            out = cache.address + token[SEQUENCE] * cache.sequence_stride + head * cache.head_stride
            out += token[SLOT] * cache.slot_stride
        else:
            continue
        _copy(values, size, out, cache)
