"""Rounding a float matrix: to int8 with one scale per output, or to a format of blocks."""

import torch
from torch import Tensor

from mtp_kernels.compact import CompactTensor
from mtp_kernels.formats import Format
from mtp_kernels.packing import Codes
from mtp_kernels.quantized import QuantizedTensor, pieces


@torch.no_grad()
def quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values [out, in] and fp32 scales [out] whose product is nearest to `weight`."""
    if weight.ndim != 2 or weight.shape[1] == 0 or not weight.is_floating_point():
        raise ValueError(
            f"weight must be a floating-point [out, in], got {weight.dtype} {list(weight.shape)}"
        )
    values = weight.new_empty(weight.shape, dtype=torch.int8)
    scale = weight.new_empty(weight.shape[0], dtype=torch.float32)
    for rows in pieces(*weight.shape):
        piece = weight[rows].float()
        scale[rows] = (piece.abs().amax(1) / 127).clamp_min(torch.finfo(torch.float32).tiny)
        values[rows] = (piece / scale[rows, None]).round_()
    if not scale.isfinite().all():
        raise ValueError("weight holds infinite or NaN values, which int8 cannot represent")
    return values, scale


def quantize_blocks(weight: Tensor, format: Format) -> QuantizedTensor:
    """Return the nearest matrix in a format without groups, such as Q8_0 or Q4_0."""

    def read(rows: slice) -> Codes:
        return round_to_codes(weight[rows], format)

    return QuantizedTensor.from_codes(read, format, weight.shape, weight.dtype, weight.device)


@torch.no_grad()
def round_to_codes(rows: Tensor, format: Format) -> Codes:
    """Round a few rows to a format without groups, whose range then just holds each block."""
    if format.group:
        raise ValueError(f"only llama.cpp's quantiser makes {format}; choose one without groups")
    blocks, top = rows.float().unflatten(1, (-1, format.block)), (1 << format.bits) - 1
    low, high = blocks.aminmax(dim=2)
    minimums = None
    if format.has_minimum:
        scales, minimums = (high - low) / top, -low.to(format.scale_dtype)
        blocks = blocks + minimums[..., None]
    else:  # The range reaches further below zero, so the largest weight goes there.
        scales = low.where(-low > high, high) / -format.zero
    scales = scales.to(format.scale_dtype)
    if not (scales.isfinite().all() and (minimums is None or minimums.isfinite().all())):
        raise ValueError(f"weight holds infinite, NaN or huge values, which {format} cannot hold")
    steps = (blocks / scales.float().where(scales != 0, torch.inf)[..., None]).round_()
    return Codes(steps.add_(format.zero).clamp_(0, top).flatten(1).byte(), scales, minimums)


def dequantize_rows(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the weight in `dtype`. Scaling the product instead would overflow fp16."""
    weight = weight.dequantize() if isinstance(weight, CompactTensor) else weight
    return (weight if scale is None else weight * scale[:, None]).to(dtype)
