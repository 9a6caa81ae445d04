"""The blocks of GGUF's types, taken apart into the integers and scales of `mtp_kernels.formats`."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mtp_kernels.formats import FORMATS, PANEL
from mtp_kernels.packing import Codes

Bytes = NDArray[np.uint8]  # [blocks, bytes]


class _Parts(NamedTuple):
    values: Bytes
    scale: Bytes
    minimum: Bytes | None = None
    groups: Bytes | None = None


def to_codes(rows: Bytes, type: str) -> Codes:
    """Take apart whole rows, as they lie in a file."""
    parts = _READERS[type](rows.reshape(-1, FORMATS[type].block_bytes // PANEL))

    def by_row(part: Bytes) -> torch.Tensor:
        return torch.from_numpy(part).view(len(rows), -1)

    scales = by_row(parts.scale).view(torch.float16)
    minimums = None if parts.minimum is None else by_row(parts.minimum).view(torch.float16)
    groups = None if parts.groups is None else by_row(parts.groups).view(*scales.shape, -1)
    return Codes(by_row(parts.values), scales, minimums, groups)


def _runs(data: Bytes, size: int) -> NDArray[np.void]:
    """NumPy moves a run of bytes much faster as one item than as a short inner loop."""
    return data.view(f"V{size}")


def _split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    fields = np.hsplit(blocks, list(accumulate(sizes[:-1])))
    return [_runs(field, field.shape[1]).copy().view(np.uint8) for field in fields]


def _spread(data: Bytes, width: int, run: int, low: int = 0) -> Bytes:
    """Give each integer of `width` bits a byte, at bit `low`.

    Each `run` bytes hold that many integers in their lowest bits, the next ones above, and so on.
    """
    out = np.empty((len(data), data.shape[1] * 8 // width), np.uint8)
    planes, words = _runs(out, run).reshape(-1, 8 // width), data.view(np.uint32)
    for number in range(8 // width):
        shift = number * width - low
        plane = words >> shift if shift >= 0 else words << -shift
        plane &= 0x01010101 * ((1 << width) - 1) << low
        planes[:, number] = _runs(plane.view(np.uint8), run).ravel()
    return out


def _five_bits(nibbles: Bytes, high: Bytes) -> Bytes:
    fifth = np.unpackbits(high.ravel(), bitorder="little").reshape(len(high), -1)
    return _spread(nibbles, 4, 16) | fifth * np.uint8(16)


def _negated(half: Bytes) -> Bytes:
    """Q4_1 and Q5_1 add their minimum, where the other types subtract it."""
    return (half.view(np.uint16) ^ 0x8000).view(np.uint8)


def _six_bit_groups(packed: Bytes) -> Bytes:
    """Return eight scales and eight minimums. The last four of each borrow the others' top bits."""
    scales, minimums, shared = packed.view(np.uint32).T
    six, nibble, top = 0x3F3F3F3F, 0x0F0F0F0F, 0x30303030
    words = (
        scales & six,
        shared & nibble | scales >> 2 & top,
        minimums & six,
        shared >> 4 & nibble | minimums >> 2 & top,
    )
    return np.stack(words, axis=1).view(np.uint8)


def _q4_0(blocks: Bytes) -> _Parts:
    scale, nibbles = _split(blocks, 2, 16)
    return _Parts(_spread(nibbles, 4, 16), scale)


def _q4_1(blocks: Bytes) -> _Parts:
    scale, minimum, nibbles = _split(blocks, 2, 2, 16)
    return _Parts(_spread(nibbles, 4, 16), scale, _negated(minimum))


def _q5_0(blocks: Bytes) -> _Parts:
    scale, high, nibbles = _split(blocks, 2, 4, 16)
    return _Parts(_five_bits(nibbles, high), scale)


def _q5_1(blocks: Bytes) -> _Parts:
    scale, minimum, high, nibbles = _split(blocks, 2, 2, 4, 16)
    return _Parts(_five_bits(nibbles, high), scale, _negated(minimum))


def _q8_0(blocks: Bytes) -> _Parts:
    scale, signed = _split(blocks, 2, 32)
    return _Parts(signed ^ np.uint8(128), scale)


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
    return _Parts(values, scale, None, signed_groups ^ np.uint8(128))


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
