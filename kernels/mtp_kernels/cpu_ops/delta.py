"""The gated delta rule: a job takes one key head of one sequence, with its value heads.

A state's columns are independent. So a strip of them goes through all the tokens while it lies in
the first-level cache, and each draft has a copy of only that strip.
"""

import numpy as np
import torch
from torch import Tensor

from mtp_kernels.cpu_ops.extension import EXTENDED_HEADER, extension
from mtp_kernels.cpu_ops.inputs import ceil_div, normalize
from mtp_kernels.cpu_ops.memory import Record, fields, flags, floats, integers, reader
from mtp_kernels.cpu_ops.operands import (
    EXTENSION,
    ROWS,
    SLOT,
    TABLE_WIDTH,
    VECTOR,
    VERIFIED,
    Operands,
    Step,
    expect,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.vector import (
    VECTOR_BYTES,
    Vector,
    exp,
    full,
    fused,
    load,
    load_some,
    load_stored,
    store,
    store_some,
    total,
)
from mtp_kernels.delta import L2_EPS, DeltaCache, DeltaRule

_STRIP = 2 * LANES  # columns
_Q, _K, _V, _Z, _B, _A = range(6)
_PART = fields("first stride size")
# In scratch, a token has a line of `line` bytes: its q, k and v, then each head's decay and rate,
# and then q times k. `taps`, `strips`, `drafts` and `lines` are where those parts of scratch begin.
_LAYOUT = fields(
    f"{EXTENDED_HEADER} key_heads group key_dim value_dim tap_count is_tiled states capacity "
    "channels line taps strips drafts lines",
    eps=np.float64,
    parts=np.dtype((_PART, 6)),
    convolution=VECTOR,
    log_rate=VECTOR,
    step_bias=VECTOR,
    gain=VECTOR,
    log=ROWS,
    features=ROWS,
    out=ROWS,
)
_step_at = reader(_LAYOUT)
# A sequence's part in the pass. `row` and `first` are its first token's row and slot.
_RUN = fields("sequence head row first start settled verified stop")
_run_at, _RUN_BYTES = reader(_RUN), _RUN.itemsize


def delta_step(
    operands: Operands, features: Tensor, rule: DeltaRule, cache: DeltaCache, out: Tensor
) -> Step:
    heads, (batch, capacity, _) = rule.key_heads * rule.group, cache.log.shape
    shapes = (batch, heads, rule.key_dim, rule.value_dim), (batch, capacity, rule.features)
    expect(rule.has_sizes() and tuple(t.shape for t in cache) == shapes)
    expect(all(t.dtype == torch.float32 and t.is_contiguous() for t in cache))
    channels, strip = sum(rule.sizes[:3]), 4 * _STRIP * rule.key_dim
    line = 4 * (channels + 2 * rule.group + 1)
    sizes = [_RUN_BYTES, 8 * rule.taps * channels, strip * -(-rule.value_dim // _STRIP)]
    sizes += strip * operands.rows, line * (operands.rows + capacity) + 64
    *starts, scratch = np.cumsum([-(-size // 64) * 64 for size in sizes]).tolist()
    vectors = (
        operands.vector(rule.convolution.flatten(), rule.convolution.numel()),
        *(operands.vector(vector, heads) for vector in (rule.log_rate, rule.step_bias)),
        operands.vector(rule.norm.gain, rule.value_dim),
    )
    record = (
        *extension(delta_job, per_sequence=rule.key_heads),
        *(*rule[:4], rule.taps, rule.is_tiled, operands.address(cache.states), capacity),
        *(channels, line, *starts, rule.norm.eps),
        [(*place, size) for place, size in zip(rule.places, rule.sizes, strict=True)],
        *vectors,
        *(operands.lines(rows, rule.features) for rows in (cache.log.flatten(0, 1), features)),
        operands.lines(out, rule.outputs),
    )
    return operands.step(EXTENSION, _LAYOUT, *record, scratch=scratch)


@kernel
def _silu(x: Vector) -> Vector:
    return x / (full(1) + exp(full(0) - x))


@kernel
def _parent(step: Record, run: Record, slot: int) -> int:
    if slot < run.verified:
        return slot - 1
    tokens, node = tokens_at(step.tokens), slot - run.verified - 1
    marks = flags(tokens.mask + (run.row + slot - run.first) * tokens.mask_width)
    while node >= 0 and not marks[node]:
        node -= 1
    return run.verified + node


@kernel
def _part_at(step: Record, run: Record, part: int, slot: int, is_logged: bool) -> int:
    own = step.parts[part]
    if is_logged:
        rows, row = step.log, run.sequence * step.capacity + slot % step.capacity
    else:
        rows, row = step.features, run.row + slot - run.first
    return rows.address + row * rows.stride + 4 * (own.first + run.head * own.stride)


@kernel
def _read_taps(step: Record, head: int, out: int) -> None:
    """Store the head's convolution as [taps, channels]."""
    weights, stored = step.convolution, out + 4 * step.tap_count * step.channels
    before = 0
    for part in range(_Z):
        size = step.parts[part].size
        first, count = (
            (before * step.key_heads + head * size) * step.tap_count,
            size * step.tap_count,
        )
        for i in range(0, count, LANES):
            values = load_stored(weights.address, weights.kind, first + i, count - i)
            store_some(stored + 4 * i, values, count - i)
        for tap in range(step.tap_count):
            for i in range(size):
                floats(out)[tap * step.channels + before + i] = floats(stored)[
                    i * step.tap_count + tap
                ]
        before += size


@kernel
def _dot(left: int, right: int, size: int) -> float:
    sums = full(0)
    for i in range(0, size, LANES):
        sums = fused(load_some(left + 4 * i, size - i), load_some(right + 4 * i, size - i), sums)
    return total(sums)


@kernel
def _prepare(step: Record, run: Record, slot: int, taps: int, line: int) -> None:
    """Fill a token's line."""
    earlier, size = slot, step.key_dim
    for i in range(0, step.channels, LANES):
        store_some(line + 4 * i, full(0), step.channels - i)
    for tap in range(step.tap_count - 1, -1, -1):
        sums, weights = line, taps + 4 * tap * step.channels
        for part in range(_Z if earlier >= 0 else 0):
            x, count = (
                _part_at(step, run, part, earlier, earlier < run.first),
                step.parts[part].size,
            )
            for i in range(0, 4 * count, VECTOR_BYTES):
                left = count - i // 4
                tapped = load_some(x + i, left), load_some(weights + i, left)
                store_some(sums + i, fused(tapped[0], tapped[1], load_some(sums + i, left)), left)
            sums, weights = sums + 4 * count, weights + 4 * count
        earlier = _parent(step, run, earlier)
    for i in range(0, step.channels, LANES):
        store_some(line + 4 * i, _silu(load(line + 4 * i)), step.channels - i)
    for x, times in ((line, size), (line + 4 * size, 1)):
        scale = full(1 / np.sqrt((_dot(x, x, size) + L2_EPS) * times))
        for i in range(0, size, LANES):
            store_some(x + 4 * i, load(x + 4 * i) * scale, size - i)
    scalars, is_logged = floats(line + 4 * step.channels), slot < run.first
    for member in range(step.group):
        head = run.head * step.group + member
        rate = total(load_stored(step.log_rate.address, step.log_rate.kind, head, 1))
        a = total(load_stored(step.step_bias.address, step.step_bias.kind, head, 1))
        a += floats(_part_at(step, run, _A, slot, is_logged))[member]
        b = floats(_part_at(step, run, _B, slot, is_logged))[member]
        power = -np.exp(rate) * (a if a > 20 else np.log1p(np.exp(a)))
        # A smaller decay would make denormal numbers, which are slow.
        scalars[2 * member] = 0 if power < -50 else np.exp(power)
        scalars[2 * member + 1] = 1 / (1 + np.exp(-b))
    scalars[2 * step.group] = _dot(line, line + 4 * size, size)


@kernel
def _advance(step: Record, line: int, member: int, column: int, before: int, after: int) -> None:
    """Take a strip through a token. Its values make way for its results."""
    q, k, scalars = floats(line), floats(line + 4 * step.key_dim), floats(line + 4 * step.channels)
    held, held_2, seen, seen_2 = full(0), full(0), full(0), full(0)
    for i in range(step.key_dim):
        state, state_2 = load(before + 4 * _STRIP * i), load(before + 4 * (_STRIP * i + LANES))
        held, held_2 = fused(state, full(k[i]), held), fused(state_2, full(k[i]), held_2)
        seen, seen_2 = fused(state, full(q[i]), seen), fused(state_2, full(q[i]), seen_2)
    decay, rate = full(scalars[2 * member]), full(scalars[2 * member + 1])
    values = line + 4 * (2 * step.key_dim + member * step.value_dim + column)
    left, overlap = step.value_dim - column, full(scalars[2 * step.group])
    change = (load_some(values, left) - decay * held) * rate
    change_2 = (load_some(values + VECTOR_BYTES, left - LANES) - decay * held_2) * rate
    store_some(values, fused(change, overlap, decay * seen), left)
    store_some(values + VECTOR_BYTES, fused(change_2, overlap, decay * seen_2), left - LANES)
    for i in range(step.key_dim):
        low, high, key = 4 * _STRIP * i, 4 * (_STRIP * i + LANES), full(k[i])
        store(after + low, fused(key, change, decay * load(before + low)))
        store(after + high, fused(key, change_2, decay * load(before + high)))


@kernel
def _recur(step: Record, run: Record, member: int, scratch: int) -> None:
    head = (run.sequence * step.key_heads + run.head) * step.group + member
    size, strips, drafts = step.value_dim, scratch + step.strips, scratch + step.drafts
    state, strip_bytes = step.states + 4 * head * step.key_dim * size, 4 * _STRIP * step.key_dim
    for i in range(step.key_dim):
        for column in range(0, ceil_div(size, _STRIP) * _STRIP, LANES):
            place = strips + column // _STRIP * strip_bytes + 4 * (_STRIP * i + column % _STRIP)
            store(place, load_some(state + 4 * (i * size + column), size - column))
    for column in range(0, size, _STRIP):
        strip = strips + column // _STRIP * strip_bytes
        for slot in range(run.start, run.stop):
            parent, line = _parent(step, run, slot), step.lines + (slot - run.start) * step.line
            before = (
                strip if parent < run.verified else drafts + (parent - run.verified) * strip_bytes
            )
            after = strip if slot < run.verified else drafts + (slot - run.verified) * strip_bytes
            _advance(step, scratch + line, member, column, before, after)
            for i in range(step.key_dim if slot + 1 == run.settled else 0):
                for j in (0, LANES):
                    values = load(after + 4 * (_STRIP * i + j))
                    store_some(state + 4 * (i * size + column + j), values, size - column - j)


@kernel
def _finish(step: Record, run: Record, slot: int, line: int) -> None:
    """Store a token's results, and log it."""
    size, out = step.value_dim, step.out.address + (run.row + slot - run.first) * step.out.stride
    for member in range(step.group):
        seen, z = (
            line + 4 * (2 * step.key_dim + member * size),
            _part_at(step, run, _Z, slot, False),
        )
        normalize(seen, size, step.gain, step.eps, seen)
        head = (
            member * step.key_heads + run.head if step.is_tiled else run.head * step.group + member
        )
        for i in range(0, size, LANES):
            gates = _silu(load_some(z + 4 * (member * size + i), size - i))
            store_some(out + 4 * (head * size + i), load(seen + 4 * i) * gates, size - i)
    for part in range(_A + 1 if slot >= run.settled - step.tap_count else 0):
        new, logged = _part_at(step, run, part, slot, False), _part_at(step, run, part, slot, True)
        for i in range(0, step.parts[part].size, LANES):
            left = step.parts[part].size - i
            store_some(logged + 4 * i, load_some(new + 4 * i, left), left)


@kernel
def delta_job(address: int, job: int, scratch: int) -> None:
    step = _step_at(address)
    run, tokens = _run_at(scratch), tokens_at(step.tokens)
    run.sequence, run.head = divmod(job, step.key_heads)
    table, spans = integers(tokens.table), integers(tokens.spans + 16 * run.sequence)
    row, end = integers(tokens.firsts)[run.sequence], integers(tokens.firsts)[run.sequence + 1]
    while end > row and table[TABLE_WIDTH * (end - 1) + SLOT] < 0:
        end -= 1
    if end == row:
        return
    run.row, run.first = row, max(table[TABLE_WIDTH * row + SLOT], 0)
    run.stop, run.settled = run.first + end - row, spans[1]
    # These limits only keep wrong numbers within the buffers.
    run.start = min(max(spans[0], run.first - step.capacity, 0), run.first)
    run.verified = max(table[TABLE_WIDTH * row + VERIFIED], run.first, run.stop - tokens.mask_width)
    _read_taps(step, run.head, scratch + step.taps)
    lines = scratch + step.lines - run.start * step.line
    for slot in range(run.start, run.stop):
        _prepare(step, run, slot, scratch + step.taps, lines + slot * step.line)
    for member in range(step.group):
        _recur(step, run, member, scratch)
    for slot in range(run.first, run.stop):
        _finish(step, run, slot, lines + slot * step.line)
