"""The layout of a head folder, and writing one. Its tensors have ERNIE's names."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from mtp.head.config import MODEL_TYPE, HeadConfig

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
DRAFT_VOCAB_TENSOR = "model.mtp_draft_vocab"

_BLOCK = "model.mtp_block.{layer}."
# A head's parameter, and the stored tensors that are stacked to make it.
ERNIE_NAMES: Mapping[str, tuple[str, ...]] = {
    "embed_gain": ("model.mtp_emb_norm.{layer}.weight",),
    "hidden_gain": ("model.mtp_hidden_norm.{layer}.weight",),
    "projection": ("model.mtp_linear_proj.{layer}.weight",),
    "attention_gain": (_BLOCK + "input_layernorm.weight",),
    "qkv": tuple(f"{_BLOCK}self_attn.{part}_proj.weight" for part in "qkv"),
    "qkv_bias": tuple(f"{_BLOCK}self_attn.{part}_proj.bias" for part in "qkv"),
    "attention_out": (_BLOCK + "self_attn.o_proj.weight",),
    "mlp_gain": (_BLOCK + "post_attention_layernorm.weight",),
    "gate_up": (_BLOCK + "mlp.gate_proj.weight", _BLOCK + "mlp.up_proj.weight"),
    "down": (_BLOCK + "mlp.down_proj.weight",),
    "final_gain": ("model.norm.weight",),
}


def stored_views(
    config: HeadConfig,
    state: Mapping[str, Tensor],
    names: Mapping[str, tuple[str, ...]] = ERNIE_NAMES,
) -> dict[str, Tensor]:
    """Map each stored tensor's name to its part of a head's `state_dict`, as a view."""
    views: dict[str, Tensor] = {}
    for key, tensor in state.items():
        *path, parameter = key.split(".")
        stored = [name.format(layer=path[1] if path else 0) for name in names[parameter]]
        is_qkv = parameter in ("qkv", "qkv_bias")
        parts = tensor.split(config.qkv_sizes) if is_qkv else tensor.chunk(len(stored))
        views.update(zip(stored, parts, strict=True))
    return views


def write_folder(
    folder: Path, config: HeadConfig, state: Mapping[str, Tensor], draft_vocab: Tensor | None
) -> None:
    """Write a head into `folder`, replacing an earlier head but nothing else."""
    has_files = any((folder / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE))
    if has_files and not _holds_head(folder):
        raise FileExistsError(
            f"{folder} holds a model that isn't a head, and saving would overwrite it; "
            "choose another folder"
        )
    views = stored_views(config, state)
    tensors = {name: view.to("cpu", copy=True).contiguous() for name, view in views.items()}
    if draft_vocab is not None:
        tensors[DRAFT_VOCAB_TENSOR] = draft_vocab.int().cpu()
    folder.mkdir(parents=True, exist_ok=True)
    # The config lands first, so that a folder left half-written is still known to be a head's.
    with replacing(folder / WEIGHTS_FILE) as weights, replacing(folder / CONFIG_FILE) as settings:
        save_file(tensors, weights, metadata={"format": "pt"})
        settings.write_text(json.dumps(config.to_dict(), indent=2) + "\n")
        # safetensors makes files that only their owner can read.
        weights.chmod(settings.stat().st_mode)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the writing succeeds."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _holds_head(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / CONFIG_FILE).read_bytes())["model_type"] == MODEL_TYPE)
    except (OSError, ValueError, KeyError, TypeError):
        return False
