"""The layout of a head folder, and writing one. Its tensors have ERNIE's names."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from mtp.files import writing
from mtp.head.config import MODEL_TYPE, HeadConfig
from mtp.head.families.ernie import ERNIE
from mtp.head.names import Names

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
DRAFT_VOCAB_TENSOR = "model.mtp_draft_vocab"
BASE_GAIN = "base_gain"  # is in a head's `state_dict`, but comes from the loaded base


def stored_views(
    config: HeadConfig, state: Mapping[str, Tensor], names: Names = ERNIE.names, first: int = 0
) -> dict[str, Tensor]:
    """Map each stored tensor's name to its part of a head's `state_dict`, as a view."""
    return {
        name: tensor[index]
        for key, tensor in state.items()
        if key != BASE_GAIN
        for name, index in names.parts(config, key, tensor.shape, first)
    }


def write_folder(
    folder: Path, config: HeadConfig, state: Mapping[str, Tensor], draft_vocab: Tensor | None
) -> None:
    """Write a head into `folder`, replacing an earlier head but nothing else."""
    with writing(folder, "folder") as staged:
        has_files = any((folder / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE))
        if has_files and not _holds_head(folder):
            raise FileExistsError(
                f"{folder} holds a model that isn't a head, and saving would overwrite it; "
                "choose another folder"
            )
        write_files(staged, config, state, draft_vocab)


def write_files(
    staged: Path, config: HeadConfig, state: Mapping[str, Tensor], draft_vocab: Tensor | None
) -> None:
    """Fill a folder that `writing` gave."""
    tensors = {name: view.cpu().contiguous() for name, view in stored_views(config, state).items()}
    if draft_vocab is not None:
        tensors[DRAFT_VOCAB_TENSOR] = draft_vocab.int().cpu()
    save_file(tensors, staged / WEIGHTS_FILE, metadata={"format": "pt"})
    (staged / CONFIG_FILE).write_text(json.dumps(config.to_dict(), indent=2) + "\n")


def _holds_head(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / CONFIG_FILE).read_bytes())["model_type"] == MODEL_TYPE)
    except (OSError, ValueError, KeyError, TypeError):
        return False
