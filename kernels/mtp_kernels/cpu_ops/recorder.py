"""The `Ops` that note operations down as steps, to be run again and again over the same buffers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mtp_kernels.cpu_ops.attention import attention_steps
from mtp_kernels.cpu_ops.delta import delta_step
from mtp_kernels.cpu_ops.embedding import embedding_step
from mtp_kernels.cpu_ops.experts import expert_steps
from mtp_kernels.cpu_ops.inputs import Source, norm_step
from mtp_kernels.cpu_ops.linear import linear_steps
from mtp_kernels.cpu_ops.operands import Operands, Step, Tokens, expect
from mtp_kernels.cpu_ops.processor import LANES
from mtp_kernels.cpu_ops.program import Program
from mtp_kernels.cpu_ops.qkv import qkv_steps
from mtp_kernels.cpu_ops.routing import route_step
from mtp_kernels.cpu_ops.swiglu import swiglu_steps
from mtp_kernels.cpu_ops.topk import pick_step
from mtp_kernels.delta import DeltaCache, DeltaRule
from mtp_kernels.experts import Choice, Experts, Router
from mtp_kernels.settings import Caches, Norm, Ranking, Rotation, Scoring
from mtp_kernels.weight import Weight


class Recorder:
    """Activations are fp32 [rows, features], of which a run uses the first, as `tokens` says.

    An operation's result lasts until the next of its kind and size.
    """

    def __init__(self, rows: int) -> None:
        self.rows, self.tokens = rows, Tokens(rows)
        self._operands = Operands(self.tokens, rows)
        self._buffer = self._operands.buffer
        self._steps: list[Step] = []
        self._stages: list[Callable[[], object]] = []

    def run(self) -> None:
        self._end_program()
        for stage in self._stages:
            stage()

    def embed(self, ids: Tensor, table: Tensor, scale: float = 1.0) -> Tensor:
        out = self._buffer("embeds", table.shape[1])
        self._steps.append(embedding_step(self._operands, ids, table, scale, out))
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.gain is None:
            return x
        out = self._buffer("normed", x.shape[1])
        self._steps.append(norm_step(self._operands, x, norm, out))
        return out

    def join(self, parts: Sequence[Tensor], norms: Sequence[Norm]) -> Tensor:
        sizes = [x.shape[1] for x in parts]
        out = self._buffer("joined", sum(sizes))
        for x, norm, place in zip(parts, norms, out.split_with_sizes(sizes, 1), strict=True):
            self._steps.append(norm_step(self._operands, x, norm, place))
        return out

    def keep(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self._steps.append(norm_step(self._operands, x, Norm(), out))
        return out

    def linear(self, x: Tensor, norm: Norm, weight: Weight) -> tuple[Tensor, Tensor]:
        out = self._buffer("product", weight.outputs)
        self._steps += linear_steps(self._operands, Source([(x, norm)]), weight, out)
        return self.norm(x, norm), out

    def concat(
        self, embeds: Tensor, hidden: Tensor, norms: Sequence[Norm], weight: Weight, skips: bool
    ) -> Tensor:
        source = Source(list(zip((embeds, hidden), norms, strict=True)), skips)
        out = self._buffer("stream", weight.outputs)
        self._steps += linear_steps(self._operands, source, weight, out)
        return out

    def qkv(
        self, x: Tensor, norm: Norm, weights: Sequence[Weight], rotation: Rotation, caches: Caches
    ) -> Tensor:
        out = self._buffer("queries", weights[0].outputs)
        self._steps += qkv_steps(
            self._operands, Source([(x, norm)]), weights, rotation, caches, out
        )
        return out

    def attention(self, q: Tensor, caches: Caches, scoring: Scoring) -> Tensor:
        out = self._buffer("seen", q.shape[1] // (1 + scoring.is_gated))
        self._steps += attention_steps(self._operands, q, caches, scoring, out)
        return out

    def project(self, x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor:
        sizes = [weight.outputs for weight in weights]
        out = self._buffer("features", sum(sizes))
        for weight, part in zip(weights, out.split_with_sizes(sizes, 1), strict=True):
            self._steps += linear_steps(self._operands, Source([(x, norm)]), weight, part)
        return out

    def delta(self, features: Tensor, rule: DeltaRule, cache: DeltaCache) -> Tensor:
        out = self._buffer("seen", rule.outputs)
        self._steps.append(delta_step(self._operands, features, rule, cache, out))
        return out

    def route(self, x: Tensor, norm: Norm, router: Router) -> Choice:
        expect(router.has_sizes(x.shape[1]))
        logits, k = self._buffer("router's logits", router.weight.outputs), router.top_k
        out = Choice(self._buffer("experts", k, torch.int64), self._buffer("experts' weights", k))
        weight = router.weight._replace(takes_bf16=False)
        self._steps += linear_steps(self._operands, Source([(x, norm)]), weight, logits)
        self._steps.append(route_step(self._operands, logits, router, out))
        return out

    def experts(
        self, stream: Tensor, x: Tensor, norm: Norm, weights: Experts, choice: Choice
    ) -> Tensor:
        out, source = self._buffer("stream", x.shape[1]), Source([(x, norm)])
        self._steps += expert_steps(self._operands, source, weights, choice, stream, out)
        return out

    def gate(self, x: Tensor, norm: Norm, weight: Weight, values: Tensor) -> Tensor:
        out = self._buffer("gated", values.shape[1])
        self._steps += linear_steps(self._operands, Source([(x, norm)]), weight, out, gated=values)
        return out

    def add(self, stream: Tensor, x: Tensor, weight: Weight) -> Tensor:
        out, source = self._buffer("stream", weight.outputs), Source([(x, Norm())])
        self._steps += linear_steps(self._operands, source, weight, out, residual=stream)
        return out

    def swiglu(self, x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor:
        out = self._buffer("units", weights[0].outputs)
        self._steps += swiglu_steps(self._operands, Source([(x, norm)]), weights, out)
        return out

    def topk(
        self, x: Tensor, norm: Norm, weight: Weight, ranking: Ranking, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        products = self._buffer("scores", weight.outputs + LANES)[:, : weight.outputs]
        best = self._buffer("best", ranking.k, torch.int64), self._buffer("chances", ranking.k)
        self._steps += linear_steps(self._operands, Source([(x, norm)]), weight, products)
        self._steps.append(pick_step(self._operands, products, ranking, noise, best))
        return self.norm(x, norm), *best

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, outputs: int) -> Tensor:
        """`function` is given all of the buffer's rows."""
        out = self._buffer("called", outputs)
        self._end_program()
        self._stages.append(lambda: out.copy_(function(x)))
        return out

    def _end_program(self) -> None:
        if self._steps:
            self._stages.append(Program(self._steps))
            self._steps = []
