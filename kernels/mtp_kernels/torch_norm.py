"""The RMSNorm of every operation's torch path."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """Return `rmsnorm(x) * gain` over the last axis, or `x` itself without a gain."""
    if gain is None:
        return x
    wide = torch.promote_types(x.dtype, gain.dtype)
    return torch.rms_norm(x.to(wide), gain.shape, gain.to(wide), eps).to(x.dtype)
