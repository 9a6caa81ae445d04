"""Weight-only int8 quantisation, with one scale per output."""

import torch
from torch import Tensor

# Rows are converted in pieces of about this many elements, so that no fp32 copy of a whole
# output matrix is ever held.
_PIECE_ELEMENTS = 1 << 20


@torch.no_grad()
def quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values [out, in] and fp32 scales [out] whose product is nearest to `weight`."""
    if weight.ndim != 2 or weight.shape[1] == 0 or not weight.is_floating_point():
        raise ValueError(
            f"weight must be a floating-point [out, in], got {weight.dtype} {list(weight.shape)}"
        )
    values = weight.new_empty(weight.shape, dtype=torch.int8)
    scale = weight.new_empty(weight.shape[0], dtype=torch.float32)
    step = max(1, _PIECE_ELEMENTS // weight.shape[1])
    for start in range(0, weight.shape[0], step):
        rows = slice(start, start + step)
        piece = weight[rows].float()
        scale[rows] = (piece.abs().amax(1) / 127).clamp_min(torch.finfo(torch.float32).tiny)
        values[rows] = (piece / scale[rows, None]).round_()
    if not scale.isfinite().all():
        raise ValueError("weight holds infinite or NaN values, which int8 cannot represent")
    return values, scale


def dequantize_rows(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the weight in `dtype`. Scaling the product instead would overflow fp16."""
    return (weight if scale is None else weight * scale[:, None]).to(dtype)
