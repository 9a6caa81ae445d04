"""The matrix product of every operation's torch path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.backend import needs_grad
from mtp_kernels.cpu_linear import one_slab_per_thread
from mtp_kernels.quantize import dequantize_rows

_MAX_SLAB_ROWS = 16
_MIN_SLAB_WEIGHTS = 1 << 16  # below this, waking a second thread costs more than it saves


def linear(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` for a float weight, or an int8 one with its `scale`."""
    weight = dequantize_rows(weight, scale, x.dtype)
    if not _gains_from_slabs(x, weight):
        return F.linear(x, weight, bias)
    out = one_slab_per_thread(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return out if bias is None else out + bias


def _gains_from_slabs(x: Tensor, weight: Tensor) -> bool:
    """On AMD processors MKL runs a one-row `F.linear` on a single thread."""
    if not x.is_cpu or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return False
    few_rows = 0 < x.numel() <= _MAX_SLAB_ROWS * x.shape[-1]
    large = weight.numel() >= _MIN_SLAB_WEIGHTS
    return few_rows and large and weight.is_contiguous() and not needs_grad(x, weight)
