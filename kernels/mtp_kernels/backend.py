"""Choosing between the Triton kernels and the torch path."""

from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["auto", "triton", "torch"]

_HAS_TRITON = find_spec("triton") is not None


def needs_grad(*tensors: Tensor | None) -> bool:
    """Say whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def resolve_backend(backend: Backend, *tensors: Tensor | None) -> Literal["triton", "torch"]:
    """Name the path that serves these tensors; the activations come first, `None` is skipped.

    "auto" means Triton on a GPU wherever it can run, and torch otherwise. "triton" raises a
    ValueError where it cannot run.
    """
    if backend == "torch":
        return "torch"
    if backend not in ("auto", "triton"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}")
    given = [t for t in tensors if t is not None]
    if backend == "auto":
        on_gpu = len(given) > 0 and all(t.is_cuda for t in given)
        return "triton" if on_gpu and _obstacle(given) is None else "torch"
    obstacle = _obstacle(given)
    if obstacle is not None:
        raise ValueError(f"backend='triton' {obstacle}, or use backend='auto'")
    return "triton"


def _obstacle(tensors: list[Tensor]) -> str | None:
    """Say why Triton cannot serve these tensors and what to do, or return None if it can."""
    if not _HAS_TRITON:
        return "needs the triton package: install it"
    if needs_grad(*tensors):
        return "has no gradients, and an input requires them: call it under torch.no_grad()"
    if any(t.dtype == torch.float64 for t in tensors):
        return "does not take float64: cast to float32, float16 or bfloat16"
    for tensor in tensors:
        if tensor.dtype in (torch.float16, torch.bfloat16) and tensors[0].dtype == torch.float32:
            return (
                "must have weights, gains and biases in the activations' dtype, got "
                f"{tensor.dtype} beside torch.float32: cast them"
            )
        if not tensor.is_cuda and not (tensor.is_cpu and _is_interpreted()):
            return (
                f"needs tensors on a GPU, got one on {tensor.device}: to check the kernels on a "
                "CPU, slowly, start Python with TRITON_INTERPRET=1"
            )
    return None


def _is_interpreted() -> bool:
    from mtp_kernels.triton_ops.runtime import INTERPRETED

    return INTERPRETED
