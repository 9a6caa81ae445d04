"""The decoder block, written once: for a base, a head and vLLM, on any back end."""

from typing import NamedTuple, Protocol

from torch import Tensor

from mtp.block.cache import KeyValueCache
from mtp.block.weights import BlockWeights
from mtp_kernels.ops import Ops
from mtp_kernels.settings import Caches, Rotation


class Attention(Protocol):
    """One layer's attention, which owns that layer's cache."""

    def attend(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        """Add the tokens of the block's input to the cache, and return what they see."""


def decoder_block(ops: Ops, block: BlockWeights, attention: Attention, x: Tensor) -> Tensor:
    seen = attention.attend(ops, block, x)
    if block.attention_gate is not None:
        seen = ops.gate(x, block.attention_norm, block.attention_gate, seen)
    x = ops.add(x, seen, block.attention_out)
    return ops.add(x, ops.swiglu(x, block.mlp_norm, block.gate_up), block.down)


class CacheAttention(NamedTuple):
    cache: KeyValueCache
    layer: int
    rows: slice = slice(None)  # of the cache, one for each of the input's

    @property
    def caches(self) -> Caches:
        keys, values = self.cache.layers[self.layer]
        return keys[self.rows], values[self.rows]

    def attend(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        return ops.attention(self.store(ops, block, x), self.caches, block.window)

    def store(self, ops: Ops, block: BlockWeights, x: Tensor) -> Tensor:
        """Only write the keys and values. Return the queries."""
        rotation = Rotation(self.cache.cos_sin, block.interleaved, block.query_gain, block.key_gain)
        return ops.qkv(x, block.attention_norm, block.qkv, rotation, self.caches)
