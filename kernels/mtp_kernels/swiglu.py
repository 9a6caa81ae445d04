"""The first half of the MLP: RMSNorm, the gate and up projections, and SwiGLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.backend import Backend, resolve_backend
from mtp_kernels.torch_linear import linear
from mtp_kernels.validation import check_activations, check_tensor, check_weight


def norm_swiglu(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    eps: float,
    *,
    weight_scale: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return `silu(gate) * up` [..., I], where `gate, up = (rmsnorm(x) * gain) @ weight.T`.

    `x` is [..., H], `gain` [H], and `weight` [2I, H] with the gate's rows first.
    """
    check_activations("x", x)
    check_tensor("gain", gain, x.shape[-1:], x)
    outputs = check_weight(weight, weight_scale, x.shape[-1], x)
    if outputs % 2:
        raise ValueError(f"weight must stack as many gate rows as up rows, got {outputs} in all")

    tensors = (x, gain, weight, weight_scale)
    if resolve_backend(backend, *tensors) == "torch":
        return _reference(*tensors, eps)
    from mtp_kernels.triton_ops.swiglu import operation

    out: Tensor = operation(*tensors, eps)
    return out


def _reference(
    x: Tensor, gain: Tensor, weight: Tensor, weight_scale: Tensor | None, eps: float
) -> Tensor:
    gate, up = linear(torch.rms_norm(x, gain.shape, gain, eps), weight, weight_scale).chunk(2, -1)
    return F.silu(gate) * up
