"""Matrices that pass for float tensors and take less memory, so models and heads can hold them."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class CompactTensor(Tensor):
    """[outputs, inputs], read-only. Its dtype is that of the activations that it is for.

    Moving and casting keep it compact. Indexing rows, or an embedding lookup, converts only those
    rows. The operations of `mtp_kernels` read it as it is, and any other converts all of it first.
    """

    contents: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def _wrap(cls, contents: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        self = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=contents.device)
        self.contents = contents
        return self

    def _with(self, contents: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the same matrix, over contents that may have moved."""
        raise NotImplementedError

    def _rows(self, rows: Tensor) -> Tensor:
        """Return the values of `rows`, int64 [count] and within the matrix."""
        raise NotImplementedError

    def select_rows(self, rows: Tensor) -> Self:
        """Return a compact copy of `rows`, with exactly their values."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        """Return an ordinary tensor."""
        return self[:]

    def __getitem__(self, index: Any) -> Tensor:
        first, *others = index if isinstance(index, tuple) and index else (index,)
        if first is None or first is Ellipsis:
            return self[:][index]
        rows = torch.arange(len(self), device=self.device)[first]
        values = self._rows(rows.flatten())
        if not others:
            return values.view(*rows.shape, *self.shape[1:])
        places = torch.arange(rows.numel(), device=self.device).view(rows.shape)
        return values[(slice(None) if isinstance(first, slice) else places, *others)]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """torch's own would take another's dtype and shape, and leave the contents as they were."""
        if type(other) is not type(self) or repr(other) != repr(self):
            raise _read_only()
        vars(self).update(vars(other))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _read_only()

    def __repr__(self) -> str:  # type: ignore[override]
        form = getattr(self, "format", self.contents.dtype)
        return f"{type(self).__name__}({form}, {list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        # Under inference mode, operations such as `to` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if not isinstance(first, CompactTensor):
            return func(*tree_map_only(CompactTensor, CompactTensor.dequantize, args), **kwargs)
        if func._schema.is_mutable:
            raise _read_only()
        if func.__name__.startswith("new_"):
            return func(first.contents.new_empty(0, dtype=first.dtype), *args[1:], **kwargs)
        if func is aten.embedding.default:
            every = torch.arange(len(first), device=first.device)[:, None]
            rows = aten.embedding(every, args[1])  # That checks the ids.
            return first._rows(rows.flatten()).view(*args[1].shape, first.shape[1])
        dtype = kwargs.get("dtype") or first.dtype
        # torch takes the result of a view for one, which must be of its base's kind.
        with torch.inference_mode(first.is_inference()):
            if func in (aten.detach.default, aten.alias.default):
                return first._with(first.contents, dtype)
            if func is aten.clone.default:
                return first._with(first.contents.clone(), dtype)
            if func is aten._to_copy.default and dtype.is_floating_point:
                return first._with(first.contents.to(kwargs.get("device") or first.device), dtype)
            return func(*tree_map_only(CompactTensor, CompactTensor.dequantize, args), **kwargs)


class HalfTensor(CompactTensor):
    """A 16-bit matrix in an fp32 model, or a stack of them, one for each expert."""

    def __new__(cls, matrix: Tensor, dtype: torch.dtype = torch.float32) -> Self:
        if matrix.ndim not in (2, 3) or matrix.dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"expected a 16-bit matrix, got {matrix.dtype} {list(matrix.shape)}")
        return cls._wrap(matrix.contiguous(), matrix.shape, dtype)

    def _with(self, contents: Tensor, dtype: torch.dtype) -> Tensor:
        return HalfTensor(contents.to(dtype) if dtype.itemsize == 2 else contents, dtype)

    def _rows(self, rows: Tensor) -> Tensor:
        return self.contents[rows].to(self.dtype)

    def select_rows(self, rows: Tensor) -> Self:
        return type(self)(self.contents[rows], self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["contents"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: object) -> Tensor:
        return HalfTensor(inner["contents"], dtype)


def stored(tensor: Tensor) -> Tensor:
    """Return the tensor that holds the memory, and so has an address and a true size."""
    return tensor.contents if isinstance(tensor, CompactTensor) else tensor


def _read_only() -> RuntimeError:
    return RuntimeError("quantised weights can't be changed; load the model unquantised for that")
