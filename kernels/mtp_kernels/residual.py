"""A projection added to the residual stream: the attention's output, and the MLP's."""

from torch import Tensor

from mtp_kernels.backend import Backend, resolve_backend
from mtp_kernels.torch_linear import linear
from mtp_kernels.validation import check_activations, check_parameter, check_tensor, check_weight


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

    tensors = (x, weight, weight_scale, bias, residual)
    path = resolve_backend(backend, *tensors)
    if path == "torch":
        return _reference(*tensors)
    if path == "cpu":
        from mtp_kernels.cpu_ops.residual import run

        return run(*tensors)
    from mtp_kernels.triton_ops.residual import operation

    out: Tensor = operation(*tensors)
    return out


def _reference(
    x: Tensor, weight: Tensor, weight_scale: Tensor | None, bias: Tensor | None, residual: Tensor
) -> Tensor:
    return residual + linear(x, weight, weight_scale, bias)
