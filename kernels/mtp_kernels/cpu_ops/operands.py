"""Steps, and the records by which they describe tensors to kernels."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mtp_kernels.cpu_ops.memory import fields, reader
from mtp_kernels.cpu_ops.processor import MULTIPLIES_BF16
from mtp_kernels.cpu_ops.tiles import STEP_INPUTS
from mtp_kernels.cpu_ops.vector import BF16, FP16, FP32, INT8, ROUNDING

_KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16, torch.int8: INT8}

Matrix: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]  # weight, scale and bias

# Which kernel a step is for. Every step's record starts with that and its `Tokens`.
LINEAR, SWIGLU, QKV, ATTENTION, MERGE, PICK = range(6)
HEADER = "kernel tokens"
header_at = reader(fields(HEADER))

# Strides are in bytes, and an address of 0 means that there is no such tensor.
VECTOR = fields("address kind")
MATRIX = fields("address kind stride outputs scale", bias=VECTOR)
ROWS = fields("address stride")
CACHE = fields("address sequence_stride head_stride slot_stride dim_stride")
_TOKENS = fields("count sequences longest firsts table mask mask_width")
tokens_at = reader(_TOKENS)
# The columns of its table.
SEQUENCE, SLOT, POSITION, INDEX, VERIFIED, TABLE_WIDTH = range(6)

# `counters` has a line of zeros for each thread, to count the jobs taken from its share of each
# step, and one more for the jobs done. `give_way` is the system's function that yields the core.
RUN = fields("steps count threads counters line scratch scratch_stride shared give_way")


class Tokens:
    """The rows that steps work on. They can change between runs, where the steps can't."""

    def __init__(self, count: int = 0, may_round: bool = False) -> None:
        """If they `may_round`, they meet bf16 weights as bf16, where that is faster."""
        self.rounds = may_round and MULTIPLIES_BF16
        self._record = np.array((count, 0, 0, 0, 0, 0, 0), _TOKENS)
        self._arrays: tuple[NDArray[Any], ...] = ()
        self.address: int = self._record.ctypes.data

    def place(
        self,
        live: NDArray[np.bool_],
        slots: Tensor,
        positions: Tensor,
        indices: Tensor,
        verified: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        """Make the `live` [B, S] tokens the rows. The rest is as the operations take it."""
        table = np.empty((*live.shape, TABLE_WIDTH), np.int64)
        table[..., SEQUENCE] = np.arange(len(live))[:, None]
        for column, values in ((SLOT, slots), (POSITION, positions), (INDEX, indices)):
            table[..., column] = values.numpy()
        table[..., VERIFIED] = 1 << 62 if verified is None else verified.numpy()[:, None]
        table = table[live]
        marks = np.empty((0, 0), bool) if mask is None else np.ascontiguousarray(mask.numpy()[live])
        counts = live.sum(1)
        firsts = np.concatenate([[0], counts.cumsum()])
        self._arrays = firsts, table, marks
        addresses = (array.ctypes.data for array in self._arrays)
        sizes = len(table), len(live), counts.max(initial=0)
        self._record[()] = (*sizes, *addresses, marks.shape[1])


class Step(NamedTuple):
    record: NDArray[np.void]
    scratch: int  # bytes for each thread
    held: list[object]  # what the record points to
    shared: int = 0  # bytes that it leaves for the next step


class Operands:
    """Describes the tensors of one step, and keeps them alive."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self._held = tokens, list[object]([tokens])

    def step(
        self, kernel: int, layout: np.dtype[np.void], *values: Any, scratch: int, shared: int = 0
    ) -> Step:
        record = np.array((kernel, self._tokens.address, *values), layout)
        return Step(record, scratch, self._held, shared)

    def address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._held.append(tensor)
        return tensor.data_ptr()

    def vector(self, tensor: Tensor | None) -> tuple[int, int]:
        if tensor is None:
            return 0, FP32
        return self.address(tensor.contiguous()), _KINDS[tensor.dtype]

    def rows(self, tensor: Tensor | None) -> tuple[int, int]:
        """Describe fp32 [rows, size], whose last stride is 1."""
        return self.address(tensor), 0 if tensor is None else 4 * tensor.stride(0)

    def matrix(self, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> tuple[Any, ...]:
        kind = _KINDS[weight.dtype]
        if kind == BF16 and self._tokens.rounds:
            kind = ROUNDING
        if weight.stride(1) != 1:
            weight = weight.contiguous()
        if (short := STEP_INPUTS[kind] - weight.shape[1]) > 0:
            # A row's last load ends where the row does, so it would start before this one.
            weight = F.pad(weight, (short, 0)).contiguous()[:, short:]
        where = self.address(weight), kind, weight.stride(0) * weight.itemsize
        return *where, weight.shape[0], self.vector(scale)[0], self.vector(bias)

    def cache(self, tensor: Tensor) -> tuple[int, ...]:
        return self.address(tensor), *(4 * stride for stride in tensor.stride())


def as_rows(x: Tensor) -> Tensor:
    """Return `x` [..., size] as `Operands.rows` takes it."""
    return x.reshape(-1, x.shape[-1]).float().contiguous()


def empty_rows(like: Tensor, size: int) -> Tensor:
    return like.new_empty(len(like), size)
