"""The formats of quantised matrices, and where each part of one is stored.

A row is cut into blocks, and a block into groups. Every format stores small unsigned integers:

    weight = scale * (group_scale - group_zero) * (value - zero) - minimum * group_minimum

`scale` and `minimum` are a block's floats, and a part that a format lacks drops out. On a CPU,
activations are rounded to int8 with a scale for each 32 values, or 256 for the K-quants.

The layout is the same on every device. A panel is 16 rows, and holds its blocks one after another:
the 16 scales, the 16 minimums, the groups' integers, and the values, 32 inputs at a time. Integers
lie in lines of 16 words, one word for each row, and a word's four bytes are four neighbours: a
quad. So a vector's lanes are outputs, and no sum runs across lanes. Integers of under 8 bits share
bytes, in planes of 4, 2 and 1 bits, the lowest bits first.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

PANEL = 16  # rows
LINE = 4 * PANEL  # bytes
CHUNK = 32  # inputs whose planes lie together, and which share the scale of int8 activations


class Field(NamedTuple):
    """Some bits of a quad: `(word of that line >> shift) & mask`, in each byte, times `2**low`."""

    line: int
    shift: int
    width: int
    low: int


def fields_of(bits: int, count: int, quad: int) -> list[Field]:
    """Locate one quad among the lines that hold `count` integers of `bits` bits for each row."""
    fields, line, low = [], 0, 0
    for width in (8, 4, 2, 1):
        if bits & width:
            number, place = divmod(quad, 8 // width)
            fields.append(Field(line + number, place * width, width, low))
            line, low = line + count * width // 32, low + width
    return fields


@dataclass(frozen=True)
class Format:
    bits: int  # of a value
    zero: int = 0
    block: int = CHUNK  # a multiple of 32
    has_minimum: bool = False
    group: int = 0  # 16 or 32, in blocks of 256; 0 if a block has no groups
    group_bits: int = 0
    group_zero: int = 0
    scale_dtype: torch.dtype = torch.float16  # or bfloat16 or float32

    def __post_init__(self) -> None:
        # These are the cases for which 16-bit sums are known to stay in range.
        if self.group:
            has_sums = self.bits < 8 and (self.group == 16 or not self.zero)
        else:
            has_sums = self.bits != 6
        has_groups = (self.block, self.group_bits in (4, 6, 8)) == (256, True)
        if not (
            self.bits in (2, 3, 4, 5, 6, 8)
            and has_sums
            and self.zero in ((128,) if self.bits == 8 else (0, 1 << self.bits - 1))
            and self.block > 0 == self.block % CHUNK
            and ((self.group in (16, 32) and has_groups) or self.group == self.group_bits == 0)
            and (self.group_integers * self.group_bits % 32 == 0 == self.group_integers % 16)
            and self.scale_dtype in (torch.float16, torch.bfloat16, torch.float32)
        ):
            raise ValueError(f"no kernel takes {self!r}")

    def __str__(self) -> str:
        named = next((name for name, other in FORMATS.items() if other == self), None)
        return named or f"int{self.bits} in blocks of {self.block}"

    @property
    def groups(self) -> int:
        """In a block."""
        return self.block // self.group if self.group else 0

    @property
    def group_integers(self) -> int:
        """In a block of one row: the groups' scales, and then any minimums."""
        return self.groups * (1 + self.has_minimum)

    @property
    def groups_offset(self) -> int:
        """In a panel's block, in bytes."""
        return PANEL * self.scale_dtype.itemsize * (1 + self.has_minimum)

    @property
    def values_offset(self) -> int:
        return self.groups_offset + self.group_integers * self.group_bits // 32 * LINE

    @property
    def block_bytes(self) -> int:
        """Of a panel."""
        return self.values_offset + self.block // CHUNK * self.bits * LINE


# GGUF's types. Each takes exactly the bytes that it has in a file.
FORMATS = {
    "Q4_0": Format(4, zero=8),
    "Q4_1": Format(4, has_minimum=True),
    "Q5_0": Format(5, zero=16),
    "Q5_1": Format(5, has_minimum=True),
    "Q8_0": Format(8, zero=128),
    "Q2_K": Format(2, block=256, has_minimum=True, group=16, group_bits=4),
    "Q3_K": Format(3, zero=4, block=256, group=16, group_bits=6, group_zero=32),
    "Q4_K": Format(4, block=256, has_minimum=True, group=32, group_bits=6),
    "Q5_K": Format(5, block=256, has_minimum=True, group=32, group_bits=6),
    "Q6_K": Format(6, zero=32, block=256, group=16, group_bits=8, group_zero=128),
}
