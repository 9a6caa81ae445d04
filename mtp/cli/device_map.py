"""`--device-map`: a base that is spread over devices, or partly offloaded."""

import atexit
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

_POLICIES = ("auto", "balanced", "balanced_low_0", "sequential")
_EXAMPLE = '{"model.layers.0": 0, "model.layers.1": "cpu", "lm_head": "disk", ...}'


def device_map_options(text: str) -> dict[str, Any]:
    """Return the arguments for `from_pretrained`. `text` is a policy, JSON, or a file of that."""
    # Weights that can't be read from the checkpoint as they are get a copy there.
    folder = tempfile.mkdtemp(prefix="mtp-offload-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return {"device_map": text if text in _POLICIES else _read_map(text), "offload_folder": folder}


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
