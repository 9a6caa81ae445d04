"""What the device at hand is fast at, and how much it has room for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 where instructions multiply it. Emulated, it is ten times slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        has_bf16 = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    return torch.bfloat16 if has_bf16 else torch.float32


@contextmanager
def products_in(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Multiply matrices in `dtype`, and keep the residual stream and the logits in fp32."""
    if dtype == torch.float32:
        yield
        return
    with torch.autocast(device.type, dtype), _WideResults():
        yield


class _WideResults(TorchFunctionMode):
    """Under autocast alone, a draft's output would be too narrow to be the next one's input."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.float() if func is F.linear else result


def free_bytes(device: torch.device, processes: int) -> int:
    """Return the memory that is left to each of this machine's `processes`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil  # Here, so that the GPU benchmarks run on a machine without it.

    return int(psutil.virtual_memory().available) // processes
