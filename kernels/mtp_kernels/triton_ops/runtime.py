"""Where kernels run: on which GPU, or in Triton's interpreter."""

from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

# Triton settles this for each kernel as it is defined, so a later change would not count.
INTERPRETED: bool = triton.knobs.runtime.interpret

# For every launch. Triton 3.10 stops fusing multiplies and adds unless it is asked.
COMPILER_OPTIONS = {"enable_fp_fusion": True}


def register_option(registers: int | None) -> dict[str, int]:
    """Return the launch option that sets a thread's registers, where the compiler has one."""
    if registers is None or INTERPRETED:
        return {}
    is_nvidia = triton.runtime.driver.active.get_current_target().backend == "cuda"
    return {"maxnreg": registers} if is_nvidia else {}


@triton.jit
def empty_kernel(unused):
    pass


def launch_nothing(device: torch.device) -> None:
    """Go through all that a first launch needs, of which the C compiler is most often absent."""
    with torch.cuda.device(device):
        empty_kernel[(1,)](0)


@triton.jit
def bf16_probe_kernel(out_ptr):
    """Store 16 * 1.5 * 1.5, by way of a rounding and a product in bf16."""
    tile = tl.full((16, 16), 1.499, tl.float32).to(tl.bfloat16)
    tl.store(out_ptr, tl.max(tl.dot(tile, tile)))


def _interpreter_handles_bf16() -> bool:
    out = torch.empty((), dtype=torch.float32, device="cpu")
    bf16_probe_kernel[(1,)](out)
    return out.item() == 36


def launching_on(x: Tensor) -> AbstractContextManager[object]:
    """Return the context for launches on `x`: Triton uses the current GPU, not the tensor's."""
    if INTERPRETED and x.dtype == torch.bfloat16 and not _interpreter_handles_bf16():
        raise ValueError(
            "Triton's interpreter computes bfloat16 wrongly: use float32 or float16 with "
            "TRITON_INTERPRET=1, or backend='torch'"
        )
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()
