"""The gated delta rule. Only the recurrence goes token by token, with a state's strip in registers.

The first launch gives each token a line with its convolved q, k and v, and each head's decay and
rate. Logged tokens that the state lacks get lines too. The second takes the states along the text.
With a tree it stops where they are to be left, and a third goes on from there to every leaf at
once, so no draft's state is ever stored. The last norms the results, and only it writes the log.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels import delta
from mtp_kernels.delta import DeltaCache, DeltaRule
from mtp_kernels.settings import AttentionMetadata
from mtp_kernels.triton_ops.layout import (
    TREE_PARAMETERS,
    token_arguments,
    token_parameters,
    tree_arguments,
    unit_stride,
)
from mtp_kernels.triton_ops.runtime import COMPILER_OPTIONS, launching_on

L2_EPS = tl.constexpr(delta.L2_EPS)
_Q, _K, _V, _Z, _B, _A = map(tl.constexpr, range(6))
# A sequence's run is five slots. Its state comes in as of `start` and is left as of `settled`. The
# pass has the slots from `first` up to `stop`, and those from `verified` on are drafts.
_RUN = tl.constexpr(5)
_TOKENS, _SLOTS = tl.constexpr(8), tl.constexpr(512)  # in a tile, and in a step of counting them
_STRIP = 2048  # floats of a state, for one warp
_STAGES = tl.constexpr(4)

# These change from call to call, and their alignment must not cause a new compilation.
_SIZES = ["tokens", "capacity"]
_CHANGING = [*token_parameters("slots"), *token_parameters("spans"), *TREE_PARAMETERS, *_SIZES]
_MASK = [name for name in TREE_PARAMETERS if not name.startswith("verified")]


@dataclass(frozen=True)
class _Layout:
    """A rule's constants, for a kernel."""

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int
    is_tiled: bool
    features: int
    firsts: tuple[int, ...]  # of the rule's places
    strides: tuple[int, ...]
    values: int  # where these begin in a line, and among the convolution's channels
    decays: int  # in a line, each followed by that head's rate
    line: int


def _layout_of(rule: DeltaRule) -> _Layout:
    values = 2 * rule.key_heads * rule.key_dim
    decays = values + rule.outputs
    line = 16 * triton.cdiv(decays + 2 * rule.key_heads * rule.group, 16)
    firsts, strides = zip(*rule.places, strict=True)
    sizes = *rule[:4], rule.taps, rule.is_tiled, rule.features
    return _Layout(*sizes, firsts, strides, values, decays, line)


@triton.jit
def _column(key_head, L: tl.constexpr, PART: tl.constexpr):
    return key_head * L.strides[PART] + L.firsts[PART]


@triton.jit
def _read(sources, slots, cols, mask):
    """Return the fp32 features `cols` [N] of `slots` [M], from the pass or else the log."""
    features_ptr, token_stride, log_ptr, slot_stride, feature_stride, first, capacity = sources
    slots, cols = slots[:, None], cols[None, :].to(tl.int64)
    new = tl.load(
        features_ptr + (slots - first) * token_stride + cols, mask & (slots >= first), 0.0
    )
    logged = log_ptr + (slots & (capacity - 1)) * slot_stride + cols * feature_stride
    old = tl.load(logged, mask & (slots >= 0) & (slots < first), 0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit
def _convolve(
    sources, taps_ptr, window, live, column, channel,
    SIZE: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return one head's q, k or v [M, BLOCK]. `window` [M, taps or more] has the slots to read."""
    dims, ages = tl.arange(0, BLOCK), tl.arange(0, window.shape[1])[None, :]
    sums = tl.zeros((window.shape[0], BLOCK), tl.float32)
    for age in tl.static_range(TAPS):
        slots = tl.sum(tl.where(ages == age, window, 0), 1)
        x = _read(sources, slots, column + dims, live[:, None] & (dims < SIZE)[None, :])
        taps = tl.load(taps_ptr + (channel + dims) * TAPS + (TAPS - 1 - age), dims < SIZE, 0.0)
        sums += x * taps.to(tl.float32)[None, :]
    return sums * tl.sigmoid(sums)


@triton.jit(do_not_specialize=_CHANGING)
def prepare_kernel(
    features_ptr,
    log_ptr,
    taps_ptr,
    log_rate_ptr,
    step_bias_ptr,
    slots_ptr,
    spans_ptr,
    verified_ptr,
    mask_ptr,
    lines_ptr,
    runs_ptr,
    features_batch_stride,
    features_token_stride,
    log_batch_stride,
    log_token_stride,
    log_feature_stride,
    slots_batch_stride,
    slots_token_stride,
    spans_batch_stride,
    spans_token_stride,
    verified_stride,
    mask_batch_stride,
    mask_token_stride,
    mask_draft_stride,
    drafts,
    tokens,
    capacity,
    L: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_DRAFTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Fill one key head's part of a tile of lines. Line `n` is that of the slot `start + n`."""
    KEY_DIM: tl.constexpr = L.key_dim
    VALUE_DIM: tl.constexpr = L.value_dim
    TAPS: tl.constexpr = L.taps
    tiles = tl.cdiv(capacity + tokens, _TOKENS)
    batch, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    key_head = tl.program_id(1)
    slots_ptr += batch * slots_batch_stride
    spans_ptr += batch * spans_batch_stride
    first = tl.load(slots_ptr)
    # The limits on a run only keep wrong numbers within the buffers.
    start = tl.minimum(tl.maximum(tl.maximum(tl.load(spans_ptr), first - capacity), 0), first)
    verified = first + tokens
    if mask_ptr is not None:
        verified = tl.maximum(tl.load(verified_ptr + batch * verified_stride), first)
    if (tile == 0) & (key_head == 0):
        counts = tl.zeros((_SLOTS,), tl.int32)
        for block in range(0, tokens, _SLOTS):
            some = (block + tl.arange(0, _SLOTS)).to(tl.int64)
            filled = tl.load(slots_ptr + some * slots_token_stride, some < tokens, -1) >= 0
            counts += filled.to(tl.int32)
        stop = first + tl.where(first < 0, 0, tl.sum(counts))
        settled = tl.maximum(tl.load(spans_ptr + spans_token_stride), start)
        run = runs_ptr + batch * _RUN
        tl.store(run, start)
        tl.store(run + 1, tl.minimum(settled, tl.minimum(verified, stop)))
        tl.store(run + 2, first)
        tl.store(run + 3, verified)
        tl.store(run + 4, stop)

    slots = start + tile * _TOKENS + tl.arange(0, _TOKENS)
    token = slots - first
    is_new = (token >= 0) & (token < tokens)
    live = (token < 0) | (tl.load(slots_ptr + token * slots_token_stride, is_new, -1) >= 0)
    if (first >= 0) & (tl.max(live.to(tl.int32)) > 0):
        if mask_ptr is not None:
            nodes = tl.arange(0, BLOCK_DRAFTS).to(tl.int64)[None, :]
            marks = mask_ptr + batch * mask_batch_stride + token[:, None] * mask_token_stride
            marked = tl.load(
                marks + nodes * mask_draft_stride, is_new[:, None] & (nodes < drafts), 0
            )
            ancestors = tl.where(marked != 0, verified + nodes, -1)
        ages, earlier = tl.arange(0, BLOCK_TAPS)[None, :], slots
        window = tl.zeros((_TOKENS, BLOCK_TAPS), tl.int64)
        for age in tl.static_range(TAPS):
            window = tl.where(ages == age, earlier[:, None], window)
            parents = tl.minimum(earlier, verified) - 1
            if mask_ptr is not None:
                older = tl.where(ancestors < earlier[:, None], ancestors, -1)
                parents = tl.maximum(parents, tl.max(older, 1))
            earlier = parents

        sources = (
            features_ptr + batch * features_batch_stride, features_token_stride,
            log_ptr + batch * log_batch_stride, log_token_stride, log_feature_stride,
            first, capacity,
        )  # fmt: skip
        lines = lines_ptr + (batch * (capacity + tokens) + slots - start)[:, None] * L.line
        key_dims, value_dims = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
        for part in tl.static_range(2):  # q, then k
            channel = (part * L.key_heads + key_head) * KEY_DIM
            column = _column(key_head, L, part)
            x = _convolve(sources, taps_ptr, window, live, column, channel, KEY_DIM, TAPS, BLOCK_K)
            x *= tl.rsqrt((tl.sum(x * x, 1) + L2_EPS) * (KEY_DIM if part == 0 else 1))[:, None]
            tl.store(lines + channel + key_dims, x, live[:, None] & (key_dims < KEY_DIM))
        for member in range(L.group):
            head, own = key_head * L.group + member, member + tl.arange(0, 1)
            place = head * VALUE_DIM + L.values
            source = _column(key_head, L, _V) + member * VALUE_DIM
            v = _convolve(sources, taps_ptr, window, live, source, place, VALUE_DIM, TAPS, BLOCK_V)
            tl.store(lines + place + value_dims, v, live[:, None] & (value_dims < VALUE_DIM))
            a = _read(sources, slots, _column(key_head, L, _A) + own, live[:, None])
            a += tl.load(step_bias_ptr + head).to(tl.float32)
            step = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
            decay = tl.exp(-tl.exp(tl.load(log_rate_ptr + head).to(tl.float32)) * step)
            b = _read(sources, slots, _column(key_head, L, _B) + own, live[:, None])
            tl.store(lines + (2 * head + L.decays), decay, live[:, None])
            tl.store(lines + (2 * head + L.decays + 1), tl.sigmoid(b), live[:, None])


@triton.jit
def _run_of(runs_ptr, batch):
    run = runs_ptr + batch * _RUN
    return tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3), tl.load(run + 4)


@triton.jit
def _advance(state, strip, slot, L: tl.constexpr):
    """Take a state's strip [K, V] through a token, and store its result if it is the pass's."""
    lines, results, head, cols, start, first = strip
    line, dims = lines + (slot - start) * L.line, tl.arange(0, state.shape[0])[:, None]
    queries = line + head // L.group * L.key_dim + dims
    q = tl.load(queries, dims < L.key_dim, 0.0)
    k = tl.load(queries + L.key_heads * L.key_dim, dims < L.key_dim, 0.0)
    v = tl.load(line + (head * L.value_dim + L.values) + cols, cols < L.value_dim, 0.0)
    decays = line + (2 * head + L.decays) + 0 * cols  # Only a tensor's load is pipelined.
    state *= tl.load(decays)
    state += k * ((v - tl.sum(state * k, 0)[None, :]) * tl.load(decays + 1))
    result = results + (slot - first) * (L.decays - L.values) + cols
    tl.store(result, tl.sum(state * q, 0)[None, :], (slot >= first) & (cols < L.value_dim))
    return state


@triton.jit(do_not_specialize=[*_MASK, *_SIZES])
def recur_kernel(
    lines_ptr,
    runs_ptr,
    states_ptr,
    results_ptr,
    states_batch_stride,
    states_head_stride,
    states_key_stride,
    states_value_stride,
    tokens,
    capacity,
    mask_ptr,
    mask_batch_stride,
    mask_token_stride,
    mask_draft_stride,
    drafts,
    L: tl.constexpr,
    HAS_TREE: tl.constexpr,
    BLOCK_DRAFTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Take one strip along the text or, with a mask, on to one token if that is a leaf.

    Leaves that share an ancestor all store its result, with the same bits.
    """
    STRIPS: tl.constexpr = (L.value_dim + BLOCK_V - 1) // BLOCK_V
    HEADS: tl.constexpr = L.key_heads * L.group
    batch = (tl.program_id(0) // (HEADS * STRIPS)).to(tl.int64)
    head = tl.program_id(0) // STRIPS % HEADS
    dims = tl.arange(0, BLOCK_K)[:, None]
    cols = tl.program_id(0) % STRIPS * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    start, settled, first, verified, stop = _run_of(runs_ptr, batch)
    states = states_ptr + batch * states_batch_stride + head.to(tl.int64) * states_head_stride
    states += dims.to(tl.int64) * states_key_stride + cols.to(tl.int64) * states_value_stride
    inside = (dims < L.key_dim) & (cols < L.value_dim)
    lines = lines_ptr + batch * (capacity + tokens) * L.line
    results = results_ptr + (batch * tokens * HEADS + head) * L.value_dim
    strip = lines, results, head, cols, start, first

    if mask_ptr is None:
        end = settled if HAS_TREE else stop
        if start < end:
            state = tl.load(states, inside, 0.0)
            for slot in tl.range(start, settled, num_stages=_STAGES):
                state = _advance(state, strip, slot, L)
            if start < settled:
                tl.store(states, state, inside)
            if not HAS_TREE:
                for slot in tl.range(settled, stop, num_stages=_STAGES):
                    state = _advance(state, strip, slot, L)
    else:
        token, nodes = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_DRAFTS).to(tl.int64)
        own = first + token
        mask_ptr += batch * mask_batch_stride
        children = mask_ptr + (verified - first + nodes) * mask_token_stride
        later = (own >= verified) & (verified + nodes > own) & (verified + nodes < stop)
        sees = tl.load(children + (own - verified) * mask_draft_stride, later & (nodes < drafts), 0)
        is_leaf = tl.where(own < verified, own == stop - 1, tl.max(sees.to(tl.int32)) == 0)
        if is_leaf & (own < stop):
            marks = mask_ptr + token * mask_token_stride + nodes * mask_draft_stride
            marked = tl.load(marks, (nodes < drafts) & (verified + nodes <= own), 0).to(tl.int32)
            depths = tl.cumsum(marked, 0)
            state = tl.load(states, inside, 0.0)
            for slot in range(settled, tl.minimum(verified, stop)):
                state = _advance(state, strip, slot, L)
            for depth in tl.range(0, tl.sum(marked), num_stages=_STAGES):
                node = tl.sum((depths <= depth).to(tl.int32))
                state = _advance(state, strip, verified + node, L)


@triton.jit(do_not_specialize=_SIZES)
def finish_kernel(
    features_ptr,
    results_ptr,
    runs_ptr,
    gain_ptr,
    log_ptr,
    out_ptr,
    features_batch_stride,
    features_token_stride,
    log_batch_stride,
    log_token_stride,
    log_feature_stride,
    tokens,
    capacity,
    eps,
    L: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_LOG: tl.constexpr,
):
    """Store one value head's output for a tile of tokens, and log a share of their features."""
    HEADS: tl.constexpr = L.key_heads * L.group
    tiles, head = tl.cdiv(tokens, _TOKENS), tl.program_id(1)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    token = (tl.program_id(0) % tiles * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    _, settled, first, _, stop = _run_of(runs_ptr, batch)
    key_head, member, dims = head // L.group, head % L.group, tl.arange(0, BLOCK_V)[None, :]
    slots, inside = first + token, dims < L.value_dim
    features = features_ptr + batch * features_batch_stride + token * features_token_stride
    rows, live = (batch * tokens + token) * HEADS, (slots < stop) & inside

    out = tl.load(results_ptr + (rows + head) * L.value_dim + dims, live, 0.0)
    z = tl.load(features + (_column(key_head, L, _Z) + member * L.value_dim) + dims, live, 0.0)
    z = z.to(tl.float32)
    out *= tl.rsqrt(tl.sum(out * out, 1) / L.value_dim + eps)[:, None]
    out *= tl.load(gain_ptr + dims, inside, 0.0).to(tl.float32) * z * tl.sigmoid(z)
    place = member * L.key_heads + key_head if L.is_tiled else head
    offsets = (rows + place) * L.value_dim + dims
    tl.store(out_ptr + offsets, tl.where(live, out, 0.0), (token < tokens) & inside)

    cols = (head * BLOCK_LOG + tl.arange(0, BLOCK_LOG)).to(tl.int64)[None, :]
    kept = (slots >= settled - L.taps) & (slots < stop) & (cols < L.features)
    entries = log_ptr + batch * log_batch_stride + (slots & (capacity - 1)) * log_token_stride
    tl.store(entries + cols * log_feature_stride, tl.load(features + cols, kept), kept)


def launch(
    features: Tensor, rule: DeltaRule, cache: DeltaCache, metadata: AttentionMetadata
) -> Tensor:
    assert metadata.spans is not None
    (batch, tokens, _), (states, log), layout = features.shape, cache, _layout_of(rule)
    out = features.new_empty(batch, tokens, rule.outputs)
    if out.numel() == 0:
        return out
    capacity, heads, features = log.shape[1], states.shape[1], unit_stride(features)
    mask = metadata.mask if tokens > 1 else None  # One draft is a text like any other.
    tree = tree_arguments(metadata.verified, mask)
    has_tree = tree["mask_ptr"] is not None
    lines = out.new_empty(batch, capacity + tokens, layout.line, dtype=torch.float32)
    results = torch.empty_like(out, dtype=torch.float32)
    runs = out.new_empty(batch, _RUN.value, dtype=torch.int64)

    block_k, block_v = map(triton.next_power_of_2, (rule.key_dim, rule.value_dim))
    # Most trees share one compilation.
    block_drafts = max(triton.next_power_of_2(0 if mask is None else mask.shape[2]), 64)
    strip = min(max(_STRIP // block_k, 1), block_v)
    strips = batch * heads * triton.cdiv(rule.value_dim, strip)
    shared = {"runs_ptr": runs, "tokens": tokens, "capacity": capacity, "L": layout}
    shared |= COMPILER_OPTIONS
    logged = token_arguments(features=features, log=log) | {"log_feature_stride": log.stride(2)}
    axes = (f"states_{axis}_stride" for axis in ("batch", "head", "key", "value"))
    recurring = shared | dict(zip(axes, states.stride(), strict=True))
    recurring |= {"lines_ptr": lines, "states_ptr": states, "results_ptr": results, "num_warps": 1}
    recurring |= {"BLOCK_DRAFTS": block_drafts, "BLOCK_K": block_k, "BLOCK_V": strip}
    with launching_on(features):
        prepare_kernel[batch * triton.cdiv(capacity + tokens, _TOKENS.value), rule.key_heads](
            **shared,
            **logged,
            **tree,
            **token_arguments(slots=metadata.slots, spans=metadata.spans),
            taps_ptr=rule.convolution.contiguous(),
            log_rate_ptr=unit_stride(rule.log_rate),
            step_bias_ptr=unit_stride(rule.step_bias),
            lines_ptr=lines,
            BLOCK_TAPS=triton.next_power_of_2(rule.taps),
            BLOCK_DRAFTS=block_drafts,
            BLOCK_K=block_k,
            BLOCK_V=block_v,
        )
        recur_kernel[(strips,)](**recurring, **dict.fromkeys(_MASK), HAS_TREE=has_tree)
        if has_tree:
            marks = {name: tree[name] for name in _MASK}
            recur_kernel[strips, tokens](**recurring, **marks, HAS_TREE=True)
        finish_kernel[batch * triton.cdiv(tokens, _TOKENS.value), heads](
            **shared,
            **logged,
            results_ptr=results,
            gain_ptr=unit_stride(rule.norm.gain),
            out_ptr=out,
            eps=rule.norm.eps,
            BLOCK_V=block_v,
            BLOCK_LOG=triton.next_power_of_2(triton.cdiv(rule.features, heads)),
        )
    return out
