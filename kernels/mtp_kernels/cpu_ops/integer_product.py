"""The product of a tile of int8 rows and one panel of a quantised weight, as LLVM code.

Each quad of weights is unpacked once for the tile's rows. Integer sums are exact, and the float
sums have one order, so a row gets the same bits in any tile.
"""

from functools import reduce
from itertools import product

import torch
from llvmlite import ir

from mtp_kernels.cpu_ops.emitting import (
    I16,
    I32,
    I64,
    Prefetcher,
    Value,
    loop,
    multiply_add,
    offset,
    pointer,
    spread,
    variable,
    widen,
)
from mtp_kernels.cpu_ops.int8_rows import BLOCK_UNIT, CHUNK_UNIT, GROUP_SUMS, HALF_SUMS, SCALED_SUM
from mtp_kernels.cpu_ops.integer_dots import Dots
from mtp_kernels.formats import CHUNK, LINE, PANEL, fields_of

Cell = tuple[int, int]  # of the tile: a row, and the first output of one of the panel's vectors
_FLOAT = ir.FloatType()


class IntegerProduct:
    def __init__(self, dots: Dots, height: int, converts_fp16: bool) -> None:
        self._dots, self._height, self._converts_fp16 = dots, height, converts_fp16
        self._builder, self._format = dots.builder, dots.format
        self._floats, self._lanes = ir.VectorType(_FLOAT, dots.lanes), range(0, PANEL, dots.lanes)
        self._cells = list(product(range(height), self._lanes))
        self._unit = BLOCK_UNIT if dots.format.group else CHUNK_UNIT

    def emit(
        self, ahead: Prefetcher, x: Value, panel: Value, depth: Value, out: Value, stride: Value
    ) -> None:
        """Store fp32 [height, PANEL] at `out`, with `stride` bytes from one row to the next."""
        builder, format, self._ahead = self._builder, self._format, ahead
        self._totals = {cell: variable(builder, self._floats(None)) for cell in self._cells}
        unit_bytes = self._height * (self._unit.inputs + self._unit.summary)
        with loop(builder, builder.udiv(depth, I64(format.block))) as number:
            block = offset(builder, panel, number, format.block_bytes)
            units = offset(builder, x, number, format.block // self._unit.inputs * unit_bytes)
            if format.group:
                self._block_of_groups(block, units)
            else:
                with loop(builder, format.block // CHUNK) as chunk:
                    self._chunk(block, chunk, offset(builder, units, chunk, unit_bytes))
        for (row, lane), total in self._totals.items():
            address = self._past(offset(builder, out, row, stride), 4 * lane)
            builder.store(builder.load(total), pointer(builder, address, self._floats), align=4)

    def _chunk(self, block: Value, chunk: Value, x: Value) -> None:
        builder, summaries = self._builder, self._summaries(x)
        half_sums = [self._past(summary, HALF_SUMS) for summary in summaries]
        sums = self._sums(self._lines(block, chunk), x, range(CHUNK // 4), half_sums, {})
        scales = {lane: self._scales(block, lane) for lane in self._lanes}
        for (row, lane), exact in sums.items():
            (scale, shift), total = scales[lane], builder.load(self._totals[row, lane])
            if shift is not None:
                inputs = self._spread(summaries[row], SCALED_SUM, _FLOAT)
                total = multiply_add(builder, shift, inputs, total)
            scale = builder.fmul(scale, self._spread(summaries[row], 0, _FLOAT))
            total = multiply_add(builder, self._real(exact), scale, total)
            builder.store(total, self._totals[row, lane])

    def _block_of_groups(self, block: Value, x: Value) -> None:
        builder, format, dots = self._builder, self._format, self._dots
        lines, summaries = self._past(block, format.groups_offset), self._summaries(x)
        tables = {}
        for lane in self._lanes:
            tables[lane] = table = variable(builder, ir.ArrayType(dots.words, format.groups))
            for group in range(format.groups):
                factor = dots.factor(self._group_pair(lines, lane, group // 2), group % 2)
                builder.store(factor, builder.gep(table, [I64(0), I64(group)]))
        exact = {cell: variable(builder, dots.words(None)) for cell in self._cells}
        with loop(builder, format.block // CHUNK) as chunk:
            values, chunks = self._lines(block, chunk), offset(builder, x, chunk, CHUNK)
            for first in range(0, CHUNK, format.group):
                group = offset(builder, I64(first // format.group), chunk, CHUNK // format.group)
                factors = {n: builder.gep(table, [I64(0), group]) for n, table in tables.items()}
                half_sums = [offset(builder, self._past(s, HALF_SUMS), group, 4) for s in summaries]
                quads = range(first // 4, (first + format.group) // 4)
                for cell, total in self._sums(values, chunks, quads, half_sums, factors).items():
                    builder.store(builder.add(builder.load(exact[cell]), total), exact[cell])
        for lane in self._lanes:
            (scale, shift), count = self._scales(block, lane), format.groups // 2
            pairs = [self._group_pair(lines, lane, n) for n in range(count, count * 2) if shift]
            for row, summary in enumerate(summaries):
                part = builder.fmul(self._real(builder.load(exact[row, lane])), scale)
                if shift is not None:
                    first = GROUP_SUMS[format.group]
                    sums = (self._spread(summary, first + 4 * n) for n in range(count))
                    minimums = reduce(builder.add, map(dots.sum_pairs, pairs, sums))
                    part = multiply_add(builder, self._real(minimums), shift, part)
                total, scales = self._totals[row, lane], self._spread(summary, 0, _FLOAT)
                builder.store(multiply_add(builder, part, scales, builder.load(total)), total)

    def _sums(
        self, lines: Value, x: Value, quads: range, halves: list[Value], factors: dict[int, Value]
    ) -> dict[Cell, Value]:
        """Return each cell's exact sum over some quads of a chunk, times any factor."""
        builder, dots, bits = self._builder, self._dots, self._format.bits
        results: dict[Cell, Value] = {}
        for start in range(0, len(quads), dots.depth):
            sums = {(row, lane): dots.start(self._spread(halves[row])) for row, lane in self._cells}
            for quad in quads[start : start + dots.depth]:
                weights = {
                    lane: dots.prepare(self._quad(lines, lane, bits, CHUNK, quad))
                    for lane in self._lanes
                }
                for row in range(self._height):
                    inputs = self._spread(x, row * self._unit.inputs + 4 * quad)
                    for lane in self._lanes:
                        sums[row, lane] = dots.add(sums[row, lane], weights[lane], inputs)
            for cell, total in sums.items():
                total = dots.finish(total, builder.load(factors[cell[1]]) if factors else None)
                results[cell] = builder.add(results[cell], total) if start else total
        return results

    def _group_pair(self, lines: Value, lane: int, number: int) -> Value:
        """Return two of the groups' scales, or after those, of their minimums, as int16."""
        builder, format, dots = self._builder, self._format, self._dots
        quad = self._quad(lines, lane, format.group_bits, format.group_integers, number // 2)
        first, zero = 2 * (number % 2), 4 * dots.lanes
        order = [i for word in range(first, zero, 4) for i in (word, zero, word + 1, zero)]
        pair = builder.shuffle_vector(
            builder.bitcast(quad, dots.bytes), dots.bytes(None), ir.VectorType(I32, zero)(order)
        )
        zeros = dots.halves([format.group_zero * (2 * number < format.groups)] * (2 * dots.lanes))
        return builder.bitcast(builder.sub(builder.bitcast(pair, dots.halves), zeros), dots.words)

    def _lines(self, block: Value, chunk: Value) -> Value:
        """Return the address of a chunk's values, and fetch as much for later."""
        format = self._format
        self._ahead.fetch(format.block_bytes * CHUNK // format.block)
        lines = self._past(block, format.values_offset)
        return offset(self._builder, lines, chunk, format.bits * LINE)

    def _quad(self, lines: Value, lane: int, bits: int, count: int, number: int) -> Value:
        builder, every, parts = self._builder, self._dots.every, []
        for line, shift, width, low in fields_of(bits, count, number):
            word = self._load(self._past(lines, line * LINE + 4 * lane), self._dots.words)
            if width < 8:
                move = builder.lshr if shift > low else builder.shl
                mask = 0x01010101 * ((1 << width) - 1 << low)
                word = builder.and_(move(word, every(abs(shift - low))), every(mask))
            parts.append(word)
        return reduce(builder.or_, parts)

    def _scales(self, block: Value, lane: int) -> tuple[Value, Value | None]:
        """Return a block's scales, and its minimums negated."""
        dtype = self._format.scale_dtype

        def floats(first: int) -> Value:
            address = self._past(block, (first + lane) * dtype.itemsize)
            if dtype == torch.float32:
                return self._load(address, self._floats)
            halves = self._load(address, ir.VectorType(I16, self._dots.lanes))
            return widen(self._builder, halves, dtype == torch.bfloat16, self._converts_fp16)

        return floats(0), self._builder.fneg(floats(PANEL)) if self._format.has_minimum else None

    def _summaries(self, x: Value) -> list[Value]:
        first, unit = self._height * self._unit.inputs, self._unit
        return [self._past(x, first + row * unit.summary) for row in range(self._height)]

    def _real(self, integers: Value) -> Value:
        return self._builder.sitofp(integers, self._floats)

    def _past(self, address: Value, distance: int) -> Value:
        return self._builder.add(address, I64(distance))

    def _spread(self, address: Value, distance: int = 0, kind: ir.Type = I32) -> Value:
        scalar = self._load(self._past(address, distance), kind)
        return spread(self._builder, scalar, self._dots.lanes)

    def _load(self, address: Value, kind: ir.Type) -> Value:
        return self._builder.load(pointer(self._builder, address, kind), align=2)
