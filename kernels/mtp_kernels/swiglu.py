"""The first half of the MLP: RMSNorm, the gate and up projections, and SwiGLU."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.backend import Backend, ResolvedBackend, resolve_backend
from mtp_kernels.settings import Norm
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import (
    check_activations,
    check_gain,
    check_matrix,
    check_parameter,
    check_scale,
    check_tensor,
)
from mtp_kernels.weight import Weight, by_kind, weights_of


def norm_swiglu(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    eps: float,
    *,
    up_weight: Tensor | None = None,
    bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return `silu(gate) * up` [..., I], where `gate, up = (rmsnorm(x) * gain) @ weight.T + bias`.

    `x` is [..., H], `gain` [H], `weight` [2I, H] and `bias` [2I], with the gate's rows first.
    With `up_weight` [I, H], `weight` and `bias` are the gate's alone, and either bias may be left
    out. `weight_scale` is always [2I].
    """
    check_activations("x", x)
    check_gain("gain", gain, x.shape[-1], x)
    width = check_matrix(weight, x.shape[-1], x)
    check_parameter("bias", bias, (width,), x)
    if up_weight is not None:
        check_tensor("up_weight", up_weight, weight.shape, weight)
        check_parameter("up_bias", up_bias, (width,), x)
    elif up_bias is not None:
        raise ValueError("up_bias must come with up_weight, got a stacked weight: stack the biases")
    elif width % 2:
        raise ValueError(f"weight must stack as many gate rows as up rows, got {width} in all")
    else:
        width //= 2
    check_scale(weight_scale, weight, 2 * width)

    backend = resolve_backend(backend, x, gain, weight, up_weight, weight_scale, bias, up_bias)
    weights = weights_of((weight, up_weight), (bias, up_bias), weight_scale, (width, width))
    return run(backend, x, Norm(gain, eps), weights)


def run(backend: ResolvedBackend, x: Tensor, norm: Norm, weights: Sequence[Weight]) -> Tensor:
    """`weights` are the gate's and the up projection's."""
    if backend == "torch":
        normed = rms_norm(x, *norm)
        return F.silu(weights[0].multiply(normed)) * weights[1].multiply(normed)
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.swiglu(x, norm, weights)
    from mtp_kernels.triton_ops.swiglu import operation

    out: Tensor = operation(x, norm.gain, *by_kind(weights), norm.eps)
    return out
