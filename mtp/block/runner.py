"""Running a function of `Ops`: an operation at a time, or on a CPU, as one recorded program."""

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from mtp.block.cache import KeyValueCache, bucket
from mtp.block.graphs import Tensors
from mtp_kernels.addresses import Addresses
from mtp_kernels.backend import ResolvedBackend
from mtp_kernels.ops import EagerOps
from mtp_kernels.settings import AttentionMetadata

if TYPE_CHECKING:
    from mtp_kernels.cpu_ops.recorder import Recorder

# Takes `Ops` and the inputs. It may only pass those to operations, which is all that is recorded.
Function = Callable[..., Tensors]

_FEWEST_ROWS = 32
_MAX_PROGRAMS = 16  # Every temperature that is asked for adds one.


class Runner(Protocol):
    """One thread at a time may use it."""

    dtype: torch.dtype  # of activations

    def run(
        self,
        function: Function,
        key: Hashable,
        inputs: Tensors,
        metadata: AttentionMetadata | None = None,
    ) -> Tensors:
        """Return the function's results, which last until its next run.

        Inputs and results begin with [batch, seq], and padding gives anything finite. `key` must
        tell apart the functions that differ.
        """


def runner_for(
    backend: ResolvedBackend,
    dtype: torch.dtype,
    cache: KeyValueCache,
    weights: Iterable[Tensor | None],
) -> Runner:
    """The functions read that cache and those weights. A CPU computes in fp32, whatever `dtype`."""
    return ProgramRunner(cache, weights) if backend == "cpu" else EagerRunner(backend, dtype)


class EagerRunner:
    """What it runs can be captured as a CUDA graph."""

    def __init__(self, backend: ResolvedBackend, dtype: torch.dtype) -> None:
        self._backend, self.dtype = backend, dtype

    def run(
        self,
        function: Function,
        key: Hashable,
        inputs: Tensors,
        metadata: AttentionMetadata | None = None,
    ) -> Tensors:
        return function(EagerOps(self._backend, self.dtype, metadata), *inputs)


class _Recording(NamedTuple):
    recorder: "Recorder"
    inputs: Tensors
    results: Tensors


class ProgramRunner:
    """Dispatching each operation would cost as much as running it. Padding is left out."""

    dtype = torch.float32

    def __init__(
        self, cache: KeyValueCache, weights: Iterable[Tensor | None], pads: bool = True
    ) -> None:
        """Inputs may stand for the cache's first rows. Unless it `pads`, a result is one row."""
        self._pads = pads
        self._cache, self._version, self._addresses = cache, cache.version, Addresses(weights)
        self._recordings: dict[Hashable, _Recording] = {}

    def run(
        self,
        function: Function,
        key: Hashable,
        inputs: Tensors,
        metadata: AttentionMetadata | None = None,
    ) -> Tensors:
        (batch, width), live = inputs[0].shape[:2], None
        if metadata is not None:
            if batch > self._cache.rows:
                raise ValueError(f"the cache has {self._cache.rows} rows, not {batch}")
            live = metadata.indices.numpy() >= 0
            live = None if live.all() else live
        count = batch * width if live is None else int(live.sum())
        recorder, buffers, results = self._recording(function, key, inputs, count)
        mask = None if live is None else torch.from_numpy(live)
        for buffer, x in zip(buffers, inputs, strict=True):
            buffer[:count] = x.flatten(0, 1) if mask is None else x[mask]
        if metadata is None:
            recorder.tokens.count(count)
        else:
            recorder.tokens.place(metadata, live)
        recorder.run()
        if not self._pads:
            return tuple(rows[None, :count] for rows in results)
        if mask is None:
            return tuple(rows[:count].view(batch, width, -1) for rows in results)
        padded = (rows.new_zeros(batch, width, rows.shape[1]) for rows in results)
        pairs = zip(padded, results, strict=True)
        return tuple(out.index_put_((mask,), rows[:count]) for out, rows in pairs)

    def _recording(
        self, function: Function, key: Hashable, inputs: Tensors, count: int
    ) -> _Recording:
        has_moved = self._addresses.have_moved() or self._version != self._cache.version
        if has_moved or len(self._recordings) > _MAX_PROGRAMS:
            self._recordings, self._version = {}, self._cache.version
        known = self._recordings.get(key)
        if known is None or count > known.recorder.rows:
            from mtp_kernels.cpu_ops.recorder import Recorder  # A GPU machine may lack Numba.

            recorder = Recorder(bucket(max(count, _FEWEST_ROWS)))
            dtypes = (self.dtype if x.is_floating_point() else torch.int64 for x in inputs)
            buffers = tuple(
                x.new_empty(recorder.rows, *x.shape[2:], dtype=dtype)
                for x, dtype in zip(inputs, dtypes, strict=True)
            )
            known = _Recording(recorder, buffers, function(recorder, *buffers))
            self._recordings[key] = known
        return known
