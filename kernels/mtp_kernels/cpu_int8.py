"""A few fp32 rows times an int8 weight on a CPU, reading each weight as one byte."""

import torch
from torch import Tensor

from mtp_kernels.torch_linear import linear

# Past this the product is bound by arithmetic, where converting the weight for BLAS wins.
_MAX_ROWS = 32
# torch's kernel reads whole aligned vectors, and doesn't check the row length.
_VECTOR = 16


class Int8Linear:
    """Computes `x @ (values * scale[:, None]).T`, to bf16's precision.

    torch vectorises its int8 product only for bf16 inputs. It widens them to fp32 as it goes,
    so the processor needs no bf16 instructions.
    """

    def __init__(self, values: Tensor, scale: Tensor) -> None:
        """Take the result of `quantize_rows`."""
        self._values, self._scale = values, scale
        self._ones = torch.ones_like(scale, dtype=torch.bfloat16)

    def __call__(self, x: Tensor) -> Tensor:
        """Map [rows, in] to [rows, out]."""
        rows, inputs = x.shape
        if rows > _MAX_ROWS or inputs % _VECTOR:
            return linear(x, self._values, self._scale)
        narrow = x.to(torch.bfloat16, memory_format=torch.contiguous_format)
        # Scaling afterwards keeps the scales exact, and widens the result in the same operation.
        return torch._weight_int8pack_mm(narrow, self._values, self._ones) * self._scale
