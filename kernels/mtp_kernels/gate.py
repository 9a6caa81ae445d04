"""Gated attention's last step: a sigmoid of the block's normed input scales attention's result."""

from torch import Tensor

from mtp_kernels.backend import Backend, ResolvedBackend, resolve_backend
from mtp_kernels.settings import Norm
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import (
    check_activations,
    check_gain,
    check_parameter,
    check_tensor,
    check_weight,
)
from mtp_kernels.weight import Weight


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

    backend = resolve_backend(backend, x, gain, weight, weight_scale, bias, values)
    return run(backend, x, Norm(gain, eps), Weight(weight, weight_scale, bias), values)


def run(backend: ResolvedBackend, x: Tensor, norm: Norm, weight: Weight, values: Tensor) -> Tensor:
    if backend == "torch":
        return values * weight.multiply(rms_norm(x, *norm)).sigmoid()
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.gate(x, norm, weight, values)
    from mtp_kernels.triton_ops.gate import operation

    out: Tensor = operation(x, norm.gain, *weight.tensors, values, norm.eps)
    return out
