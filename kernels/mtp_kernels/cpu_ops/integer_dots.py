"""Products of bytes, summed four at a time into 32-bit lanes, in each processor's instructions.

A vector here is 32-bit words. A weight's bytes are unsigned, and count from a format's zero. An
input's are from -127 to 127. A sum is started, added to, and then finished with a factor.
"""

from collections.abc import Sequence

from llvmlite import ir

from mtp_kernels.cpu_ops.emitting import I8, I16, I32, Value, call
from mtp_kernels.formats import Format


class Dots:
    """Plain arithmetic, which is right anywhere. It takes the zero off each weight."""

    def __init__(self, builder: ir.IRBuilder, lanes: int, format: Format) -> None:
        self.builder, self.lanes, self.format = builder, lanes, format
        self.words = ir.VectorType(I32, lanes)
        self.halves, self.bytes = ir.VectorType(I16, 2 * lanes), ir.VectorType(I8, 4 * lanes)

    @property
    def depth(self) -> int:
        """The most quads that a sum may take."""
        return 8

    def every(self, value: int) -> Value:
        return self.words([value] * self.lanes)

    def prepare(self, weights: Value) -> Value:
        zeros = self.bytes([self.format.zero] * (4 * self.lanes))
        return self.builder.sub(self.builder.bitcast(weights, self.bytes), zeros)

    def start(self, input_sums: Value) -> Value:
        """Each word of `input_sums` has two: of the quads' first two inputs, and their last two."""
        return self.words(None)

    def add(self, total: Value, weights: Value, quad: Value) -> Value:
        builder, weights = self.builder, self.builder.bitcast(weights, self.words)
        for shift in range(0, 32, 8):
            pair = (builder.shl(word, self.every(shift)) for word in (weights, quad))
            total = builder.add(
                total, builder.mul(*(builder.ashr(w, self.every(24)) for w in pair))
            )
        return total

    def finish(self, total: Value, factor: Value | None) -> Value:
        return total if factor is None else self.builder.mul(total, factor)

    def factor(self, pair: Value, half: int) -> Value:
        """Prepare one of each word's two signed 16-bit integers."""
        high = pair if half else self.builder.shl(pair, self.every(16))
        return self.builder.ashr(high, self.every(16))

    def sum_pairs(self, left: Value, right: Value) -> Value:
        """Multiply signed 16-bit integers, and add each word's two."""
        halves = ((Dots.factor(self, left, i), Dots.factor(self, right, i)) for i in (0, 1))
        return self.builder.add(*(self.builder.mul(*pair) for pair in halves))


class ArmDots(Dots):
    def add(self, total: Value, weights: Value, quad: Value) -> Value:
        name, inputs = "llvm.aarch64.neon.sdot.v4i32.v16i8", self.builder.bitcast(quad, self.bytes)
        return call(self.builder, name, self.words, total, weights, inputs)


class _X86Dots(Dots):
    """Weights stay unsigned, so a sum starts at what their zero takes off it."""

    def prepare(self, weights: Value) -> Value:
        return weights

    def sum_pairs(self, left: Value, right: Value) -> Value:
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        halves = (self.builder.bitcast(value, self.halves) for value in (left, right))
        return call(self.builder, name, self.words, *halves)

    def _zeros(self) -> Value:
        return self.halves([-self.format.zero] * (2 * self.lanes))


class VnniDots(_X86Dots):
    """`vpdpbusd`, of AVX-512 VNNI or AVX-VNNI."""

    def start(self, input_sums: Value) -> Value:
        return self.sum_pairs(input_sums, self._zeros()) if self.format.zero else self.words(None)

    def add(self, total: Value, weights: Value, quad: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return call(self.builder, name, self.words, total, weights, quad)


class Avx2Dots(_X86Dots):
    """`pmaddubsw` sums pairs in 16 bits. Sums may wrap on the way, if they end within those."""

    @property
    def depth(self) -> int:
        """A sum with a zero must take a whole group, since its start is for all of that."""
        largest = max(self.format.zero, (1 << self.format.bits) - 1 - self.format.zero)
        return 8 if self.format.bits == 8 else min(32767 // (2 * 127 * largest), 8)

    def prepare(self, weights: Value) -> Value:
        if self.format.bits == 8:
            return Dots.prepare(self, weights)
        return self.builder.bitcast(weights, self.bytes)

    def start(self, input_sums: Value) -> Value:
        if self.format.bits == 8:
            return self.words(None)
        return self.builder.mul(self.builder.bitcast(input_sums, self.halves), self._zeros())

    def add(self, total: Value, weights: Value, quad: Value) -> Value:
        builder, inputs = self.builder, self.builder.bitcast(quad, self.bytes)
        if self.format.bits == 8:  # Unsigned, a pair would saturate. So the sign moves over.
            inputs = call(builder, "llvm.x86.avx2.psign.b", self.bytes, inputs, weights)
            weights = call(builder, "llvm.abs.v32i8", self.bytes, weights, ir.IntType(1)(0))
        pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", self.halves, weights, inputs)
        if self.format.bits == 8:
            pairs = self.sum_pairs(pairs, self.every(0x10001))
        # Left free, LLVM would reorder the additions, and spill their terms.
        kind = ir.FunctionType(total.type, [total.type])
        return builder.asm(kind, "", "=x,0", [builder.add(total, pairs)], True)

    def finish(self, total: Value, factor: Value | None) -> Value:
        if self.format.bits == 8:
            return total
        return self.sum_pairs(total, self.every(0x10001) if factor is None else factor)

    def factor(self, pair: Value, half: int) -> Value:
        order = [2 * (i // 2) + half for i in range(2 * self.lanes)]
        halves = self.builder.bitcast(pair, self.halves)
        both = self.builder.shuffle_vector(halves, halves, ir.VectorType(I32, len(order))(order))
        return self.builder.bitcast(both, self.words)


def dots_for(features: Sequence[str], lanes: int) -> tuple[type[Dots], int]:
    """Return the best for a processor with these of LLVM's features, and its lanes."""
    choices = {
        "+avx512vnni": (VnniDots, 16),
        "+avxvnni": (VnniDots, 8),
        "+avx2": (Avx2Dots, 8),
        "+dotprod": (ArmDots, 4),
    }
    return next((choices[name] for name in choices if name in features), (Dots, lanes))
