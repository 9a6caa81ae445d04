"""The first half of the MLP: RMSNorm, the gate and up projections, and SwiGLU."""

import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.backend import Backend, resolve_backend
from mtp_kernels.stacking import unstack
from mtp_kernels.torch_linear import linear
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import (
    check_activations,
    check_gain,
    check_matrix,
    check_parameter,
    check_scale,
    check_tensor,
)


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

    if up_weight is None:
        weight, up_weight = weight.chunk(2)
        bias, up_bias = unstack(bias, (width, width))
    gate_scale, up_scale = unstack(weight_scale, (width, width))

    tensors = (x, gain, weight, up_weight, gate_scale, up_scale, bias, up_bias)
    path = resolve_backend(backend, *tensors)
    if path == "torch":
        return _reference(*tensors, eps)
    if path == "cpu":
        from mtp_kernels.cpu_ops.swiglu import run

        return run(*tensors, eps)
    from mtp_kernels.triton_ops.swiglu import operation

    out: Tensor = operation(*tensors, eps)
    return out


def _reference(
    x: Tensor,
    gain: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_scale: Tensor | None,
    up_scale: Tensor | None,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    eps: float,
) -> Tensor:
    normed = rms_norm(x, gain, eps)
    gate = linear(normed, gate_weight, gate_scale, gate_bias)
    return F.silu(gate) * linear(normed, up_weight, up_scale, up_bias)
