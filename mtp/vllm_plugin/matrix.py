"""One rank's part of a head's matrix, as the fused operations take it."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from mtp.vllm_plugin.options import backend_of
from mtp_kernels import (
    linear_residual,
    norm_argmax,
    norm_concat_linear,
    norm_linear,
    norm_swiglu,
    quantize_rows,
)
from mtp_kernels.backend import Path


def fixed(tensor: Tensor) -> nn.Parameter:
    """Return a parameter, since those are what vLLM can keep while an engine sleeps."""
    return nn.Parameter(tensor, requires_grad=False)


class Matrix(nn.Module):
    """Not one of vLLM's own layers, whose weights it may repack."""

    def __init__(self, weight: Tensor, scale: Tensor | None, bias: Tensor | None, backend: Path):
        super().__init__()
        self.weight, self.backend = fixed(weight), backend
        self.scale, self.bias = (None if t is None else fixed(t) for t in (scale, bias))

    def forward(self, x: Tensor, gain: Tensor | None = None, eps: float = 0.0) -> Tensor:
        return norm_linear(
            x, gain, self.weight, eps, bias=self.bias, weight_scale=self.scale, backend=self.backend
        )[1]

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return linear_residual(
            x, self.weight, residual, weight_scale=self.scale, backend=self.backend
        )

    def swiglu(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return norm_swiglu(x, gain, self.weight, eps, weight_scale=self.scale, backend=self.backend)

    def join(self, embeds: Tensor, hidden: Tensor, gains: Tensor, eps: float) -> Tensor:
        """`gains` [2, H] are the embedding's and the state's."""
        arguments = embeds, hidden, gains[0], gains[1], self.weight, eps, None, self.backend
        return norm_concat_linear(*arguments, weight_scale=self.scale)

    def best(
        self, x: Tensor, token_ids: Tensor, scale: float, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        """Return the tokens of the best rows, and their probabilities."""
        return norm_argmax(
            x,
            None,
            self.weight,
            0.0,
            token_ids=token_ids,
            weight_scale=self.scale,
            logit_scale=scale,
            logit_cap=cap,
            backend=self.backend,
        )[1:]


class Storage:
    """Where a head's tensors go, and in what form."""

    def __init__(self, vllm_config: VllmConfig, wants_int8: bool) -> None:
        self.backend = backend_of(vllm_config)
        device, dtype = vllm_config.device_config.device, vllm_config.model_config.dtype
        self.like = torch.empty(0, device=device, dtype=dtype)
        # Our torch path converts an int8 matrix at every call, which is slower than none.
        self.is_int8 = wants_int8 and self.backend != "torch"

    def put(self, tensor: Tensor) -> Tensor:
        return fixed(tensor.to(self.like, copy=True, memory_format=torch.contiguous_format))

    def matrix(
        self, weight: Tensor, bias: Tensor | None = None, columns: slice = slice(None)
    ) -> Matrix:
        bias = None if bias is None else self.put(bias)
        if not self.is_int8:
            return Matrix(self.put(weight[:, columns]), None, bias, self.backend)
        values, scale = quantize_rows(weight.to(self.like.device))
        return Matrix(values[:, columns].contiguous(), scale, bias, self.backend)
