"""Between a quantised matrix's plain integers and scales, and its panels. Nothing is rounded."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.formats import CHUNK, PANEL, Format, fields_of


class Codes(NamedTuple):
    """Some rows, in the terms of `mtp_kernels.formats`. The integers are uint8."""

    values: Tensor  # [rows, inputs]
    scales: Tensor  # [rows, blocks], in the format's `scale_dtype`
    minimums: Tensor | None = None  # likewise
    groups: Tensor | None = None  # [rows, blocks, group_integers]


def pack(codes: Codes, format: Format, out: Tensor) -> None:
    """Fill `out`, uint8 [panels, blocks, block_bytes]. Rows that a panel lacks are zero."""
    panels, blocks, _ = out.shape

    def by_panel(part: Tensor) -> Tensor:
        missing = panels * PANEL - len(part)
        part = F.pad(part.flatten(1), (0, 0, 0, missing)) if missing else part.contiguous()
        return part.view(panels, PANEL, blocks, -1)

    floats = out[..., : format.groups_offset].view(format.scale_dtype).unflatten(2, (-1, PANEL))
    floats[:, :, 0] = by_panel(codes.scales)[..., 0].mT
    if codes.minimums is not None:
        floats[:, :, 1] = by_panel(codes.minimums)[..., 0].mT
    if codes.groups is not None:
        lines = out[..., format.groups_offset : format.values_offset]
        _pack_planes(by_panel(codes.groups).unsqueeze(3), format.group_bits, lines)
    values = by_panel(codes.values).unflatten(3, (-1, CHUNK))
    _pack_planes(values, format.bits, out[..., format.values_offset :])


def _pack_planes(integers: Tensor, bits: int, out: Tensor) -> None:
    """`integers` is [panels, PANEL, blocks, runs, count], and each run gets lines of its own."""
    *_, runs, count = integers.shape
    # With the quad's number first, every operation is over one long vector.
    quads = integers.view(torch.int32).permute(4, 0, 2, 3, 1).contiguous()
    lines = quads.new_zeros(count * bits // 32, *quads.shape[1:])
    for number, quad in enumerate(quads):
        for line, shift, width, low in fields_of(bits, count, number):
            part = quad if width == bits else (quad >> low if low else quad) & _mask(width)
            lines[line] |= part << shift if shift else part
    out.view(torch.int32).unflatten(2, (runs, -1, PANEL)).copy_(lines.permute(1, 2, 3, 0, 4))


def unpack(panels: Tensor, format: Format, rows: Tensor) -> Codes:
    """Return the codes of `rows`, which is int64 [count] and within the panels."""
    index = rows // PANEL, slice(None), slice(None), rows % PANEL

    def own(start: int, stop: int | None, dtype: torch.dtype) -> Tensor:
        return torch.unflatten(panels[..., start:stop].view(dtype), 2, (-1, PANEL))[index]

    floats, groups = own(0, format.groups_offset, format.scale_dtype), None
    if format.group:
        words = own(format.groups_offset, format.values_offset, torch.int32)
        groups = _unpack_planes(words, format.group_bits)
    words = own(format.values_offset, None, torch.int32).unflatten(2, (-1, format.bits))
    values = _unpack_planes(words, format.bits).flatten(1)
    return Codes(values, floats[..., 0], floats[..., 1] if format.has_minimum else None, groups)


def _unpack_planes(words: Tensor, bits: int) -> Tensor:
    """Turn [..., lines] into uint8 [..., count]."""
    count = words.shape[-1] * 32 // bits
    quads = words.new_zeros(*words.shape[:-1], count // 4)
    for line, _, width, low in fields_of(bits, count, 0):
        shifts = torch.arange(0, 8, width, dtype=torch.int32, device=words.device)
        plane = words[..., line : line + count * width // 32, None] >> shifts
        quads |= (plane.flatten(-2) & _mask(width)) << low
    return quads.view(torch.uint8)


def _mask(width: int) -> int:
    return -1 if width == 8 else 0x01010101 * ((1 << width) - 1)


def dequantize(codes: Codes, format: Format) -> Tensor:
    """Return fp32 [rows, inputs], with the roundings of ggml's own definition."""
    scales = codes.scales.float()[..., None]
    minimums = None if codes.minimums is None else codes.minimums.float()[..., None]
    if codes.groups is not None:
        scales = scales * (codes.groups[..., : format.groups].float() - format.group_zero)
        if minimums is not None:
            minimums = minimums * codes.groups[..., format.groups :]
    values = torch.unflatten(codes.values.float(), 1, (*scales.shape[1:], -1))
    values = values.sub_(format.zero).mul_(scales[..., None])
    return (values if minimums is None else values.sub_(minimums[..., None])).flatten(1)
