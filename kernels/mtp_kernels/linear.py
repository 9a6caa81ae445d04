"""A base's last step: the final RMSNorm and the output matrix."""

from torch import Tensor

from mtp_kernels.backend import Backend, resolve_backend
from mtp_kernels.torch_linear import linear
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import check_activations, check_gain, check_parameter, check_weight


def norm_linear(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Return `normed` [..., H] and `normed @ weight.T + bias` [..., out], both in `x`'s dtype.

    `normed` is `rmsnorm(x) * gain`. Without a gain it is `x` itself or a copy.
    """
    check_activations("x", x)
    check_gain("gain", gain, x.shape[-1], x)
    outputs = check_weight(weight, weight_scale, x.shape[-1], x)
    check_parameter("bias", bias, (outputs,), x)

    tensors = (x, gain, weight, weight_scale, bias)
    path = resolve_backend(backend, *tensors)
    if path == "torch":
        return _reference(*tensors, eps)
    if path == "cpu":
        from mtp_kernels.cpu_ops.linear import run

        return run(*tensors, eps)
    from mtp_kernels.triton_ops.linear import operation

    out: tuple[Tensor, Tensor] = operation(*tensors, eps)
    return out


def _reference(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    normed = rms_norm(x, gain, eps)
    return normed, linear(normed, weight, weight_scale, bias)
