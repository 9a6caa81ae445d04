"""The decoder block, written once: for a base, a head and vLLM, on any back end."""

from typing import NamedTuple, Protocol

from torch import Tensor

from mtp.block.cache import KeyValueCache
from mtp.block.weights import AttentionWeights, BlockWeights, DeltaWeights
from mtp_kernels.delta import DeltaCache
from mtp_kernels.ops import Ops
from mtp_kernels.settings import Caches, Rotation


class Mixer(Protocol):
    """What lets one layer's tokens see earlier ones. It owns that layer's cache."""

    def mix(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        """Add the tokens of the block's input to the cache, and return what they see."""


def decoder_block(ops: Ops, block: BlockWeights, mixer: Mixer, x: Tensor) -> Tensor:
    x = ops.add(x, mixer.mix(ops, block, x), block.mixer.out)
    norm, mlp, moe = block.mlp_norm, block.mlp, block.moe
    if mlp is not None:
        units = ops.swiglu(x, norm, mlp.gate_up)
        units = units if mlp.share is None else ops.gate(x, norm, mlp.share, units)
    if moe is not None:
        x = ops.experts(x, x, norm, moe.experts, ops.route(x, norm, moe.router))
    return x if mlp is None else ops.add(x, units, mlp.down)


class CacheAttention(NamedTuple):
    cache: KeyValueCache
    layer: int
    rows: slice = slice(None)  # of the cache, one for each of the input's

    @property
    def caches(self) -> Caches:
        keys, values = self.cache.layers[self.layer]
        return keys[self.rows], values[self.rows]

    def mix(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        assert isinstance(block.mixer, AttentionWeights)
        return ops.attention(self.store(ops, block, x), self.caches, block.mixer.scoring)

    def store(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        """Only write the keys and values. Return the queries."""
        own = block.mixer
        assert isinstance(own, AttentionWeights)
        gains, is_gated = (own.query_gain, own.key_gain), own.scoring.is_gated
        rotation = Rotation(self.cache.cos_sin, own.interleaved, *gains, is_gated)
        return ops.qkv(x, block.mixer_norm, own.qkv, rotation, self.caches)


class GatedDelta(NamedTuple):
    cache: DeltaCache

    def mix(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        assert isinstance(block.mixer, DeltaWeights)
        features = ops.project(x, block.mixer_norm, block.mixer.projections)
        return ops.delta(features, block.mixer.rule, self.cache)
