"""The decoder block on the fused operations. A base has many, and a head has one for each layer."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from mtp.block.cache import KeyValueCache, Placement
from mtp.block.weights import BlockWeights, Projection
from mtp_kernels import cache_attention, linear_residual, norm_gate, norm_qkv_rope, norm_swiglu
from mtp_kernels.backend import Path


class Stack(Protocol):
    """Blocks with their cache. One thread at a time may use it."""

    def forward(self, x: Tensor, placement: Placement) -> Tensor:
        """Run `x` [batch, seq, H] through every block. Padding gives anything finite."""

    def store(self, x: Tensor, placement: Placement) -> None:
        """Only write the first block's keys and values."""


def make_stack(
    blocks: Sequence[BlockWeights], cache: KeyValueCache, path: Path, may_round: bool = False
) -> Stack:
    """If it `may_round`, a CPU may give bf16 weights their inputs in bf16, as a GPU does."""
    if path != "cpu":
        return OperationStack(blocks, cache, path)
    from mtp.block.cpu_stack import CpuStack  # Needs Numba, which a GPU machine may lack.

    return CpuStack(blocks, cache, may_round)


class OperationStack:
    def __init__(self, blocks: Sequence[BlockWeights], cache: KeyValueCache, path: Path) -> None:
        self._blocks, self._cache, self._path = blocks, cache, path

    def forward(self, x: Tensor, placement: Placement) -> Tensor:
        for block, caches in zip(self._blocks, self._cache.layers, strict=True):
            seen = cache_attention(
                self._queries(block, x, placement, caches),
                *caches,
                placement.indices,
                window=block.window,
                verified=placement.verified,
                mask=placement.mask,
                backend=self._path,
            )
            x = self._add(x, self._gated(block, x, seen), block.attention_out)
            x = self._add(x, self._swiglu(block, x), block.down)
        return x

    def store(self, x: Tensor, placement: Placement) -> None:
        self._queries(self._blocks[0], x, placement, self._cache.layers[0])

    def _queries(
        self, block: BlockWeights, x: Tensor, placement: Placement, caches: tuple[Tensor, Tensor]
    ) -> Tensor:
        weights, biases = block.qkv.weights, block.qkv.biases
        return norm_qkv_rope(
            x,
            block.attention_gain,
            weights[0],
            block.eps,
            placement.positions,
            self._cache.cos_sin,
            *caches,
            interleaved=block.interleaved,
            key_weight=weights[1],
            value_weight=weights[2],
            bias=biases[0],
            key_bias=biases[1],
            value_bias=biases[2],
            weight_scale=block.qkv.scale,
            query_gain=block.query_gain,
            key_gain=block.key_gain,
            slots=placement.slots,
            backend=self._path,
        )

    def _gated(self, block: BlockWeights, x: Tensor, seen: Tensor) -> Tensor:
        if block.attention_gate is None:
            return seen
        ((weight, scale, bias),) = block.attention_gate.matrices()
        normed = x, block.attention_gain, weight, block.eps
        return norm_gate(*normed, seen, bias=bias, weight_scale=scale, backend=self._path)

    def _swiglu(self, block: BlockWeights, x: Tensor) -> Tensor:
        (gate, up), (gate_bias, up_bias) = block.gate_up.weights, block.gate_up.biases
        return norm_swiglu(
            x,
            block.mlp_gain,
            gate,
            block.eps,
            up_weight=up,
            bias=gate_bias,
            up_bias=up_bias,
            weight_scale=block.gate_up.scale,
            backend=self._path,
        )

    def _add(self, residual: Tensor, x: Tensor, projection: Projection) -> Tensor:
        (weight,), (bias,) = projection.weights, projection.biases
        return linear_residual(
            x, weight, residual, bias=bias, weight_scale=projection.scale, backend=self._path
        )
