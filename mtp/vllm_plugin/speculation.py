"""A ready `speculative_config`. Needs no vLLM."""

import os
from pathlib import Path
from typing import Any

from mtp.errors import CheckpointError


def speculative_config(
    model: str, head: str | os.PathLike[str] | None = None, num_draft_tokens: int = 3
) -> dict[str, Any]:
    """Return vLLM's `speculative_config` for a head folder, or for our head for `model`."""
    from mtp.checkpoint.files import Checkpoint
    from mtp.checkpoint.reading import read_config
    from mtp.checkpoint.settings import folder_config
    from mtp.checkpoint.shipped import shipped_head

    if type(num_draft_tokens) is not int or num_draft_tokens < 1:
        raise ValueError(f"num_draft_tokens must be 1 or more, got {num_draft_tokens!r}")
    head = head or shipped_head(model)
    if head is None:
        raise CheckpointError(
            f"fused-mtp ships no head for {model}. If its checkpoint holds one, run `mtp extract "
            f"{model} --out DIR`, and otherwise `mtp train {model} --out DIR`; then give DIR as "
            "the head"
        )
    read_config(head)
    path = Path(head).expanduser()
    if path.is_file() or folder_config(Checkpoint(head)) is None:
        raise CheckpointError(
            f"{head} is not a head folder, which is all that the vLLM plugin serves; make one "
            f"with `mtp extract {head} --out DIR`"
        )
    source = str(path.resolve()) if path.is_dir() else os.fspath(head)
    return {"method": "mtp", "model": source, "num_speculative_tokens": num_draft_tokens}
