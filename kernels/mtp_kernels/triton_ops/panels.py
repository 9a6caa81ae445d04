"""Unpacking a tile of a quantised matrix in registers. `mtp_kernels.formats` has the layout.

Each word of a tile is loaded once. `tl.interleave` keeps its integers in the thread that has it.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from mtp_kernels import formats
from mtp_kernels.quantized import QuantizedTensor

PANEL = tl.constexpr(formats.PANEL)
CHUNK = tl.constexpr(formats.CHUNK)


@dataclass(frozen=True)
class Packing:
    """A matrix's constants, for a kernel. Offsets and sizes are in words of 32 bits.

    A `Format` won't do: Triton names compiled code by its constants' `str`, which must be complete.
    """

    rows: int  # with the last panel's padding
    inputs: int
    block: int
    span: int  # a power of two that divides the block; a tile is whole spans
    block_words: int
    scale_dtype: tl.dtype
    has_minimum: bool
    groups: int
    group_integers: int
    groups_offset: int
    group_low: int  # the bits in the first plane
    group_high: int  # and in the second, if there is one
    group_zero: int
    values_offset: int
    low: int
    high: int
    zero: int


def packing_of(weight: QuantizedTensor) -> Packing:
    format = weight.format
    return Packing(
        len(weight.contents) * formats.PANEL,
        weight.shape[1],
        format.block,
        math.gcd(format.block, 256),
        format.block_bytes // 4,
        getattr(tl, str(format.scale_dtype).removeprefix("torch.")),
        format.has_minimum,
        format.groups,
        format.group_integers,
        format.groups_offset // 4,
        *_planes(format.group_bits),
        format.group_zero,
        format.values_offset // 4,
        *_planes(format.bits),
        format.zero,
    )


def _planes(bits: int) -> tuple[int, int]:
    low = 1 << bits.bit_length() >> 1
    return low, bits - low


@triton.jit
def _lines(RUNS: tl.constexpr, TAKEN: tl.constexpr, LINES: tl.constexpr):
    """Return the offsets [1, 1, RUNS * TAKEN] of the first `TAKEN` in each run of `LINES` lines."""
    line = tl.arange(0, RUNS * TAKEN)[None, None, :]
    return (line // TAKEN * LINES + line % TAKEN) * PANEL


@triton.jit
def _quads(words, WIDTH: tl.constexpr):
    """Turn a plane's words [N, S, L] into quads [N, S, L * 8 / WIDTH], an integer in each byte."""
    for level in tl.static_range(3):
        if (4 >> level) >= WIDTH:
            words = tl.interleave(words, words >> (4 >> level))
    if WIDTH < 8:
        words &= 0x01010101 * ((1 << WIDTH) - 1)
    return words


@triton.jit
def _to_fp32(quads, ZERO: tl.constexpr):
    """Return the integers [N, S, 4 * Q] of quads [N, S, Q], less `ZERO`."""
    # Exact, by way of the mantissas of 2**23 and 2**15, since the conversion instruction is slow.
    pairs = tl.interleave(quads, quads >> 16)
    even = ((pairs & 0xFF) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    odd = ((pairs & 0xFF00) | 0x47000000).to(tl.float32, bitcast=True) - (32768.0 + ZERO)
    return tl.interleave(even, odd)


@triton.jit
def _group_plane(lines, mask, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """Load a plane of the groups' integers [N, S, COUNT].

    By broadcasting: interleaving so few would pass them through shared memory at every step.
    """
    LINES: tl.constexpr = COUNT * WIDTH // 32
    words = tl.load(lines + _lines(1, LINES, LINES), mask, 0)
    places = tl.arange(0, 32 // WIDTH)[None, None, None, :]
    integers = (words[:, :, :, None] >> (places // 4 * WIDTH + places % 4 * 8)) & ((1 << WIDTH) - 1)
    return tl.reshape(integers, (words.shape[0], words.shape[1], COUNT))


@triton.jit
def _group_factors(lines, mask, P: tl.constexpr):
    """Return the groups' scales and minimums [N, S, groups], from their `lines` [N, S, 1]."""
    integers = _group_plane(lines, mask, P.group_integers, P.group_low)
    if P.group_high > 0:
        lines += P.group_integers * P.group_low // 32 * PANEL
        integers |= _group_plane(lines, mask, P.group_integers, P.group_high) << P.group_low
    scales = integers.to(tl.float32)
    minimums = scales
    if P.has_minimum:
        halves = tl.reshape(scales, (scales.shape[0], scales.shape[1], 2, P.groups))
        scales, minimums = tl.split(tl.permute(halves, (0, 1, 3, 2)))
    return scales - P.group_zero, minimums


@triton.jit
def unpack_tile(panels_ptr, rows, start, BLOCK_K: tl.constexpr, P: tl.constexpr):
    """Return `matrix[rows, start : start + BLOCK_K]` in fp32, with zeros past its edges."""
    tl.static_assert(BLOCK_K % P.span == 0, "a tile must hold whole spans")
    N: tl.constexpr = rows.shape[0]
    SPANS: tl.constexpr = BLOCK_K // P.span
    CHUNKS: tl.constexpr = P.span // CHUNK
    BITS: tl.constexpr = P.low + P.high
    rows = rows[:, None, None]
    k = start + tl.arange(0, SPANS)[None, :, None] * P.span
    # By whole panels, or an odd number of rows would make every load narrow.
    mask = (rows < P.rows) & (k < P.inputs)
    panels = (rows // PANEL).to(tl.int64) * (P.inputs // P.block * P.block_words)
    blocks = panels + k // P.block * P.block_words
    words = panels_ptr.to(tl.pointer_type(tl.uint32)) + (blocks + rows % PANEL)
    floats = panels_ptr.to(tl.pointer_type(P.scale_dtype)) + (
        blocks * (32 // P.scale_dtype.primitive_bitwidth) + rows % PANEL
    )

    first = words + P.values_offset + k % P.block // CHUNK * BITS * PANEL
    weight = tl.load(first + _lines(CHUNKS, P.low, BITS), mask, 0)
    quads = _quads(weight, P.low)
    if P.high > 0:
        high = tl.load(first + P.low * PANEL + _lines(CHUNKS, P.high, BITS), mask, 0)
        quads |= _quads(high, P.high) << P.low

    scales = tl.load(floats, mask, 0.0).to(tl.float32)
    if P.groups > 0:
        group_scales, group_minimums = _group_factors(words + P.groups_offset, mask, P)
        scales *= group_scales
    GROUPS: tl.constexpr = scales.shape[2]
    values = tl.reshape(_to_fp32(quads, P.zero), (N, SPANS, GROUPS, P.span // GROUPS))
    values *= scales[:, :, :, None]
    if P.has_minimum:
        minimums = tl.load(floats + PANEL, mask, 0.0).to(tl.float32)
        if P.groups > 0:
            minimums *= group_minimums
        values -= minimums[:, :, :, None]
    return tl.reshape(values, (N, BLOCK_K))
