"""RMSNorm by itself, for cuBLAS's input and for the normed state that a draft returns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.triton_ops.runtime import COMPILER_OPTIONS


@triton.jit
def normalize_row(x_ptr, gain_ptr, out_ptr, eps, keep, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Store `rmsnorm(x) * gain`: a plain copy without a gain, and zeros unless `keep`."""
    if gain_ptr is not None:
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, SIZE, BLOCK):
            k = start + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + k, k < SIZE, 0.0).to(tl.float32)
            squares += x * x
        scale = tl.rsqrt(tl.sum(squares) / SIZE + eps)
    for start in range(0, SIZE, BLOCK):
        k = start + tl.arange(0, BLOCK)
        out = tl.load(x_ptr + k, k < SIZE, 0.0).to(tl.float32)
        if gain_ptr is not None:
            out = out * scale * tl.load(gain_ptr + k, k < SIZE, 0.0).to(tl.float32)
        tl.store(out_ptr + k, tl.where(keep, out, 0.0), k < SIZE)


@triton.jit
def rms_norm_kernel(
    x_ptr, gain_ptr, out_ptr, x_stride, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    normalize_row(x_ptr + row * x_stride, gain_ptr, out_ptr + row * SIZE, eps, True, SIZE, BLOCK)


def norm_block(size: int) -> int:
    """Choose how many features `normalize_row` takes in one step."""
    return int(min(triton.next_power_of_2(size), 4096))


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """Normalise `x` [rows, size], whose last stride, like `gain`'s, is 1. No gain means a copy."""
    rows, size = x.shape
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    rms_norm_kernel[(rows,)](
        x, gain, out, x.stride(0), eps, size, norm_block(size), **COMPILER_OPTIONS
    )
    return out
