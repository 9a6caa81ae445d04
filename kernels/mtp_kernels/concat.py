"""The head's input: two RMSNorms, a concatenation and a projection."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtp_kernels.backend import Backend, ResolvedBackend, resolve_backend
from mtp_kernels.settings import Norm
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import (
    check_activations,
    check_gain,
    check_tensor,
    check_weight,
)
from mtp_kernels.weight import Weight


def norm_concat_linear(
    embeds: Tensor,
    hidden: Tensor,
    embed_gain: Tensor,
    hidden_gain: Tensor,
    weight: Tensor,
    eps: float,
    positions: Tensor | None = None,
    backend: Backend = "auto",
    *,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """Return `concat(rmsnorm(embeds) * embed_gain, rmsnorm(hidden) * hidden_gain) @ weight.T`.

    `embeds`, `hidden` and the result are [..., H], the gains [H] and `weight` [H, 2H].
    Where `positions` [...] is 0, that row's embedding counts as zero.
    """
    check_activations("embeds", embeds)
    size = embeds.shape[-1]
    check_tensor("hidden", hidden, embeds.shape, embeds)
    check_gain("embed_gain", embed_gain, size, embeds)
    check_gain("hidden_gain", hidden_gain, size, embeds)
    if weight.shape != (size, 2 * size):
        raise ValueError(f"weight must have shape {[size, 2 * size]}, got {list(weight.shape)}")
    check_weight(weight, weight_scale, 2 * size, embeds)
    check_tensor("positions", positions, embeds.shape[:-1], embeds, (torch.int64, torch.int32))

    tensors = (embeds, hidden, embed_gain, hidden_gain, weight, weight_scale, positions)
    backend, norms = (
        resolve_backend(backend, *tensors),
        (Norm(embed_gain, eps), Norm(hidden_gain, eps)),
    )
    return run(backend, embeds, hidden, norms, Weight(weight, weight_scale), positions)


def run(
    backend: ResolvedBackend,
    embeds: Tensor,
    hidden: Tensor,
    norms: Sequence[Norm],
    weight: Weight,
    positions: Tensor | None,
) -> Tensor:
    if backend == "triton":
        from mtp_kernels.triton_ops.concat import operation

        gains, eps = (norm.gain for norm in norms), norms[0].eps
        out: Tensor = operation(embeds, hidden, *gains, *weight.tensors[:2], positions, eps)
        return out
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.concat(embeds, hidden, norms, weight, positions)
    embeds, hidden = rms_norm(embeds, *norms[0]), rms_norm(hidden, *norms[1])
    if positions is not None:
        embeds = embeds.masked_fill((positions == 0).unsqueeze(-1), 0)
    return weight.multiply(torch.cat((embeds, hidden), dim=-1))
