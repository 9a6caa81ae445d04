"""The weights of decoder blocks, as the tensors that their owner holds."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from mtp_kernels.settings import Norm
from mtp_kernels.weight import Weight


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    attention_norm: Norm
    qkv: tuple[Weight, ...]
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    attention_gate: Weight | None = None  # of the same normed input as q, k and v
    attention_out: Weight
    mlp_norm: Norm
    gate_up: tuple[Weight, ...]
    down: Weight
    interleaved: bool  # RoPE's pairs
    window: int | None = None

    def has_sizes(self, hidden: int, head_dim: int) -> bool:
        """Say whether the tensors fit together."""
        (queries, keys, values), inner = (w.outputs for w in self.qkv), self.gate_up[0].outputs
        gains = self.attention_norm.gain, self.mlp_norm.gain, self.query_gain, self.key_gain
        sizes = zip(gains, (hidden, hidden, head_dim, head_dim), strict=True)
        return (
            all(gain is None or gain.shape == (size,) for gain, size in sizes)
            and keys == values > 0 == keys % head_dim == queries % keys
            and all(weight.has_sizes(hidden) for weight in self.qkv)
            and (self.attention_gate is None or self.attention_gate.has_sizes(hidden, queries))
            and self.attention_out.has_sizes(queries, hidden)
            and all(weight.has_sizes(hidden, inner) for weight in self.gate_up)
            and self.down.has_sizes(inner, hidden)
        )

    def weights(self) -> Iterator[Weight]:
        every = *self.qkv, self.attention_gate, self.attention_out, *self.gate_up, self.down
        return filter(None, every)

    def tensors(self) -> Iterator[Tensor | None]:
        yield from (self.attention_norm.gain, self.query_gain, self.key_gain, self.mlp_norm.gain)
        for weight in self.weights():
            yield from weight[:3]
