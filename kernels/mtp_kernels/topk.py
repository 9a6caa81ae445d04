"""The drafts themselves: the final RMSNorm, the output matrix, and the likeliest tokens."""

import math

import torch
from torch import Tensor

from mtp_kernels.backend import Backend, ResolvedBackend, resolve_backend
from mtp_kernels.settings import Norm, Ranking
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import (
    check_activations,
    check_gain,
    check_tensor,
    check_weight,
)
from mtp_kernels.weight import Weight

MAX_K = 8


def norm_topk(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    eps: float,
    k: int,
    *,
    token_ids: Tensor | None = None,
    weight_scale: Tensor | None = None,
    logit_scale: float = 1.0,
    logit_cap: float | None = None,
    temperature: float = 1.0,
    noise: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normed input [..., H], the best tokens [..., k] and their fp32 probabilities.

    `normed` is `rmsnorm(x) * gain`, or `x` without a gain. The logits are
    `z = logit_scale * normed @ weight.T`, or `logit_cap * tanh(z / logit_cap)` with a cap. The
    scores are `logits / temperature + noise`, where `noise` is fp32 [..., V] and may be an expanded
    view, and the probabilities are their softmax.

    The tokens are the best rows of `weight` [V, H], best first and the lowest first in a tie,
    looked up in `token_ids` [V] if that is given. If any `z` or noise is not finite, the tokens are
    still valid ids and the probabilities are NaN.
    """
    check_activations("x", x)
    check_gain("gain", gain, x.shape[-1], x)
    vocabulary = check_weight(weight, weight_scale, x.shape[-1], x)
    check_tensor("token_ids", token_ids, (vocabulary,), x, (torch.int64,))
    check_tensor("noise", noise, (*x.shape[:-1], vocabulary), x, (torch.float32,))
    if type(k) is not int or not 1 <= k <= min(vocabulary, MAX_K):
        raise ValueError(f"k must be an int from 1 to {min(vocabulary, MAX_K)}, got {k!r}")
    if logit_cap is not None and not 0 < logit_cap < math.inf:
        raise ValueError(f"logit_cap must be positive and finite, or None, got {logit_cap}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")

    backend = resolve_backend(backend, x, gain, weight, weight_scale, token_ids, noise)
    ranking = Ranking(k, logit_scale, logit_cap, temperature, token_ids)
    return run(backend, x, Norm(gain, eps), Weight(weight, weight_scale), ranking, noise)


def run(
    backend: ResolvedBackend,
    x: Tensor,
    norm: Norm,
    weight: Weight,
    ranking: Ranking,
    noise: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if backend == "torch":
        return _reference(rms_norm(x, *norm), weight, ranking, noise)
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.topk(x, norm, weight, ranking, noise)
    from mtp_kernels.triton_ops.topk import operation

    tensors = x, norm.gain, *weight.tensors[:2], ranking.token_ids, noise
    out: tuple[Tensor, Tensor, Tensor] = operation(*tensors, norm.eps, *ranking[:4])
    return out


def _reference(
    normed: Tensor, weight: Weight, ranking: Ranking, noise: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    k, logit_scale, logit_cap, temperature, token_ids = ranking
    scores = weight.multiply(normed).float()
    if logit_scale != 1:
        scores = scores * logit_scale
    finite = scores.sum(-1, keepdim=True).isfinite()
    if logit_cap is not None:
        scores = logit_cap * torch.tanh(scores / logit_cap)
    if temperature != 1:
        scores = scores / temperature
    if noise is not None:
        scores, finite = scores + noise, finite & noise.sum(-1, keepdim=True).isfinite()
    best, left = [scores.argmax(-1, keepdim=True)], scores
    while len(best) < k:  # `topk` would break ties in any order.
        left = left.scatter(-1, best[-1], -math.inf)
        best.append(left.argmax(-1, keepdim=True))
    rows = torch.cat(best, -1)
    probabilities = scores.softmax(-1).gather(-1, rows).where(finite, math.nan)
    return normed, rows if token_ids is None else token_ids[rows], probabilities
