"""A matrix in one of the formats of blocks, from whose table both back ends generate their code.

It has the shape and dtype of the floats that it stands for, so transformers treats it as an
ordinary parameter.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from mtp_kernels.compact import CompactTensor
from mtp_kernels.formats import PANEL, Format
from mtp_kernels.packing import Codes, dequantize, pack, unpack

# Rows are converted in pieces of about this many weights, which stay in the processor's cache.
_PIECE_WEIGHTS = 1 << 21


class QuantizedTensor(CompactTensor):
    """Its contents are uint8 [panels, blocks, block_bytes]."""

    format: Format

    def __new__(cls, panels: Tensor, format: Format, outputs: int, dtype: torch.dtype) -> Self:
        shape = -(-outputs // PANEL), panels.shape[1], format.block_bytes
        if panels.shape != shape or panels.dtype != torch.uint8 or not panels.is_contiguous():
            raise ValueError(
                f"panels must be contiguous uint8 {list(shape)}, got {panels.dtype} "
                f"{list(panels.shape)}"
            )
        self = cls._wrap(panels, (outputs, panels.shape[1] * format.block), dtype)
        self.format = format
        return self

    @classmethod
    def from_codes(
        cls,
        read: Callable[[slice], Codes],
        format: Format,
        shape: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Build one of that shape. `read` is asked for a few rows at a time, in order."""
        outputs, inputs = shape
        if not outputs > 0 < inputs or inputs % format.block:
            raise ValueError(
                f"{format} needs rows of a multiple of {format.block} weights, got {list(shape)}"
            )
        size = -(-outputs // PANEL), inputs // format.block, format.block_bytes
        panels = torch.empty(size, dtype=torch.uint8, device=device)
        for rows in pieces(outputs, inputs):
            pack(read(rows), format, panels[rows.start // PANEL : -(-rows.stop // PANEL)])
        return cls(panels, format, outputs, dtype)

    def select_rows(self, rows: Tensor) -> Self:
        def read(some: slice) -> Codes:
            return unpack(self.contents, self.format, rows[some])

        shape = len(rows), self.shape[1]
        return self.from_codes(read, self.format, shape, self.dtype, self.device)

    def split_rows(self, sizes: Sequence[int]) -> list[Self]:
        """Part the matrix. A part that begins a panel is a view, and any other a copy."""
        parts = []
        for size, stop in zip(sizes, accumulate(sizes), strict=True):
            if (start := stop - size) % PANEL:
                parts.append(self.select_rows(torch.arange(start, stop, device=self.device)))
            else:
                panels = self.contents[start // PANEL : -(-stop // PANEL)]
                parts.append(type(self)(panels, self.format, size, self.dtype))
        return parts

    def _with(self, contents: Tensor, dtype: torch.dtype) -> Tensor:
        return QuantizedTensor(contents, self.format, len(self), dtype)

    def _rows(self, rows: Tensor) -> Tensor:
        out = torch.empty(len(rows), self.shape[1], dtype=self.dtype, device=self.device)
        for some in pieces(*out.shape):
            out[some] = dequantize(unpack(self.contents, self.format, rows[some]), self.format)
        return out

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["contents"], (self.format, len(self), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], settings: Any, *_: object) -> Tensor:
        return QuantizedTensor(inner["contents"], *settings)


def pieces(rows: int, inputs: int) -> list[slice]:
    """Cut rows into whole panels, few enough at a time that their fp32 copy is small."""
    step = max(_PIECE_WEIGHTS // (PANEL * inputs), 1) * PANEL
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
