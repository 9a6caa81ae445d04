"""Choosing among the Triton kernels, the CPU kernels and the torch path."""

import os
import sys
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mtp_kernels.compact import stored
from mtp_kernels.formats import Format
from mtp_kernels.quantized import QuantizedTensor

Backend = Literal["auto", "triton", "cpu", "torch"]
ResolvedBackend = Literal["triton", "cpu", "torch"]

_HAS_TRITON = find_spec("triton") is not None
_HAS_NUMBA = find_spec("numba") is not None


def needs_grad(*tensors: Tensor | None) -> bool:
    """Say whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def resolve_backend(backend: Backend, *tensors: Tensor | None) -> ResolvedBackend:
    """Name the back end that serves these tensors; the activations come first, `None` is skipped.

    "auto" means the device's kernels wherever they can run, and torch otherwise. "triton" and
    "cpu" raise a ValueError where they cannot. The CPU kernels are compiled when first chosen.
    """
    if backend == "torch":
        return "torch"
    if backend not in ("auto", "triton", "cpu"):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {backend!r}")
    given = [t for t in tensors if t is not None]
    if backend == "auto":
        if not given or not (given[0].is_cpu or given[0].is_cuda):
            return "torch"
        own: ResolvedBackend = "cpu" if given[0].is_cpu else "triton"
        if obstacle(own, given):
            return "torch"
        # A trace can launch nothing, and compiling it for a GPU takes Triton anyway.
        is_tried = own == "triton" and not torch.compiler.is_compiling()
        return "torch" if is_tried and gpu_failure(given) else own
    if cause := obstacle(backend, given):
        raise ValueError(f"backend={backend!r} {cause}, or use backend='auto'")
    return backend


def obstacle(backend: ResolvedBackend, tensors: list[Tensor]) -> str | None:
    """Say why a back end's kernels cannot serve these tensors and what to do, or return None."""
    if needs_grad(*tensors):
        return "has no gradients, and an input requires them: call it under torch.no_grad()"
    if any(t.dtype == torch.float64 for t in tensors):
        return "does not take float64: cast to float32, float16 or bfloat16"
    return _cpu_obstacle(tensors) if backend == "cpu" else _triton_obstacle(tensors)


def _triton_obstacle(tensors: list[Tensor]) -> str | None:
    if not _HAS_TRITON:
        return "needs the triton package: install it"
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


def gpu_failure(tensors: list[Tensor]) -> str | None:
    """Say why Triton can't be relied on with these tensors' GPU, or with one of their formats."""
    device = tensors[0].device
    kinds = {(t.format, t.dtype) for t in tensors if isinstance(t, QuantizedTensor)}
    causes = (_format_failure(*kind, device) for kind in kinds)
    return triton_failure(device) or next(filter(None, causes), None)


@cache
def _format_failure(format: Format, dtype: torch.dtype, device: torch.device) -> str | None:
    from mtp_kernels.triton_ops.unpacking_check import unpacking_error

    try:
        cause = unpacking_error(format, dtype, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton and the driver each raise their own.
        cause = _first_line(error)
    if cause:
        _warn_of_formats(device)
    return cause and f"with {format} weights, {cause}"


@cache
def _warn_of_formats(device: torch.device) -> None:
    warnings.warn(
        f"The Triton kernels for quantised weights fail their check on {device}, so torch's much "
        "slower operations are used. Load the model unquantised, or try another release of Triton.",
        stacklevel=1,
    )


@cache
def triton_failure(device: torch.device) -> str | None:
    """Say why an installed Triton can't be relied on with this GPU, and warn of it once."""
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip is None and major < 8:
        cause = f"it needs a card of sm80 or later, and this one is sm{major}{minor}"
    else:
        try:
            from mtp_kernels.triton_ops.runtime import launch_nothing

            launch_nothing(device)
            return None
        except Exception as error:  # Triton, the C compiler and the driver each raise their own.
            cause = f"{_first_line(error)}; it needs a C compiler and Python's headers"
    warnings.warn(
        f"Triton can't run on {device} ({cause}), so torch's slower operations are used.",
        stacklevel=1,
    )
    return cause


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _is_interpreted() -> bool:
    from mtp_kernels.triton_ops.runtime import INTERPRETED

    return INTERPRETED


def _cpu_obstacle(tensors: list[Tensor]) -> str | None:
    if not _HAS_NUMBA:
        return "needs the numba package: install it"
    # vLLM 0.32's CPU engine can't start after Numba, unless vLLM has taken our plugin's platform.
    is_engine_here = os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0"
    is_harmless = "numba" in sys.modules or "mtp.vllm_plugin.platform" in sys.modules
    if is_engine_here and "vllm" in sys.modules and not is_harmless:
        return "would keep vLLM's CPU engine from starting in this process: use another process"
    # The kernels read memory by address, which torch can neither trace nor transform.
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return "can't be traced or transformed: call it eagerly"
    for tensor in tensors:
        if not tensor.is_cpu or type(stored(tensor)) not in (Tensor, torch.nn.Parameter):
            return (
                f"needs plain tensors on a CPU, got a {type(tensor).__name__} on {tensor.device}: "
                "move it there"
            )
    return _cpu_build_failure()


@cache
def _cpu_build_failure() -> str | None:
    try:
        from mtp_kernels.cpu_ops.program import runtime

        runtime()
    except Exception as error:  # Numba, LLVM and the loader each raise their own.
        cause = _first_line(error)
        warnings.warn(
            f"The CPU kernels failed to build ({cause}), so torch's slower operations are used. "
            "Try reinstalling numba.",
            stacklevel=1,
        )
        return f"failed to build ({cause}): reinstall numba"
    return None
