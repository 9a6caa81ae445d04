"""The weights of decoder blocks, as the tensors that their owner holds."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from mtp_kernels.delta import DeltaRule
from mtp_kernels.experts import Experts, Router
from mtp_kernels.settings import Norm, Scoring
from mtp_kernels.weight import Weight


class AttentionWeights(NamedTuple):
    qkv: tuple[Weight, ...]
    out: Weight
    interleaved: bool  # RoPE's pairs
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    scoring: Scoring = Scoring()

    def has_sizes(self, hidden: int, head_dim: int) -> bool:
        queries, keys, values = (weight.outputs for weight in self.qkv)
        queries, rest = divmod(queries, 1 + self.scoring.is_gated)
        return (
            all(g is None or g.shape == (head_dim,) for g in (self.query_gain, self.key_gain))
            and keys == values > 0 == keys % head_dim == queries % keys == rest
            and all(weight.has_sizes(hidden) for weight in self.qkv)
            and self.out.has_sizes(queries, hidden)
        )


class DeltaWeights(NamedTuple):
    projections: tuple[Weight, ...]  # whose results, end to end, are the rule's features
    out: Weight
    rule: DeltaRule

    def has_sizes(self, hidden: int, head_dim: int) -> bool:
        return (
            self.rule.has_sizes()
            and all(weight.has_sizes(hidden) for weight in self.projections)
            and sum(weight.outputs for weight in self.projections) == self.rule.features
            and self.out.has_sizes(self.rule.outputs, hidden)
        )


class MlpWeights(NamedTuple):
    gate_up: tuple[Weight, ...]
    down: Weight
    share: Weight | None = None  # [1, H]: the sigmoid of its product scales a shared expert

    def has_sizes(self, hidden: int) -> bool:
        inner = self.gate_up[0].outputs
        return (
            all(weight.has_sizes(hidden, inner) for weight in self.gate_up)
            and self.down.has_sizes(inner, hidden)
            and (self.share is None or (self.share.has_sizes(hidden, 1) and self.down.bias is None))
        )


class MoeWeights(NamedTuple):
    router: Router
    experts: Experts

    def has_sizes(self, hidden: int) -> bool:
        count = self.router.weight.outputs
        return self.router.has_sizes(hidden) and self.experts.has_sizes(count, hidden)


class BlockWeights(NamedTuple):
    mixer_norm: Norm
    mixer: AttentionWeights | DeltaWeights
    mlp_norm: Norm
    mlp: MlpWeights | None  # beside routed experts, the shared ones
    moe: MoeWeights | None = None

    def has_sizes(self, hidden: int, head_dim: int) -> bool:
        """Say whether the tensors fit together."""
        gains = self.mixer_norm.gain, self.mlp_norm.gain
        return (
            all(gain is None or gain.shape == (hidden,) for gain in gains)
            and self.mixer.has_sizes(hidden, head_dim)
            and all(part is None or part.has_sizes(hidden) for part in (self.mlp, self.moe))
        )


def leaves(weights: object) -> Iterator[object]:
    """Yield every tensor and setting in some nested tuples."""
    if isinstance(weights, tuple | list):
        for part in weights:
            yield from leaves(part)
    else:
        yield weights


def tensors_of(weights: object) -> list[Tensor]:
    return [leaf for leaf in leaves(weights) if isinstance(leaf, Tensor)]
