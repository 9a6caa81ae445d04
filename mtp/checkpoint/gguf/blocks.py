"""The blocks of GGUF's types, rearranged into the panels of `mtp_kernels.formats`.

Both keep four neighbouring integers in a word's four bytes. So the work is done on words, with a
word's number as the first axis, which makes every operation one over long vectors.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.formats import CHUNK, FORMATS, LINE, PANEL, fields_of

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]  # [words, panels * blocks * PANEL]; an fp16 scale gets one to itself

_EACH_BYTE = 0x01010101
_SIGNS, _HALF_SIGN, _HALF_EXPONENT = np.uint32(0x80808080), np.uint32(0x8000), 0x7C00


class _Parts(NamedTuple):
    values: Words  # an integer in each byte
    scale: Words
    minimum: Words | None = None
    groups: Words | None = None


def repack(rows: Bytes, type: str, out: Bytes) -> bool:
    """Fill `out`, [panels, blocks, block_bytes], from rows as they lie in a file.

    Returns whether every scale is finite.
    """
    format, (panels, blocks, _) = FORMATS[type], out.shape
    if missing := panels * PANEL - len(rows):
        rows = np.pad(rows, ((0, missing), (0, 0)))
    parts = _READERS[type](rows.reshape(panels, PANEL, blocks, -1).swapaxes(1, 2))
    out = out.reshape(panels * blocks, -1)
    floats = np.concatenate([part for part in (parts.scale, parts.minimum) if part is not None])
    _store(floats.astype(np.uint16), out[:, : format.groups_offset], LINE // 2)
    if parts.groups is not None:
        lines = _lines(parts.groups, format.group_bits, format.group_integers)
        _store(lines, out[:, format.groups_offset : format.values_offset])
    _store(_lines(parts.values, format.bits, CHUNK), out[:, format.values_offset :])
    return bool((floats & _HALF_EXPONENT != _HALF_EXPONENT).all())


def _lines(integers: Words, bits: int, count: int) -> Words:
    """Pack each run of `count` integers into its planes."""
    runs = integers.reshape(-1, count // 4, integers.shape[1])
    lines = np.empty((len(runs), count * bits // 32, integers.shape[1]), np.uint32)
    for line, _, width, low in fields_of(bits, count, 0):
        plane = runs if width == bits else runs >> low & _mask(width)
        sharing, own = 8 // width, lines[:, line : line + count * width // 32]
        own[...] = plane[:, ::sharing]
        for place in range(1, sharing):
            own |= plane[:, place::sharing] << place * width
    return lines.reshape(-1, integers.shape[1])


def _store(lines: NDArray[np.generic], out: Bytes, size: int = LINE) -> None:
    """NumPy moves a line much faster as one item than as a short inner loop."""
    out.view(f"V{size}")[...] = lines.view(f"V{size}").T


def _mask(width: int) -> int:
    return _EACH_BYTE * ((1 << width) - 1)


def _split(blocks: Bytes, *sizes: int) -> list[Words]:
    fields = np.split(blocks, list(accumulate(sizes[:-1])), axis=-1)
    typed = (field.view(np.uint16 if field.shape[-1] == 2 else np.uint32) for field in fields)
    moved = (field.transpose(3, 0, 1, 2).astype(np.uint32, order="C") for field in typed)
    return [field.reshape(len(field), -1) for field in moved]


def _spread(data: Words, width: int, run: int, low: int = 0) -> Words:
    """Give each integer of `width` bits a byte, at bit `low`.

    Each `run` bytes hold that many integers in their lowest bits, the next ones above, and so on.
    """
    runs = data.reshape(-1, run // 4 * data.shape[1])
    out = np.empty((len(runs), 8 // width, runs.shape[1]), np.uint32)
    for number in range(8 // width):
        shift = number * width - low
        (np.right_shift if shift >= 0 else np.left_shift)(runs, abs(shift), out=out[:, number])
    out &= _mask(width) << low
    return out.reshape(-1, data.shape[1])


def _five_bits(nibbles: Words, high: Words) -> Words:
    """`high` has a bit for each integer. The product puts four of them in four bytes."""
    fours = high >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 0xF
    values = _spread(nibbles, 4, 16)
    values |= (fours * np.uint32(0x204081) & _EACH_BYTE) << 4
    return values


def _six_bit_groups(packed: Words) -> Words:
    """Return eight scales and eight minimums. The last four of each borrow the others' top bits."""
    scales, minimums, shared = packed
    six, nibble, top = _mask(6), _mask(4), _mask(2) << 4
    words = (
        scales & six,
        shared & nibble | scales >> 2 & top,
        minimums & six,
        shared >> 4 & nibble | minimums >> 2 & top,
    )
    return np.stack(words)


def _q4_0(blocks: Bytes) -> _Parts:
    scale, nibbles = _split(blocks, 2, 16)
    return _Parts(_spread(nibbles, 4, 16), scale)


def _q4_1(blocks: Bytes) -> _Parts:
    """It adds its minimum, as Q5_1 does, where the other types subtract it."""
    scale, minimum, nibbles = _split(blocks, 2, 2, 16)
    return _Parts(_spread(nibbles, 4, 16), scale, minimum ^ _HALF_SIGN)


def _q5_0(blocks: Bytes) -> _Parts:
    scale, high, nibbles = _split(blocks, 2, 4, 16)
    return _Parts(_five_bits(nibbles, high), scale)


def _q5_1(blocks: Bytes) -> _Parts:
    scale, minimum, high, nibbles = _split(blocks, 2, 2, 4, 16)
    return _Parts(_five_bits(nibbles, high), scale, minimum ^ _HALF_SIGN)


def _q8_0(blocks: Bytes) -> _Parts:
    scale, signed = _split(blocks, 2, 32)
    return _Parts(signed ^ _SIGNS, scale)


def _q2_k(blocks: Bytes) -> _Parts:
    groups, pairs, scale, minimum = _split(blocks, 16, 64, 2, 2)
    return _Parts(_spread(pairs, 2, 32), scale, minimum, _spread(groups, 4, 16))


def _q3_k(blocks: Bytes) -> _Parts:
    high, pairs, group_nibbles, group_high, scale = _split(blocks, 32, 64, 8, 4, 2)
    groups = _spread(group_nibbles, 4, 8) | _spread(group_high, 2, 4, low=4)
    return _Parts(_spread(pairs, 2, 32) | _spread(high, 1, 32, low=2), scale, None, groups)


def _q4_k(blocks: Bytes) -> _Parts:
    scale, minimum, groups, nibbles = _split(blocks, 2, 2, 12, 128)
    return _Parts(_spread(nibbles, 4, 32), scale, minimum, _six_bit_groups(groups))


def _q5_k(blocks: Bytes) -> _Parts:
    scale, minimum, groups, high, nibbles = _split(blocks, 2, 2, 12, 32, 128)
    values = _spread(nibbles, 4, 32) | _spread(high, 1, 32, low=4)
    return _Parts(values, scale, minimum, _six_bit_groups(groups))


def _q6_k(blocks: Bytes) -> _Parts:
    nibbles, high, signed_groups, scale = _split(blocks, 128, 64, 16, 2)
    values = _spread(nibbles, 4, 64) | _spread(high, 2, 32, low=4)
    return _Parts(values, scale, None, signed_groups ^ _SIGNS)


_READERS: dict[str, Callable[[Bytes], _Parts]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
