"""A mixture of experts: the router's choice for each token, and the chosen experts' sum."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.backend import ResolvedBackend
from mtp_kernels.formats import PANEL, Format
from mtp_kernels.settings import Norm
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.weight import Weight


class Router(NamedTuple):
    """It scores in fp32. Of equal scores, the first wins."""

    weight: Weight  # [experts, H]; floats may be fp32 whatever the activations are
    top_k: int
    is_sigmoid: bool = False  # If not, the scores are a softmax.
    correction: Tensor | None = None  # [experts]: added to the scores, only for choosing
    # Only the best groups may be chosen from. A group is as good as the sum of its best two.
    groups: int = 1
    top_groups: int = 1
    # The chosen scores are divided by their sum, or by this if it is more. None leaves them.
    least_sum: float | None = 0.0
    scale: float = 1.0

    def has_sizes(self, hidden: int) -> bool:
        count = self.weight.outputs
        size, rest = divmod(count, self.groups)
        return (
            self.weight.has_sizes(hidden)
            and (self.correction is None or self.correction.shape == (count,))
            and not rest
            and 0 < self.top_groups <= self.groups
            and (self.groups == 1 or size > 1)
            and 0 < self.top_k <= size * self.top_groups
        )


class Choice(NamedTuple):
    experts: Tensor  # int64 [..., top_k], all different and the best first
    weights: Tensor  # fp32 [..., top_k]


class Stack(NamedTuple):
    """A matrix for each expert, as rows of one. In a quantised one, each begins a panel."""

    weight: Weight  # without a bias
    outputs: int
    period: int  # from one expert's first row to the next one's
    first: int = 0

    def of(self, expert: int) -> Weight:
        start, (data, scale, *_) = self.first + expert * self.period, self.weight
        rows = slice(start, start + self.outputs)
        return Weight(data[rows], None if scale is None else scale[rows])

    def has_sizes(self, count: int, inputs: int, outputs: int) -> bool:
        unit = PANEL if isinstance(self.weight.format, Format) else 1
        return (
            self.weight.has_sizes(inputs, count * self.period)
            and self.weight.bias is None
            and 0 < self.outputs == outputs <= self.period - self.first
            and self.first % unit == self.period % unit == 0
        )


class Experts(NamedTuple):
    gate: Stack
    up: Stack
    down: Stack

    @classmethod
    def of(cls, count: int, gate_up: tuple[Weight, ...], down: Weight) -> "Experts":
        """`gate_up` is two matrices, or one in which each expert's gate precedes its up rows."""
        inner, hidden = down.data.shape[1], down.outputs // count
        period = inner * (3 - len(gate_up))
        return cls(
            Stack(gate_up[0], inner, period),
            Stack(gate_up[-1], inner, period, period - inner),
            Stack(down, hidden, hidden),
        )

    def has_sizes(self, count: int, hidden: int) -> bool:
        inner = self.gate.outputs
        return self.down.has_sizes(count, inner, hidden) and all(
            stack.has_sizes(count, hidden, inner) for stack in (self.gate, self.up)
        )


def route(backend: ResolvedBackend, x: Tensor, norm: Norm, router: Router) -> Choice:
    if backend == "torch":
        return _choose(router.weight.multiply(rms_norm(x, *norm).float()), router)
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.route(x, norm, router)
    from mtp_kernels.triton_ops.routing import launch

    return launch(x, norm, router)


def run(
    backend: ResolvedBackend,
    stream: Tensor,
    x: Tensor,
    norm: Norm,
    experts: Experts,
    choice: Choice,
) -> Tensor:
    """Return `stream` plus each chosen expert's SwiGLU MLP of the normed `x`, times its weight."""
    if backend == "torch":
        return _reference(stream, rms_norm(x, *norm), experts, choice)
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.experts(stream, x, norm, experts, choice)
    from mtp_kernels.triton_ops.experts import launch

    return launch(stream, x, norm, experts, choice)


def _choose(logits: Tensor, router: Router) -> Choice:
    scores = logits.sigmoid() if router.is_sigmoid else logits.softmax(-1)
    ranked = scores if router.correction is None else scores + router.correction
    if router.top_groups < router.groups:
        by_group = ranked.unflatten(-1, (router.groups, -1))
        losers = _ranking(by_group.topk(2).values.sum(-1))[..., router.top_groups :, None]
        losers = losers.expand(*losers.shape[:-1], by_group.shape[-1])
        ranked = by_group.scatter(-2, losers, -torch.inf).flatten(-2)
    experts = _ranking(ranked)[..., : router.top_k]
    weights = scores.gather(-1, experts)
    if router.least_sum is not None:
        weights = weights / weights.sum(-1, keepdim=True).clamp_min(router.least_sum)
    return Choice(experts, weights * router.scale)


def _ranking(scores: Tensor) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices


def _reference(stream: Tensor, x: Tensor, experts: Experts, choice: Choice) -> Tensor:
    results = x.new_zeros(*choice.experts.shape, stream.shape[-1])
    for expert in choice.experts.unique().tolist():
        places = (choice.experts == expert).nonzero(as_tuple=True)
        gate, up, down = (stack.of(expert) for stack in experts)
        rows = x[places[:-1]]
        results[places] = down.multiply(F.silu(gate.multiply(rows)) * up.multiply(rows))
    return (stream + (results * choice.weights[..., None]).sum(-2)).to(stream.dtype)
