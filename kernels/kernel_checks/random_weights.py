"""Random quantised matrices, with their values worked out apart from the product."""

import torch
from torch import Tensor

from mtp_kernels.formats import FORMATS, PANEL, Format
from mtp_kernels.packing import Codes
from mtp_kernels.quantized import QuantizedTensor

# GGUF's, and the kinds that compressed-tensors' checkpoints take.
EVERY_FORMAT = FORMATS | {
    "int4-128": Format(4, zero=8, block=128, scale_dtype=torch.bfloat16),
    "int4-64-offset": Format(4, zero=8, block=64, has_minimum=True, scale_dtype=torch.float32),
    "int8-256": Format(8, zero=128, block=256, scale_dtype=torch.float32),
    "int8-128-offset": Format(8, zero=128, block=128, has_minimum=True, scale_dtype=torch.float32),
}


def random_codes(format: Format, outputs: int, inputs: int, seed: int = 0) -> Codes:
    """Every integer takes its whole range, and a row's norm is about 1."""
    generator, shape = torch.Generator().manual_seed(seed), (outputs, inputs // format.block)

    def integers(bits: int, *size: int) -> Tensor:
        return torch.randint(1 << bits, size, generator=generator, dtype=torch.uint8)

    def floats(bits: int) -> Tensor:
        size = 3 * inputs**-0.5 / (1 << bits + format.group_bits)
        return torch.randn(shape, generator=generator).mul_(size).to(format.scale_dtype)

    groups = integers(format.group_bits, *shape, format.group_integers) if format.group else None
    minimums = floats(1) if format.has_minimum else None
    return Codes(integers(format.bits, outputs, inputs), floats(format.bits), minimums, groups)


def exact_values(codes: Codes, format: Format) -> Tensor:
    """Return the matrix in fp64."""
    column = torch.arange(codes.values.shape[1])
    block, group = column // format.block, column % format.block // (format.group or 1)
    scale = codes.scales.double()[:, block]
    minimum = 0 * scale if codes.minimums is None else codes.minimums.double()[:, block]
    if codes.groups is not None:
        scale = scale * (codes.groups[:, block, group].double() - format.group_zero)
        if format.has_minimum:
            minimum = minimum * codes.groups[:, block, format.groups + group]
    return scale * (codes.values.double() - format.zero) - minimum


def packed(codes: Codes, format: Format, dtype: torch.dtype = torch.float32) -> QuantizedTensor:
    def read(rows: slice) -> Codes:
        return Codes._make(None if part is None else part[rows] for part in codes)

    return QuantizedTensor.from_codes(read, format, codes.values.shape, dtype)


def random_matrix(
    format: Format, outputs: int, inputs: int, dtype: torch.dtype, device: str, seed: int = 0
) -> QuantizedTensor:
    """Build one of any size, a few rows at a time. On the "meta" device nothing is allocated."""
    if device == "meta" and inputs % format.block == 0:  # `from_codes` refuses any other
        size = -(-outputs // PANEL), inputs // format.block, format.block_bytes
        panels = torch.empty(size, dtype=torch.uint8, device=device)
        return QuantizedTensor(panels, format, outputs, dtype)

    def read(rows: slice) -> Codes:
        codes = random_codes(format, rows.stop - rows.start, inputs, (seed << 20) + rows.start)
        return Codes._make(None if part is None else part.to(device) for part in codes)

    return QuantizedTensor.from_codes(read, format, (outputs, inputs), dtype, device)
