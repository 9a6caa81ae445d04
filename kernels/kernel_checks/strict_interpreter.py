"""Make Triton's interpreter strict: correct bf16, checked bounds, counted bytes, shuffled grid.

Set TRITON_INTERPRET=1 before importing triton. Patches private parts of Triton 3.6 and 3.9.

Programs run one after another, so a race shows only if it depends on their order. Bounds are
those of an argument's whole storage: fill the gaps of a view with NaN to catch a stray read there.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter as ti
from triton.runtime.interpreter import TensorHandle as Handle

from mtp_kernels.triton_ops.runtime import bf16_probe_kernel

Fn = Callable[..., Any]


@dataclass
class Launch:
    """One kernel launch. Bytes are what its active lanes asked for, as if nothing were cached."""

    kernel: str
    storages: set[tuple[int, int]] = field(repr=False)
    grid: tuple[int, ...] = ()
    bytes_written: int = 0
    _read: Counter[int] = field(default_factory=Counter, repr=False)

    @property
    def bytes_read(self) -> int:
        return self._read.total()

    def bytes_read_from(self, tensor: Tensor) -> int:
        """Count the bytes read from one argument's storage."""
        return self._read[tensor.untyped_storage().data_ptr()]

    def access(self, kind: str, ptr: Handle, mask: Handle | None = None) -> None:
        """Count a load, store or atomic; raise unless each row of it lies in one argument."""
        size = max(1, ptr.get_element_ty().primitive_bitwidth // 8)
        lanes, active = np.broadcast_arrays(ptr.data, True if mask is None else mask.data)
        lanes, active = np.atleast_2d(lanes, active.astype(bool))
        counts = active.sum(-1)
        lows = np.where(active, lanes, np.iinfo(lanes.dtype).max).min(-1)[counts > 0]
        highs = np.where(active, lanes, 0).max(-1)[counts > 0] + size
        counts = counts[counts > 0]
        while counts.size:
            low, high = int(lows[0]), int(highs[0])
            storage = next((s for s in self.storages if s[0] <= low < high <= s[1]), None)
            if storage is None:
                raise IndexError(f"{self.kernel}: {kind} out of bounds")
            inside = (lows >= storage[0]) & (highs <= storage[1])
            moved = size * int(counts[inside].sum())
            self._read[storage[0]] += 0 if kind == "store" else moved
            self.bytes_written += 0 if kind == "load" else moved
            lows, highs, counts = lows[~inside], highs[~inside], counts[~inside]


def _storages(args: Iterable[Any]) -> Iterator[tuple[int, int]]:
    for arg in args:
        if isinstance(arg, tuple):
            yield from _storages(arg)
        elif hasattr(arg, "untyped_storage"):
            storage = arg.untyped_storage()
            yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        elif hasattr(arg, "base"):  # a tensor descriptor, or triton.reinterpret
            yield from _storages([arg.base])


def _is_bf16(x: Any) -> bool:
    return isinstance(x, Handle) and x.dtype.scalar == tl.bfloat16


def _widen(x: Any) -> Any:
    """Turn bf16 (held as uint16 bits) into fp32, exactly; leave anything else alone."""
    if not _is_bf16(x):
        return x
    return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(data: np.ndarray, toward_zero: bool = False) -> Handle:
    """Round to bf16, by default to nearest even."""
    values = data.astype(np.float32)
    bits = values.view(np.uint32)
    if not toward_zero:
        bits = bits + 0x7FFF + ((bits >> 16) & 1)
    return Handle(np.where(np.isnan(values), 0x7FFF, bits >> 16).astype(np.uint16), tl.bfloat16)


def _elementwise(stock: Fn, builder: Any, *args: Any) -> Handle:
    """Compute a bf16 operation in fp32 and round once."""
    out = stock(builder, *map(_widen, args))
    if out.data.dtype == np.bool_:  # Triton labels a comparison with its operands' type
        return Handle(out.data, tl.int1)
    return _narrow(out.data) if any(map(_is_bf16, args)) else out


def _cast(stock: Fn, builder: Any, src: Handle, dst: tl.dtype, *rounding: Any) -> Handle:
    if src.dtype.scalar.is_fp8() or tl.bfloat16 not in (src.dtype.scalar, dst.scalar):
        return stock(builder, src, dst, *rounding)
    if dst.scalar == tl.bfloat16:
        return _narrow(_widen(src).data, ti._ir.ROUNDING_MODE.RTZ in rounding)
    if dst.scalar.is_fp8():
        return stock(builder, _widen(src), dst, *rounding)
    return builder.cast_impl(_widen(src), dst)


def _reduce(stock: Fn, op: Any, inputs: tuple[tl.tensor, ...]) -> list[tl.tensor]:
    """Reduce or scan bf16 in fp32 and round once."""

    def retyped(x: tl.tensor, data: Handle) -> tl.tensor:
        return tl.tensor(data, x.type.with_element_ty(data.dtype) if x.shape else data.dtype)

    outs = stock(
        op, tuple(retyped(x, _widen(x.handle)) if x.dtype.is_bf16() else x for x in inputs)
    )
    pairs = zip(inputs, [outs] if isinstance(outs, tl.tensor) else outs, strict=True)
    return [retyped(y, _narrow(y.handle.data)) if x.dtype.is_bf16() else y for x, y in pairs]


def _checked_hint(stock: Fn, handle: Handle, name: str, value: Any) -> None:
    """A false `tl.multiple_of` on pointers is harmless here, and a misaligned load on a GPU."""
    is_promise = name == "tt.divisibility" and handle.dtype.scalar.is_ptr()
    if is_promise and (handle.data % int(value[0])).any():
        raise ValueError(f"pointers are not multiples of {value[0]}, as promised")
    stock(handle, name, value)


@contextmanager
def strict_interpreter(seed: int = 0) -> Iterator[list[Launch]]:
    """Be strict, and yield a list that gains one entry per launch. Not thread-safe."""
    if not triton.knobs.runtime.interpret:
        raise RuntimeError("set TRITON_INTERPRET=1 before importing triton")
    launches: list[Launch] = []
    current = Launch("", set())
    pending: list[tuple[int, ...]] = []
    patched_modules: set[str] = set()
    rng = random.Random(seed)

    def begin(stock: Fn, executor: Any, args: Any, kwargs: Any) -> Any:
        nonlocal current
        args, kwargs = stock(executor, args, kwargs)
        current = Launch(executor.fn.__name__, {*_storages([*args, *kwargs.values()])})
        if current.kernel != bf16_probe_kernel.fn.__name__:  # which never runs on a GPU
            launches.append(current)
        patched_modules.clear()
        return args, kwargs

    def patch_once(stock: Fn, function: Fn) -> Any:
        # Triton patches its language again at every call of a helper, which takes most of the time.
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return stock(function)

    def shuffle(stock: Fn, builder: Any, *grid: int) -> None:
        stock(builder, *grid)
        current.grid = grid
        pending[:] = np.ndindex(*grid)
        rng.shuffle(pending)

    def checked(kind: str, ptr_at: int, mask_at: int | None) -> Fn:
        def hook(stock: Fn, builder: Any, *args: Any, **kwargs: Any) -> Any:
            current.access(kind, args[ptr_at], None if mask_at is None else args[mask_at])
            if kind == "atomic" and args[ptr_at].get_element_ty() == tl.bfloat16:
                raise NotImplementedError("bf16 atomics are not modelled")
            return stock(builder, *args, **kwargs)

        return hook

    def loop_bounds(stock: Fn, tensor: type, scope: Any) -> None:
        stock(tensor, scope)  # on 3.6, range(n) of a runtime n fails under NumPy 2.4
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder = ti.InterpreterBuilder
    elementwise = ("binary_op", "unary_op", "create_clampf", "create_fma")
    hooks: list[tuple[Any, str, Fn]] = [
        *((builder, name, _elementwise) for name in elementwise),
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", _cast),
        (builder, "create_dot", lambda stock, *args: stock(*map(_widen, args))),
        (builder, "get_bf16", lambda _stock, _builder, value: _narrow(np.array([value]))),
        (ti.ReduceOps, "apply_impl", _reduce),
        (ti.ScanOps, "apply_impl", _reduce),
        (ti.GridExecutor, "_init_args_hst", begin),
        (builder, "create_masked_load", checked("load", 0, 1)),  # plain loads end up here too
        (builder, "create_masked_store", checked("store", 0, 2)),
        (builder, "create_atomic_rmw", checked("atomic", 1, 3)),
        (builder, "create_atomic_cas", checked("atomic", 0, None)),
        (builder, "set_grid_dim", shuffle),
        (builder, "set_grid_idx", lambda stock, self, *_: stock(self, *pending.pop())),
        (Handle, "set_attr", _checked_hint),
        (ti, "_patch_lang", patch_once),
        (ti, "_patch_lang_tensor", loop_bounds),
    ]

    def bind(hook: Fn, stock: Fn | None) -> Fn:
        return lambda *args, **kwargs: hook(stock, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))  # a GPU makes inf and NaN in silence
        for owner, name, hook in hooks:
            is_new = name == "get_bf16" and not hasattr(owner, name)  # absent from 3.6
            patched = bind(hook, None if is_new else getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, patched, create=is_new))
        yield launches
