"""A GGUF model's head: the one in its file, or in an `mtp-*.gguf` beside it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Unpack

import torch

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.gguf.architectures import EMBEDDINGS, architecture_of
from mtp.checkpoint.gguf.checkpoint import GgufCheckpoint, family_for
from mtp.checkpoint.gguf.file import GgufFile
from mtp.checkpoint.gguf.source import GgufSource, models_at_hand
from mtp.checkpoint.gguf.tensors import read_matrix
from mtp.checkpoint.layout import NoHeadError
from mtp.checkpoint.location import HubOptions
from mtp.checkpoint.shipped import head_for_embeddings
from mtp.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SOURCE_ATTRIBUTE = "_gguf_source"  # of a model that `mtp.load` read from a GGUF

_ORIGINAL = "mtp.load_head(model, ORIGINAL) or --head ORIGINAL"


class DroppedHeadError(NoHeadError):
    """Such models come with one, which the converter left out."""


def head_of_source(found: GgufSource) -> Checkpoint:
    """Find the model's own head, or else the one that we ship for it."""
    file = GgufFile(found.paths)
    if head := _own_head(found, file):
        return head
    error = _no_head(found.name, file)
    if not isinstance(error, DroppedHeadError) and EMBEDDINGS in file.tensors:
        stored = file.tensors[EMBEDDINGS].as_matrix()
        if shipped := head_for_embeddings(read_matrix(stored, torch.float32, torch.device("cpu"))):
            return Checkpoint(shipped)
    raise error


def head_of_base(
    base: "PreTrainedModel", revision: str | None, **hub: Unpack[HubOptions]
) -> Checkpoint:
    """transformers doesn't record which file it loaded, so any of the base's sizes may be that."""
    name, config = str(base.name_or_path), base.config.get_text_config()
    known: GgufSource | None = getattr(base, SOURCE_ATTRIBUTE, None)
    sources: Iterable[GgufSource] = (
        [known.pinned(**hub)] if known else models_at_hand(name, revision, **hub)
    )
    own = None
    for found in sources:
        try:
            file = GgufFile(found.paths)
            sizes = file.size(".embedding_length"), file.base_layers
        except CheckpointError as error:
            if known:
                raise NoHeadError(f"can't look for a head in the model's file: {error}") from error
            continue
        if sizes != (config.hidden_size, config.num_hidden_layers):
            continue
        if head := _own_head(found, file):
            return head
        own = file
    raise _no_head(name, own)


def _own_head(found: GgufSource, file: GgufFile) -> GgufCheckpoint | None:
    if file.has_head:
        return GgufCheckpoint(file, found.name, "" if file.has_only_head else found.address)
    if _native_family(file) is None:
        return None
    for beside in found.heads_beside():
        other = GgufFile(beside.paths)
        if other.has_head and _identity(other) == _identity(file):
            return GgufCheckpoint(other, beside.name, found.address)
    return None


def _identity(file: GgufFile) -> object:
    """A folder may hold several models, and their heads."""
    return file.get("general.architecture", str), file.size(".embedding_length"), file.base_layers


def _native_family(file: GgufFile) -> str | None:
    with suppress(CheckpointError):  # transformers reads other architectures too.
        if family := family_for(architecture_of(file).model_type):
            return family.name.partition(" ")[0]
    return None


def _no_head(name: str, file: GgufFile | None) -> NoHeadError:
    train = f"train one with `mtp train {name} --out DIR`"
    if file is None or (family := _native_family(file)) is None:
        return NoHeadError(
            f"{name} is a GGUF with no MTP head; if the checkpoint that it was converted from has "
            f"one, give {_ORIGINAL}, or else {train}"
        )
    origin = file.get("general.base_model.0.repo_url", str, "")
    origin = origin.removeprefix("https://huggingface.co/")
    return DroppedHeadError(
        f"{name} is a GGUF without the MTP head that {family} models come with; load that with "
        f"{_ORIGINAL}, where ORIGINAL is the repository or folder that the file was converted "
        f"from{f' (it names {origin} as its base model)' * bool(origin)}"
    )
