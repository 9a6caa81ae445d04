"""Peak memory: torch's allocations on a GPU, and otherwise the process's resident set (Linux)."""

import ctypes
from pathlib import Path

import torch

from bench.loading import resident


def reset_peak(device):
    """Forget earlier peaks, and return the bytes in use now."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        # Freed memory that glibc keeps would be used again unseen, and hide what a call takes.
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes(device)


def peak_bytes(device):
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else resident("VmHWM")
