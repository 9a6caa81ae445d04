"""The RMSNorm of every operation's torch path."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """Return `rmsnorm(x) * gain` over the last axis, or `x` itself without a gain."""
    return x if gain is None else torch.rms_norm(x, gain.shape, gain.to(x.dtype), eps)
