"""The operations as a model's code calls them: on `Weight`s, with no checks of the arguments.

`EagerOps` runs each at once, on any back end, and so can be captured as a CUDA graph.
`cpu_ops.recorder.Recorder` notes them down, to run as one program.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels import attention, concat, delta, experts, gate, linear, qkv, residual, swiglu, topk
from mtp_kernels.backend import ResolvedBackend
from mtp_kernels.delta import DeltaCache, DeltaRule
from mtp_kernels.experts import Choice, Experts, Router
from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.settings import AttentionMetadata, Caches, Norm, Ranking, Rotation, Scoring
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.weight import Weight


class Ops(Protocol):
    """Activations are [..., features]. The object knows where their tokens stand."""

    def embed(self, ids: Tensor, table: Tensor, scale: float = 1.0) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def join(self, parts: Sequence[Tensor], norms: Sequence[Norm]) -> Tensor:
        """Normalise each, and return them end to end."""

    def keep(self, x: Tensor) -> Tensor:
        """Return the same values, where no later operation overwrites them."""

    def linear(self, x: Tensor, norm: Norm, weight: Weight) -> tuple[Tensor, Tensor]:
        """Return the normed input, and its product."""

    def concat(
        self, embeds: Tensor, hidden: Tensor, norms: Sequence[Norm], weight: Weight, skips: bool
    ) -> Tensor:
        """If it `skips`, the embedding at position 0 counts as zero."""

    def qkv(
        self, x: Tensor, norm: Norm, weights: Sequence[Weight], rotation: Rotation, caches: Caches
    ) -> Tensor:
        """Write the keys and values, and return the queries."""

    def attention(self, q: Tensor, caches: Caches, scoring: Scoring) -> Tensor: ...

    def project(self, x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor:
        """Return the products, end to end."""

    def delta(self, features: Tensor, rule: DeltaRule, cache: DeltaCache) -> Tensor: ...

    def gate(self, x: Tensor, norm: Norm, weight: Weight, values: Tensor) -> Tensor:
        """Scale the values by the product's sigmoid. A weight with one row scales them all."""

    def route(self, x: Tensor, norm: Norm, router: Router) -> Choice: ...

    def experts(
        self, stream: Tensor, x: Tensor, norm: Norm, weights: Experts, choice: Choice
    ) -> Tensor:
        """As `add` does, with the chosen experts' results."""

    def add(self, stream: Tensor, x: Tensor, weight: Weight) -> Tensor:
        """Return `stream` plus the product. The earlier stream may be overwritten."""

    def swiglu(self, x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor: ...

    def topk(
        self, x: Tensor, norm: Norm, weight: Weight, ranking: Ranking, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, outputs: int) -> Tensor:
        """Run other code in between, whose result has that many features."""


class EagerOps:
    def __init__(
        self,
        backend: ResolvedBackend,
        dtype: torch.dtype,
        metadata: AttentionMetadata | None = None,
    ) -> None:
        self._backend, self._dtype, self._metadata = backend, dtype, metadata

    def embed(self, ids: Tensor, table: Tensor, scale: float = 1.0) -> Tensor:
        if self._backend == "triton" and isinstance(table, QuantizedTensor):
            from mtp_kernels.triton_ops.embedding import lookup

            embeds = lookup(table, ids)
        else:
            embeds = F.embedding(ids, table)
        return embeds.to(self._dtype) if scale == 1 else embeds.to(self._dtype) * scale

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, *norm)

    def join(self, parts: Sequence[Tensor], norms: Sequence[Norm]) -> Tensor:
        return torch.cat([self.norm(x, norm) for x, norm in zip(parts, norms, strict=True)], -1)

    def keep(self, x: Tensor) -> Tensor:
        return x

    def linear(self, x: Tensor, norm: Norm, weight: Weight) -> tuple[Tensor, Tensor]:
        return linear.run(self._backend, x, norm, weight)

    def concat(
        self, embeds: Tensor, hidden: Tensor, norms: Sequence[Norm], weight: Weight, skips: bool
    ) -> Tensor:
        positions = self._placed().positions if skips else None
        return concat.run(self._backend, embeds, hidden, norms, weight, positions)

    def qkv(
        self, x: Tensor, norm: Norm, weights: Sequence[Weight], rotation: Rotation, caches: Caches
    ) -> Tensor:
        return qkv.run(self._backend, x, norm, weights, rotation, caches, self._placed())

    def attention(self, q: Tensor, caches: Caches, scoring: Scoring) -> Tensor:
        return attention.run(self._backend, q, caches, scoring, self._placed())

    def project(self, x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor:
        if self._backend == "triton":
            from mtp_kernels.triton_ops.stack import products

            return products(x, norm, weights)
        return torch.cat([self.linear(x, norm, weight)[1] for weight in weights], -1)

    def delta(self, features: Tensor, rule: DeltaRule, cache: DeltaCache) -> Tensor:
        return delta.run(self._backend, features, rule, cache, self._placed())

    def route(self, x: Tensor, norm: Norm, router: Router) -> Choice:
        return experts.route(self._backend, x, norm, router)

    def experts(
        self, stream: Tensor, x: Tensor, norm: Norm, weights: Experts, choice: Choice
    ) -> Tensor:
        return experts.run(self._backend, stream, x, norm, weights, choice)

    def gate(self, x: Tensor, norm: Norm, weight: Weight, values: Tensor) -> Tensor:
        return gate.run(self._backend, x, norm, weight, values)

    def add(self, stream: Tensor, x: Tensor, weight: Weight) -> Tensor:
        return residual.run(self._backend, stream, x, weight)

    def swiglu(self, x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor:
        return swiglu.run(self._backend, x, norm, weights)

    def topk(
        self, x: Tensor, norm: Norm, weight: Weight, ranking: Ranking, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return topk.run(self._backend, x, norm, weight, ranking, noise)

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, outputs: int) -> Tensor:
        return function(x)

    def _placed(self) -> AttentionMetadata:
        assert self._metadata is not None
        return self._metadata
