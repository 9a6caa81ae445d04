"""Where a model's weights go: to one device, or over several and the disk."""

import atexit
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from mtp.model.failures import require

DeviceMap = str | dict[str, int | str]

_POLICIES = ("auto", "balanced", "balanced_low_0", "sequential")
_EXAMPLE = '{"model.layers.0": 0, "model.layers.1": "cpu", "lm_head": "disk", ...}'


def chosen_device(name: torch.device | str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"this torch can't use device {str(name)!r}; try --device cpu") from error
    return device


def device_map_options(given: DeviceMap) -> dict[str, Any]:
    """Return the arguments for `from_pretrained`. A string is a policy, JSON, or a file of that."""
    require("--device-map", "accelerate", "accelerate")
    places = _read_map(given) if isinstance(given, str) and given not in _POLICIES else given
    # Weights that can't be read from the checkpoint as they are get a copy there.
    folder = tempfile.mkdtemp(prefix="mtp-offload-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return {"device_map": places, "offload_folder": folder}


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
