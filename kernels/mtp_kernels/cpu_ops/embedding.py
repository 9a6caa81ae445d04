"""Looking up rows of a table, in floats or in any quantised format."""

import numpy as np
import torch
from torch import Tensor

from mtp_kernels.compact import stored
from mtp_kernels.cpu_ops.memory import Record, fields, floats, integers, reader, words
from mtp_kernels.cpu_ops.operands import EMBED, HEADER, KINDS, ROWS, Operands, Step, expect
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.vector import full, load_some, load_stored, store_some, total
from mtp_kernels.formats import CHUNK, LINE, PANEL
from mtp_kernels.quantized import QuantizedTensor

# As `Format` names them. Floats have no `bits`.
_FORMAT = (
    *("bits", "zero", "block", "has_minimum", "group", "group_bits", "group_zero", "groups"),
    *("group_integers", "groups_offset", "values_offset", "block_bytes"),
)
_LAYOUT = fields(
    f"{HEADER} ids table kind stride rows size {' '.join(_FORMAT)}", scale=np.float32, out=ROWS
)
_step_at = reader(_LAYOUT)


def embedding_step(
    operands: Operands, ids: Tensor, table: Tensor, scale: float, out: Tensor
) -> Step:
    """`ids` is contiguous. One outside the table gives NaN."""
    data, format = stored(table).contiguous(), [0] * len(_FORMAT)
    dtype = data.dtype
    if isinstance(table, QuantizedTensor):
        dtype, format = table.format.scale_dtype, [getattr(table.format, name) for name in _FORMAT]
    expect(ids.dtype == torch.int64 and dtype.is_floating_point)
    where = operands.address(ids), operands.address(data), KINDS[dtype]
    values = *where, data.stride(0) * data.itemsize, *table.shape, *format, scale
    return operands.step(EMBED, _LAYOUT, *values, operands.lines(out, table.shape[1]))


@kernel
def _quad(lines: int, bits: int, count: int, number: int) -> int:
    """Gather one row's quad, as `formats.fields_of` places it."""
    quad, low, width = 0, 0, 8
    while width:
        if bits & width:
            word = words(lines + number * width // 8 * LINE)[0] >> number * width % 8
            quad |= (word & 0x01010101 * ((1 << width) - 1)) << low
            lines, low = lines + count * width // 32 * LINE, low + width
        width //= 2
    return quad


@kernel
def _group_integer(step: Record, lines: int, index: int) -> int:
    return _quad(lines, step.group_bits, step.group_integers, index // 4) >> index % 4 * 8 & 255


@kernel
def _unpack(step: Record, token: int, out: int) -> None:
    panel, lane = divmod(token, PANEL)
    for number in range(step.size // step.block):
        block = step.table + panel * step.stride + number * step.block_bytes
        scale, minimum = total(load_stored(block, step.kind, lane, 1)), np.float32(0)
        if step.has_minimum:
            minimum = total(load_stored(block, step.kind, PANEL + lane, 1))
        for start in range(0, step.block, 16):
            factor, shift = scale, minimum
            if step.group:
                lines, group = block + step.groups_offset + 4 * lane, start // step.group
                factor *= np.float32(_group_integer(step, lines, group) - step.group_zero)
                if step.has_minimum:
                    shift *= np.float32(_group_integer(step, lines, step.groups + group))
            lines = block + step.values_offset + start // CHUNK * step.bits * LINE + 4 * lane
            for i in range(start, start + 16, 4):
                quad = _quad(lines, step.bits, CHUNK, i % CHUNK // 4)
                for j in range(4):
                    value = np.float32((quad >> 8 * j & 255) - step.zero)
                    floats(out)[number * step.block + i + j] = value * factor - shift


@kernel
def embedding_job(address: int, row: int) -> None:
    step = _step_at(address)
    token, out = integers(step.ids)[row], step.out.address + row * step.out.stride
    is_known = 0 <= token < step.rows
    if is_known and step.bits:
        _unpack(step, token, out)
    for i in range(0, step.size, LANES):
        values = load_some(out + 4 * i, step.size - i) if is_known else full(np.nan)
        if is_known and not step.bits:
            values = load_stored(step.table + token * step.stride, step.kind, i, step.size - i)
        store_some(out + 4 * i, values * full(step.scale), step.size - i)
