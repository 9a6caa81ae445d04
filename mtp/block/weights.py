"""The weights of decoder blocks, as the tensors that their owner holds."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Projection:
    """Matrices [outputs, inputs] that read one input, such as those of q, k and v."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    scale: Tensor | None = None  # for all their rows, if they are int8

    def has_sizes(self, inputs: int, outputs: int | None = None) -> bool:
        return all(
            weight.shape == (outputs or weight.shape[0], inputs)
            and (bias is None or bias.shape == weight.shape[:1])
            for weight, bias in zip(self.weights, self.biases, strict=True)
        )

    def matrices(self) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Return each one's weight, scale and bias."""
        sizes = [weight.shape[0] for weight in self.weights]
        scales = [None] * len(sizes) if self.scale is None else self.scale.split_with_sizes(sizes)
        return list(zip(self.weights, scales, self.biases, strict=True))


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    attention_gain: Tensor
    qkv: Projection
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    attention_gate: Projection | None = None  # of the same normed input as q, k and v
    attention_out: Projection
    mlp_gain: Tensor
    gate_up: Projection
    down: Projection
    eps: float
    interleaved: bool  # RoPE's pairs
    window: int | None = None

    def has_sizes(self, hidden: int, head_dim: int) -> bool:
        """Say whether the tensors fit together, which a compiled stack takes on trust."""
        queries, keys, values = (weight.shape[0] for weight in self.qkv.weights)
        inner = self.gate_up.weights[0].shape[0]
        return (
            self.attention_gain.shape == self.mlp_gain.shape == (hidden,)
            and all(g is None or g.shape == (head_dim,) for g in (self.query_gain, self.key_gain))
            and keys == values > 0 == keys % head_dim == queries % keys
            and self.qkv.has_sizes(hidden)
            and (self.attention_gate is None or self.attention_gate.has_sizes(hidden, queries))
            and self.attention_out.has_sizes(queries, hidden)
            and self.gate_up.has_sizes(hidden, inner)
            and self.down.has_sizes(inner, hidden)
        )

    def tensors(self) -> Iterator[Tensor | None]:
        yield from (self.attention_gain, self.query_gain, self.key_gain, self.mlp_gain)
        projections = self.qkv, self.attention_gate, self.attention_out, self.gate_up, self.down
        for projection in filter(None, projections):
            yield from (*projection.weights, *projection.biases, projection.scale)
