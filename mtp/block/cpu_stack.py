"""The steps of `OperationStack` as one compiled call, since dispatching each would cost as much."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mtp.block.cache import KeyValueCache, Placement
from mtp.block.weights import BlockWeights
from mtp_kernels.cpu_ops.attention import attention_steps
from mtp_kernels.cpu_ops.linear import linear_step
from mtp_kernels.cpu_ops.operands import Step, Tokens
from mtp_kernels.cpu_ops.program import Program
from mtp_kernels.cpu_ops.qkv import qkv_step
from mtp_kernels.cpu_ops.swiglu import swiglu_step

_FEWEST_ROWS = 128


class CpuStack:
    """Activations and the cache are fp32. Padding is left out, and costs nothing."""

    def __init__(
        self, blocks: Sequence[BlockWeights], cache: KeyValueCache, may_round: bool
    ) -> None:
        self._blocks, self._cache, self._tokens = blocks, cache, Tokens(may_round=may_round)
        self._rows, self._cache_version = 0, -1
        sizes = blocks[0].attention_gain.shape[0], cache.entries.shape[5]
        # The kernels go by addresses, so a wrong size would be a write out of bounds.
        if not all(block.has_sizes(*sizes) for block in blocks):
            raise ValueError("a block's tensors have shapes that don't fit together")

    def forward(self, x: Tensor, placement: Placement) -> Tensor:
        live = self._load(x, placement)
        self._whole.run()
        if live is None:
            return self._x[: x.shape[0] * x.shape[1]].view(x.shape).clone()
        return torch.zeros_like(x).index_put_((live,), self._x[: int(live.sum())])

    def store(self, x: Tensor, placement: Placement) -> None:
        self._load(x, placement)
        self._first.run()

    def _load(self, x: Tensor, placement: Placement) -> Tensor | None:
        """Put the tokens that aren't padding in place, and return their mask unless it is all."""
        batch, hidden = self._cache.entries.shape[2], self._blocks[0].attention_gain.shape[0]
        if x.dtype != torch.float32 or (x.shape[0], x.shape[2]) != (batch, hidden):
            raise ValueError(f"expected fp32 [{batch}, seq, {hidden}], got {x.dtype} {[*x.shape]}")
        live = placement.indices.numpy() >= 0
        mask = None if live.all() else torch.from_numpy(live)
        rows = x.flatten(0, 1) if mask is None else x[mask]
        count = rows.shape[0]
        if count > self._rows or self._cache.version != self._cache_version:
            self._rows = max(count, self._rows, _FEWEST_ROWS)
            self._cache_version = self._cache.version
            self._x = x.new_empty(self._rows, x.shape[2])
            steps = list(self._steps(self._x))
            self._whole, self._first = Program(steps), Program(steps[:1])
        self._x[:count] = rows
        self._tokens.place(live, *placement)
        return mask

    def _steps(self, x: Tensor) -> Iterator[Step]:
        tokens, cache, blocks = self._tokens, self._cache, self._blocks
        width = blocks[0].qkv.weights[0].shape[0]
        q, seen = x.new_empty(2, self._rows, width)
        inner = x.new_empty(self._rows, max(block.down.weights[0].shape[1] for block in blocks))
        for block, caches in zip(blocks, cache.layers, strict=True):
            eps, gains = block.eps, (block.query_gain, block.key_gain)
            qkv, rope = block.qkv.matrices(), (cache.cos_sin, block.interleaved)
            (out,), (gate, up) = block.attention_out.matrices(), block.gate_up.matrices()
            (down,), units = block.down.matrices(), inner[:, : gate[0].shape[0]]
            yield qkv_step(tokens, x, block.attention_gain, eps, qkv, gains, *rope, caches, q)
            yield from attention_steps(tokens, q, caches, block.window, seen)
            if block.attention_gate is not None:
                normed, (gates,) = [(x, block.attention_gain)], block.attention_gate.matrices()
                yield linear_step(tokens, normed, eps, gates, seen, gated=seen)
            yield linear_step(tokens, [(seen, None)], eps, out, x, residual=x)
            yield swiglu_step(tokens, x, block.mlp_gain, eps, gate, up, units)
            yield linear_step(tokens, [(units, None)], eps, down, x, residual=x)
