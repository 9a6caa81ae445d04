"""The heads that come with this package."""

import os
from pathlib import Path

from torch import Tensor

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import read_json
from mtp.checkpoint.identity import compare, fingerprint, same_fingerprint
from mtp.checkpoint.reading import stored_fingerprint
from mtp.head.config import HeadConfig
from mtp.head.folder import CONFIG_FILE

SHIPPED_HEADS = Path(__file__).parent.parent / "pretrained"


def head_for_name(model: str | os.PathLike[str]) -> Path | None:
    """Return the folder of our head for a hub id, without using the network."""
    if not isinstance(model, str) or Path(model).expanduser().exists():
        return None
    return next((p for p, config in _heads() if config.base_model.lower() == model.lower()), None)


def head_for_checkpoint(checkpoint: Checkpoint) -> Path | None:
    """A model on this machine is known by its embeddings, whatever it is called."""
    if checkpoint.entry_file is None:
        return None
    for path, config in _heads():
        found = stored_fingerprint(checkpoint, checkpoint.listed, config)
        if found and same_fingerprint(config.base_fingerprint, found):
            return path
    return None


def head_for_embeddings(embeddings: Tensor) -> Path | None:
    for path, config in _heads():
        is_whole = fingerprint(embeddings, config.vocab_size)
        if is_whole and compare(config.base_fingerprint, embeddings, config.vocab_size) == "same":
            return path
    return None


def _heads() -> list[tuple[Path, HeadConfig]]:
    configs = sorted(SHIPPED_HEADS.glob(f"*/{CONFIG_FILE}"))
    return [(path.parent, HeadConfig.from_dict(read_json(path))) for path in configs]
