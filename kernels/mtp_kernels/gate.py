"""Gated attention's last step: a sigmoid of the block's normed input scales attention's result."""

from torch import Tensor

from mtp_kernels.backend import Backend, resolve_backend
from mtp_kernels.torch_linear import linear
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import (
    check_activations,
    check_gain,
    check_parameter,
    check_tensor,
    check_weight,
)


def norm_gate(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    eps: float,
    values: Tensor,
    *,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return `values * sigmoid((rmsnorm(x) * gain) @ weight.T + bias)` as a new tensor.

    `x` is [..., H], `weight` [out, H], `bias` [out], and `values` and the result [..., out].
    """
    check_activations("x", x)
    check_gain("gain", gain, x.shape[-1], x)
    outputs = check_weight(weight, weight_scale, x.shape[-1], x)
    check_tensor("values", values, (*x.shape[:-1], outputs), x)
    check_parameter("bias", bias, (outputs,), x)

    tensors = (x, gain, weight, weight_scale, bias, values)
    path = resolve_backend(backend, *tensors)
    if path == "torch":
        return _reference(*tensors, eps)
    if path == "cpu":
        from mtp_kernels.cpu_ops.gate import run

        return run(*tensors, eps)
    from mtp_kernels.triton_ops.gate import operation

    out: Tensor = operation(*tensors, eps)
    return out


def _reference(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    values: Tensor,
    eps: float,
) -> Tensor:
    return values * linear(rms_norm(x, gain, eps), weight, weight_scale, bias).sigmoid()
