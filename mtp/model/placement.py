"""Where a model's weights go: to one device, or over several and the disk."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from mtp.model.failures import require

DeviceMap = str | dict[str, int | str]

_POLICIES = ("auto", "balanced", "balanced_low_0", "sequential")
_USABLE = 0.9  # of a device's free memory, as transformers allows when it has one
_EXAMPLE = '{"model.layers.0": 0, "model.layers.1": "cpu", "lm_head": "disk", ...}'


def chosen_device(name: torch.device | str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"this torch can't use device {str(name)!r}; try --device cpu") from error
    return device


def move_model(model: PreTrainedModel, device: torch.device) -> None:
    """transformers picks kernels from the hub for where a model is loaded, so it picks again."""
    has_moved = model.device.type != device.type
    nn.Module.to(model, device)
    if has_moved and model.use_kernels:
        model.set_use_kernels(True)


def device_map_options(given: DeviceMap, skeleton: Callable[[], PreTrainedModel]) -> dict[str, Any]:
    """Return the arguments for `from_pretrained`. A string is a policy, JSON, or a file of that."""
    require("--device-map", "accelerate", "accelerate")
    places = _read_map(given) if isinstance(given, str) and given not in _POLICIES else given
    # Weights that can't be read from the checkpoint as they are get a copy there.
    folder = tempfile.mkdtemp(prefix="mtp-offload-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    limits = _memory_limits(skeleton) if isinstance(places, str) else None
    return {"device_map": places, "offload_folder": folder, "max_memory": limits}


def _memory_limits(skeleton: Callable[[], PreTrainedModel]) -> dict[int | str, int] | None:
    """Leave room for a head. It goes where the output layer runs: on the first or the last GPU."""
    from accelerate.utils import get_max_memory

    free = get_max_memory()
    if not (gpus := [device for device in free if isinstance(device, int)]):
        return None
    limits = {device: int(_USABLE * size) for device, size in free.items()}
    head = _head_bytes(skeleton())
    for gpu in {gpus[0], gpus[-1]}:
        limits[gpu] = max(limits[gpu] - head, 0)
    return limits


def _head_bytes(model: PreTrainedModel) -> int:
    """A head is a layer like the model's, and may need copies of its embeddings and lm_head."""
    layers = [one for held in model.modules() if isinstance(held, nn.ModuleList) for one in held]
    largest = max((sum(p.nbytes for p in layer.parameters()) for layer in layers), default=0)
    return largest + 2 * sum(p.nbytes for p in model.get_input_embeddings().parameters())


def _read_map(text: str) -> dict[str, int | str]:
    try:
        is_inline = text.lstrip().startswith("{")
        places = json.loads(text if is_inline else Path(text).expanduser().read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise ValueError(
            f"--device-map takes one of {', '.join(_POLICIES)}, or JSON or a file of it; "
            f"{text!r} is none of these ({error})"
        ) from error
    if not (
        isinstance(places, dict) and {*map(type, places.values())} in ({int}, {str}, {int, str})
    ):
        raise ValueError(f"--device-map must give each module a device, as in {_EXAMPLE}")
    return places
