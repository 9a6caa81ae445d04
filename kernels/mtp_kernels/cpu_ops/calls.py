"""One operation on tensors of any dtype and layout: recorded, run once, and converted back."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.cpu_ops.processor import LANES
from mtp_kernels.cpu_ops.recorder import Recorder
from mtp_kernels.delta import DeltaCache, DeltaRule
from mtp_kernels.experts import Choice, Experts, Router
from mtp_kernels.settings import AttentionMetadata, Caches, Norm, Ranking, Rotation, Scoring
from mtp_kernels.weight import Weight


def linear(x: Tensor, norm: Norm, weight: Weight) -> tuple[Tensor, Tensor]:
    ops = _recorder(x)
    normed, product = _run(ops, x, *ops.linear(_rows(x), norm, weight))
    return normed, product


def add(residual: Tensor, x: Tensor, weight: Weight) -> Tensor:
    ops = _recorder(x)
    return _run(ops, x, ops.add(_rows(residual), _rows(x), weight))[0]


def gate(x: Tensor, norm: Norm, weight: Weight, values: Tensor) -> Tensor:
    ops = _recorder(x)
    return _run(ops, x, ops.gate(_rows(x), norm, weight, _rows(values)))[0]


def swiglu(x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor:
    ops = _recorder(x)
    return _run(ops, x, ops.swiglu(_rows(x), norm, weights))[0]


def concat(
    embeds: Tensor, hidden: Tensor, norms: Sequence[Norm], weight: Weight, positions: Tensor | None
) -> Tensor:
    if positions is not None:
        embeds = embeds.masked_fill((positions == 0).unsqueeze(-1), 0)
    ops = _recorder(embeds)
    return _run(ops, embeds, ops.concat(_rows(embeds), _rows(hidden), norms, weight, False))[0]


def topk(
    x: Tensor, norm: Norm, weight: Weight, ranking: Ranking, noise: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    ops, shape = _recorder(x), (*x.shape[:-1], ranking.k)
    noise = None if noise is None else _rows(noise)
    normed, tokens, probabilities = ops.topk(_rows(x), norm, weight, ranking, noise)
    return _run(ops, x, normed)[0], tokens.view(shape), probabilities.view(shape)


def qkv(
    x: Tensor,
    norm: Norm,
    weights: Sequence[Weight],
    rotation: Rotation,
    caches: Caches,
    metadata: AttentionMetadata,
) -> Tensor:
    (batch, count), (_, kv_heads, capacity, head_dim) = x.shape[:2], caches[0].shape
    ops, slots, written = _recorder(x), metadata.slots, caches
    if x.dtype != torch.float32:  # The kernel writes fp32, which torch then rounds into the slots.
        keys, values = x.new_empty(2, batch, kv_heads, max(count, 1), head_dim, dtype=torch.float32)
        metadata = metadata._replace(slots=torch.arange(count, device=x.device))
        written = keys, values
    ops.tokens.place(metadata)
    (q,) = _run(ops, x, ops.qkv(_rows(x), norm, weights, rotation, written))
    if written is not caches:
        sequence, token = ((slots >= 0) & (slots < capacity)).nonzero(as_tuple=True)
        for cache, new in zip(caches, written, strict=True):
            cache[sequence, :, slots[sequence, token]] = new[sequence, :, token].to(x.dtype)
    torch.autograd.graph.increment_version(list(caches))
    return q.unflatten(2, (q.shape[2] // head_dim, head_dim))


def attention(q: Tensor, caches: Caches, scoring: Scoring, metadata: AttentionMetadata) -> Tensor:
    def readable(cache: Tensor) -> Tensor:
        cache, size = cache.float() if cache.dtype == torch.bfloat16 else cache, cache.shape[3]
        if cache.stride(3) == 1 and cache.stride(2) >= size >= LANES:
            return cache
        padded = F.pad(cache, (0, max(LANES - size, 0)))
        return padded.clone(memory_format=torch.contiguous_format)[..., :size]

    x = q.flatten(2)
    ops = _recorder(x)
    ops.tokens.place(metadata)
    return _run(
        ops, x, ops.attention(_rows(x), (readable(caches[0]), readable(caches[1])), scoring)
    )[0]


def route(x: Tensor, norm: Norm, router: Router) -> Choice:
    ops = _recorder(x)
    choice = ops.route(_rows(x), norm, router)
    ops.run()
    return Choice(*(rows.view(*x.shape[:-1], router.top_k) for rows in choice))


def experts(stream: Tensor, x: Tensor, norm: Norm, weights: Experts, choice: Choice) -> Tensor:
    ops, shares = _recorder(x), _rows(choice.weights)
    choice = Choice(choice.experts.reshape(shares.shape).long().contiguous(), shares)
    return _run(ops, x, ops.experts(_rows(stream), _rows(x), norm, weights, choice))[0]


def delta(x: Tensor, rule: DeltaRule, cache: DeltaCache, metadata: AttentionMetadata) -> Tensor:
    ops, written = _recorder(x), DeltaCache(*(part.float().contiguous() for part in cache))
    ops.tokens.place(metadata)
    (out,) = _run(ops, x, ops.delta(_rows(x), rule, written).zero_())
    for part, new in zip(cache, written, strict=True):
        part.copy_(new)
    return out


def _recorder(x: Tensor) -> Recorder:
    return Recorder(x.shape[:-1].numel())


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).float().contiguous()


def _run(ops: Recorder, like: Tensor, *results: Tensor) -> list[Tensor]:
    ops.run()
    return [rows.view(*like.shape[:-1], rows.shape[1]).to(like.dtype) for rows in results]
