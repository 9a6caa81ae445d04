"""The draft itself: the final RMSNorm, the output matrix, and the most likely token."""

import math

import torch
from torch import Tensor

from mtp_kernels.backend import Backend, resolve_backend
from mtp_kernels.torch_linear import linear
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import check_activations, check_parameter, check_tensor, check_weight


def norm_argmax(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    token_ids: Tensor | None = None,
    weight_scale: Tensor | None = None,
    logit_scale: float = 1.0,
    logit_cap: float | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normed input [..., H], the best token [...] and its fp32 probability [...].

    `normed` is `rmsnorm(x) * gain`, or `x` without a gain. The logits are
    `z = logit_scale * normed @ weight.T`, or `logit_cap * tanh(z / logit_cap)` with a cap.
    The token is the best row of `weight` [V, H], the lowest in a tie, looked up in `token_ids`
    [V] if that is given. If any `z` is not finite, the token is still valid and the probability
    is NaN.
    """
    check_activations("x", x)
    check_parameter("gain", gain, x.shape[-1:], x)
    vocabulary = check_weight(weight, weight_scale, x.shape[-1], x)
    check_tensor("token_ids", token_ids, (vocabulary,), x, (torch.int64,))
    if logit_cap is not None and not 0 < logit_cap < math.inf:
        raise ValueError(f"logit_cap must be positive and finite, or None, got {logit_cap}")

    tensors = (x, gain, weight, weight_scale, token_ids)
    path = resolve_backend(backend, *tensors)
    if path == "torch":
        return _reference(*tensors, eps, logit_scale, logit_cap)
    if path == "cpu":
        from mtp_kernels.cpu_ops.argmax import run

        return run(*tensors, eps, logit_scale, logit_cap)
    from mtp_kernels.triton_ops.argmax import operation

    out: tuple[Tensor, Tensor, Tensor] = operation(*tensors, eps, logit_scale, logit_cap)
    return out


def _reference(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    token_ids: Tensor | None,
    eps: float,
    logit_scale: float,
    logit_cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    normed = rms_norm(x, gain, eps)
    logits = linear(normed, weight, weight_scale).float()
    if logit_scale != 1:
        logits = logits * logit_scale
    finite = logits.sum(-1).isfinite()
    if logit_cap is not None:
        logits = logit_cap * torch.tanh(logits / logit_cap)
    best, row = logits.max(-1)
    probability = (logits - best.unsqueeze(-1)).exp_().sum(-1).reciprocal()
    token = row if token_ids is None else token_ids.take(row)
    return normed, token, probability.where(finite, math.nan)
