"""Reading a head without its base."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import FLOAT_TYPES
from mtp.checkpoint.identity import fingerprint
from mtp.checkpoint.layout import Layout, Piece, empty_head, find_layout
from mtp.checkpoint.mlx import undo_shift
from mtp.checkpoint.quantisation import dequantise
from mtp.checkpoint.schemes import is_named
from mtp.checkpoint.settings import folder_config, text_settings
from mtp.head.config import HeadConfig
from mtp.head.vocabulary import is_draft_vocab
from mtp_kernels.compact import HalfTensor


@dataclass(frozen=True)
class StoredHead:
    config: HeadConfig
    # As `Head.state_dict()`: q/k/v and gate/up stacked, the projection's input embedding first.
    state: dict[str, Tensor]
    draft_vocab: Tensor | None  # ascending token ids


def read_config(source: str | os.PathLike[str], revision: str | None = None) -> HeadConfig:
    """Return the config of the head in a folder, a file or a hub repository.

    Names and shapes are checked, from headers alone. For a head inside a model's checkpoint,
    only `read_head` gives the `base_fingerprint`.
    """
    return find_layout(Checkpoint(source, revision)).config


def read_head(source: str | os.PathLike[str], revision: str | None = None) -> StoredHead:
    """Read and check the head in a folder, a file or a hub repository, in its stored dtype."""
    return read_layout(find_layout(Checkpoint(source, revision)))


def read_layout(layout: Layout, like: Tensor | None = None, keeps_half: bool = False) -> StoredHead:
    """Read a head's values, into the dtype and onto the device of `like` if it is given.

    If it `keeps_half`, matrices that are stored in 16 bits or fewer stay in 16, and are read-only.
    """
    for note in layout.notes:
        warnings.warn(note, stacklevel=3)
    for name in layout.zero_biases:
        if layout.read(name).float().any():
            raise layout.fault(
                name,
                "is a bias that isn't zero. A head has biases only on all three of q, k and v, "
                "and its drafts would be wrong without this one; train a head with `mtp train`",
            )
    empty, state = empty_head(layout.config), {}
    shapes, buffers = empty.state_dict(), dict(empty.named_buffers())
    for key in layout.pieces:
        own = _stored_dtype(layout, key)
        is_half = keeps_half and own.itemsize == 2 and shapes[key].ndim > 1
        dtype = own if like is None or is_half else like.dtype
        dtype = torch.float32 if key in buffers else dtype  # a router's bias
        device = "cpu" if like is None else like.device
        values = _read_parameter(
            layout, key, torch.empty_like(shapes[key], dtype=dtype, device=device)
        )
        state[key] = HalfTensor(values) if is_half else values
    config, checkpoint = layout.config, layout.checkpoint
    gains = [key for key in state if key.endswith(("_gain", "norm.weight"))]
    files = {layout.files[layout.pieces[key][0].name] for key in gains}
    if config.zero_centered_gains and any(map(checkpoint.is_mlx, files)):
        undo_shift(checkpoint.source, [state[key] for key in gains])
    if folder_config(checkpoint) is None:
        sample = stored_fingerprint(checkpoint, layout.files, config)
        config = replace(config, base_fingerprint=sample)
    return StoredHead(config, state, _read_draft_vocab(layout))


def _stored_dtype(layout: Layout, key: str) -> torch.dtype:
    """FP8 is widened to bf16, which has its range and the precision that such a model runs in."""
    stored = (layout.describe(piece.name).dtype for piece in layout.pieces[key])
    return reduce(torch.promote_types, (FLOAT_TYPES.get(name, torch.bfloat16) for name in stored))


def _read_parameter(layout: Layout, key: str, parameter: Tensor) -> Tensor:
    swap_halves = layout.family.names.hidden_first and key.endswith(".projection")
    for piece in layout.pieces[key]:
        _copy_piece(layout, piece, parameter[piece.index], swap_halves)
    return parameter


def _copy_piece(layout: Layout, piece: Piece, target: Tensor, swap_halves: bool) -> None:
    stored = layout.read(piece.name)
    if piece.scales is not None:
        name, block = piece.scales
        stored = dequantise(stored, layout.read(name), block, target.dtype)
    stored = stored.T if piece.transposed else stored
    target.copy_(stored.roll(len(stored), dims=1) if swap_halves else stored)
    if _is_finite(target):
        return
    if _is_finite(stored):
        raise layout.fault(piece.name, f"overflows {target.dtype}; load the model in bfloat16")
    raise layout.fault(piece.name, "holds NaN or infinity; export or train the head again")


def _is_finite(tensor: Tensor) -> bool:
    # Unlike `isfinite` on the whole tensor, this allocates nothing.
    return all(extreme.isfinite() for extreme in tensor.aminmax())


def _read_draft_vocab(layout: Layout) -> Tensor | None:
    if layout.draft_vocab is None:
        return None
    ids, limit = layout.read(layout.draft_vocab), layout.config.vocab_size
    if not is_draft_vocab(ids, limit):
        raise layout.fault(
            layout.draft_vocab,
            f"is not a list of token ids from 0 to {limit - 1}; save the head again",
        )
    ascending: Tensor = ids.long().unique()
    return ascending


def stored_fingerprint(
    checkpoint: Checkpoint, files: Mapping[str, str], config: HeadConfig
) -> list[float]:
    embeddings = stored_embeddings(checkpoint, files, config.hidden_size)
    return [] if embeddings is None else fingerprint(embeddings, config.vocab_size)


def stored_embeddings(
    checkpoint: Checkpoint, files: Mapping[str, str], hidden_size: int
) -> Tensor | None:
    """Map the checkpoint's embeddings, unless that would mean downloading another shard."""
    names = ["embed_tokens.weight"]
    if text_settings(checkpoint.config).get("tie_word_embeddings", True):
        names.append("lm_head.weight")
    name = next((name for plain in names for name in files if is_named(name, plain)), None)
    if name is None or not checkpoint.folder.is_local(files[name]):
        return None
    info = checkpoint.describe(name, files[name])
    if info.dtype not in FLOAT_TYPES or info.shape[1:] != (hidden_size,):
        return None
    return checkpoint.read(name, files[name])
