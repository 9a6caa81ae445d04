"""A base's last step: the final RMSNorm and the output matrix."""

from torch import Tensor

from mtp_kernels.backend import Backend, ResolvedBackend, resolve_backend
from mtp_kernels.settings import Norm
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import check_activations, check_gain, check_parameter, check_weight
from mtp_kernels.weight import Weight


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

    backend = resolve_backend(backend, x, gain, weight, weight_scale, bias)
    return run(backend, x, Norm(gain, eps), Weight(weight, weight_scale, bias))


def run(backend: ResolvedBackend, x: Tensor, norm: Norm, weight: Weight) -> tuple[Tensor, Tensor]:
    if backend == "torch":
        normed = rms_norm(x, *norm)
        return normed, weight.multiply(normed)
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.linear(x, norm, weight)
    from mtp_kernels.triton_ops.linear import operation

    out: tuple[Tensor, Tensor] = operation(x, norm.gain, *weight.tensors, norm.eps)
    return out
