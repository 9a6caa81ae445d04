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
    attention_out: Projection
    mlp_gain: Tensor
    gate_up: Projection
    down: Projection
    eps: float
    interleaved: bool  # RoPE's pairs
    window: int | None = None

    def tensors(self) -> Iterator[Tensor | None]:
        yield from (self.attention_gain, self.query_gain, self.key_gain, self.mlp_gain)
        for projection in (self.qkv, self.attention_out, self.gate_up, self.down):
            yield from (*projection.weights, *projection.biases, projection.scale)
