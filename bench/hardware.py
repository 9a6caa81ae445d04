"""What a figure was measured on."""

import platform
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch


def describe(device):
    if torch.device(device).type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
    return ", ".join([name, *filter(None, map(_release, ("torch", "triton", "transformers")))])


def _release(package):
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None
