"""The matrix product of every operation's torch path."""

import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.quantize import dequantize_rows


def linear(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` for a float weight, or an int8 one with its `scale`."""
    weight = dequantize_rows(weight, scale, x.dtype)
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
