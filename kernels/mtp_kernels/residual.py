"""A projection added to the residual stream: the attention's output, and the MLP's."""

from torch import Tensor

from mtp_kernels.backend import Backend, ResolvedBackend, resolve_backend
from mtp_kernels.validation import check_activations, check_parameter, check_tensor, check_weight
from mtp_kernels.weight import Weight


def linear_residual(
    x: Tensor,
    weight: Tensor,
    residual: Tensor,
    *,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Return `residual + x @ weight.T + bias` as a new tensor.

    `x` is [..., in], `weight` [out, in], `bias` [out], and `residual` and the result [..., out].
    """
    check_activations("x", x)
    outputs = check_weight(weight, weight_scale, x.shape[-1], x)
    check_tensor("residual", residual, (*x.shape[:-1], outputs), x)
    check_parameter("bias", bias, (outputs,), x)

    backend = resolve_backend(backend, x, weight, weight_scale, bias, residual)
    return run(backend, residual, x, Weight(weight, weight_scale, bias))


def run(backend: ResolvedBackend, residual: Tensor, x: Tensor, weight: Weight) -> Tensor:
    if backend == "torch":
        return residual + weight.multiply(x)
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.add(residual, x, weight)
    from mtp_kernels.triton_ops.residual import operation

    out: Tensor = operation(x, *weight.tensors, residual)
    return out
