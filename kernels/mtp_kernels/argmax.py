"""One draft: `norm_topk` for the best token alone."""

from torch import Tensor

from mtp_kernels.backend import Backend
from mtp_kernels.topk import norm_topk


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
    """Return the normed input [..., H], the best token [...] and its fp32 probability [...]."""
    normed, tokens, probabilities = norm_topk(
        x,
        gain,
        weight,
        eps,
        1,
        token_ids=token_ids,
        weight_scale=weight_scale,
        logit_scale=logit_scale,
        logit_cap=logit_cap,
        backend=backend,
    )
    return normed, tokens[..., 0], probabilities[..., 0]
