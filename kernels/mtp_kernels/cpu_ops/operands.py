"""Steps, and the records by which they describe tensors to kernels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtp_kernels.cpu_ops.memory import fields, reader
from mtp_kernels.cpu_ops.vector import BF16, FP16, FP32, INT8
from mtp_kernels.settings import AttentionMetadata

KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16, torch.int8: INT8}

# Which kernel a step is for. Every step's record starts with that and its `Tokens`.
EMBED, NORM, PACK, LINEAR, SWIGLU, QKV, ATTENTION, MERGE, PICK, EXTENSION = range(10)
HEADER = "kernel tokens"
header_at = reader(fields(HEADER))

# Strides are in bytes, and an address of 0 means that there is no such tensor.
VECTOR = fields("address kind")
ROWS = fields("address stride")
CACHE = fields("address kind sequence_stride head_stride slot_stride dim_stride")
# Rows that are sorted by expert have tables: each tile's first row, and each block's first tile
# and its expert. Other rows are cut evenly.
_TOKENS = fields(
    "count sequences longest firsts table mask mask_width spans tile_count tiles block_count blocks"
)
tokens_at = reader(_TOKENS)
# The columns of its table.
SEQUENCE, SLOT, POSITION, INDEX, VERIFIED, TABLE_WIDTH = range(6)


class Tokens:
    """The rows that steps work on. They can change between runs, where the steps can't."""

    def __init__(self, count: int = 0) -> None:
        self._record = np.zeros((), _TOKENS)
        self.count(count)
        self._arrays: tuple[NDArray[Any], ...] = ()
        self.address: int = self._record.ctypes.data

    def count(self, rows: int) -> None:
        """For steps that don't ask where tokens stand."""
        self._record[()] = rows, *[0] * (_TOKENS.itemsize // 8 - 1)

    def place(self, metadata: AttentionMetadata, live: NDArray[np.bool_] | None = None) -> None:
        """Make the tokens the rows: all, or those that are `live` [B, S]."""
        *columns, verified, mask, spans = metadata
        batch, width = metadata.indices.shape
        table = np.empty((batch, width, TABLE_WIDTH), np.int64)
        table[..., SEQUENCE] = np.arange(batch)[:, None]
        for column, values in zip((SLOT, POSITION, INDEX), columns, strict=True):
            table[..., column] = values.numpy()
        table[..., VERIFIED] = 1 << 62 if verified is None else verified.numpy()[:, None]
        marks = np.empty((batch, width, 0), bool) if mask is None else mask.numpy()
        firsts = np.arange(batch + 1) * width
        if live is not None:
            table, marks, firsts[1:] = table[live], marks[live], live.sum(1).cumsum()
        lengths = np.zeros((batch, 2), np.int64) if spans is None else spans.numpy().copy()
        self._arrays = firsts, table, np.ascontiguousarray(marks), lengths
        *addresses, last = (array.ctypes.data for array in self._arrays)
        self._record[()] = firsts[-1], batch, width, *addresses, marks.shape[-1], last, 0, 0, 0, 0


class Step(NamedTuple):
    record: NDArray[np.void]
    scratch: int  # bytes for each thread


class Operands:
    """Describes the tensors of a program's steps, keeps them alive, and lends it buffers."""

    def __init__(self, tokens: Tokens, rows: int) -> None:
        """`rows` is the most that the tokens will ever be."""
        self.rows, self.tokens = rows, tokens
        self._held: list[Tensor | Tokens] = []
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def for_rows(self, rows: int) -> "Operands":
        """Return those of the same program, for steps whose rows an earlier step counts."""
        other = Operands(Tokens(), rows)
        other._held, other._buffers = self._held, self._buffers
        self._held.append(other.tokens)
        return other

    def step(self, kernel: int, layout: np.dtype[np.void], *values: Any, scratch: int = 0) -> Step:
        return Step(np.array((kernel, self.tokens.address, *values), layout), scratch)

    def buffer(self, role: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return [rows, size]. Steps share the one for a role, so that it stays in the cache."""
        return self.memory(role, self.rows * size, dtype).view(self.rows, size)

    def memory(self, role: str, size: int, dtype: torch.dtype) -> Tensor:
        if (role, size) not in self._buffers:
            self._buffers[role, size] = torch.empty(size, dtype=dtype, device="cpu")
        return self._buffers[role, size]

    def address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        if not tensor.is_cpu:
            raise ValueError(f"the CPU kernels were given a tensor on {tensor.device}")
        self._held.append(tensor)
        return tensor.data_ptr()

    def vector(self, tensor: Tensor | None, size: int) -> tuple[int, int]:
        if tensor is None:
            return 0, FP32
        expect(tensor.shape == (size,))
        return self.address(tensor.contiguous()), KINDS[tensor.dtype]

    def lines(self, tensor: Tensor | None, size: int) -> tuple[int, int]:
        """Describe fp32 [rows, size], whose last stride is 1."""
        if tensor is None:
            return 0, 0
        expect(tensor.shape[1] == size and tensor.dtype == torch.float32)
        return self.address(tensor), 4 * tensor.stride(0)

    def cache(self, tensor: Tensor) -> tuple[int, ...]:
        strides = (tensor.itemsize * stride for stride in tensor.stride())
        return self.address(tensor), KINDS[tensor.dtype], *strides


def expect(fits: bool) -> None:
    """Kernels go by addresses, so a wrong size would be an access out of bounds."""
    if not fits:
        raise ValueError("the model's tensors have shapes or types that don't fit together")
