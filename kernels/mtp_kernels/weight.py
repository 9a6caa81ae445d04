"""The one type by which every back end, and every block, takes a matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.compact import HalfTensor, stored
from mtp_kernels.formats import Format
from mtp_kernels.quantize import dequantize_rows
from mtp_kernels.quantized import QuantizedTensor

_AMX_INPUTS = 32  # in a row of a tile


class Weight(NamedTuple):
    data: Tensor  # [outputs, inputs]: floats, int8 with a `scale`, or a compact tensor
    scale: Tensor | None = None  # fp32 [outputs]
    bias: Tensor | None = None
    # Whether a CPU may round its inputs to bf16, as a GPU does, if it is bf16 and that is faster.
    takes_bf16: bool = False

    @property
    def format(self) -> Format | torch.dtype:
        """How it is stored. That also decides the type in which a CPU gives it its inputs."""
        data = self.data
        return data.format if isinstance(data, QuantizedTensor) else stored(data).dtype

    @property
    def outputs(self) -> int:
        return self.data.shape[0]

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Its data, scale and bias, with a 16-bit matrix as an ordinary tensor."""
        data = self.data
        return stored(data).to(data.dtype) if type(data) is HalfTensor else data, *self[1:3]

    def has_sizes(self, inputs: int, outputs: int | None = None) -> bool:
        shape = self.data.shape
        return shape == (outputs or shape[0], inputs) and all(
            vector is None or vector.shape == shape[:1] for vector in (self.scale, self.bias)
        )

    def multiply(self, x: Tensor) -> Tensor:
        """Return `x @ weight.T + bias` in plain torch."""
        bias = None if self.bias is None else self.bias.to(x.dtype)
        matrix = dequantize_rows(self.data, self.scale, x.dtype)
        if x.is_cpu and x.dtype == torch.bfloat16 and (short := -x.shape[-1] % _AMX_INPUTS):
            # With AMX, torch reads on into the next row, whose NaN would spoil this one.
            x, matrix = F.pad(x, (0, short)), F.pad(matrix, (0, short))
        return F.linear(x, matrix, bias)


def split_rows(stacked: Tensor | None, sizes: Sequence[int]) -> Sequence[Tensor | None]:
    """Part stacked weights, scales or biases, as views. Without a tensor, give `None` for each."""
    if isinstance(stacked, QuantizedTensor):
        return stacked.split_rows(sizes)
    if isinstance(stacked, HalfTensor):
        return [HalfTensor(part, stacked.dtype) for part in stored(stacked).split(list(sizes))]
    return [None] * len(sizes) if stacked is None else stacked.split_with_sizes(sizes)


def weights_of(
    matrices: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    scale: Tensor | None,
    sizes: Sequence[int],
) -> list[Weight]:
    """Take an operation's matrices and biases in either form: separate, or all in the first."""
    if matrices[-1] is None:
        matrices, biases = split_rows(matrices[0], sizes), split_rows(biases[0], sizes)
    parts = zip(matrices, split_rows(scale, sizes), biases, strict=True)
    return [Weight(data, scale, bias) for data, scale, bias in parts if data is not None]


def by_kind(weights: Sequence[Weight]) -> list[Tensor | None]:
    """List their data, then their scales, then their biases, as Triton's operations take them."""
    return [weight.tensors[kind] for kind in range(3) for weight in weights]
