"""The head that a name stands for. `load_head` and every command find theirs here."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from torch import Tensor

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.gguf.finding import SOURCE_ATTRIBUTE, head_of_base, head_of_source
from mtp.checkpoint.gguf.source import find_gguf, models_at_hand
from mtp.checkpoint.layout import Layout, NoHeadError, find_layout, no_head
from mtp.checkpoint.location import GgufError, HubOptions, NoWeightsError
from mtp.checkpoint.settings import declared_layers
from mtp.checkpoint.shipped import head_for_checkpoint, head_for_embeddings, head_for_name
from mtp.errors import CheckpointError
from mtp.head.folder import CONFIG_FILE, WEIGHTS_FILE

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BUNDLED_HEAD = "mtp_head"
BUNDLED_DRAFTER = "drafter"  # of any other kind, in format 2
HOOK_FILE = "custom_generate/generate.py"
# Releases that know only format 1 look for its words, and take any other for a plain model.
_BUNDLE_FORMAT = re.compile(rb"(?:fused-mtp bundle|A bundle of fused-mtp), format (\d{1,9})")

Source = str | os.PathLike[str]
Reader = Callable[[Checkpoint], Layout]


class BundledDrafterError(CheckpointError):
    """Whoever takes other kinds than an MTP head goes on from `folder`."""

    def __init__(self, source: str, folder: Path) -> None:
        super().__init__(
            f"{source} is a bundle whose drafter is not an MTP head, and this takes only those; "
            "give a head folder, or a model that has a head"
        )
        self.folder = folder


def find_head(
    source: Source,
    revision: str | None = None,
    read: Reader = find_layout,
    **hub: Unpack[HubOptions],
) -> Layout:
    """Find the head of a head folder, a bundle, a model, a GGUF, or an adapter's base.

    A model's is the one in its checkpoint, or else the one that we ship for it.
    """
    if shipped := head_for_name(source):
        return read(Checkpoint(shipped))
    checkpoint = None
    try:
        checkpoint = Checkpoint(source, revision, **hub)
        return _in_model_or_base(checkpoint, read, **hub)
    except CheckpointError as error:
        # A repository of GGUF files need have no config, and then doesn't open as a checkpoint.
        may_be_gguf = checkpoint is None or isinstance(error, GgufError)
        if not (may_be_gguf and (found := find_gguf(source, revision, **hub))):
            raise
    return read(head_of_source(found))


def _in_model_or_base(checkpoint: Checkpoint, read: Reader, **hub: Unpack[HubOptions]) -> Layout:
    if adapter := checkpoint.adapter:
        if shipped := head_for_name(base := adapter["base_model_name_or_path"]):
            return read(Checkpoint(shipped))
        checkpoint = Checkpoint(base, adapter.get("revision"), **hub | {"subfolder": None})
    return _in_model(checkpoint, read)


def find_for_base(
    base: "PreTrainedModel",
    embeddings: Tensor | None,
    source: Source | None,
    revision: str | None,
    fitted: Reader,
    **hub: Unpack[HubOptions],
) -> Layout:
    """Find the head that `source` stands for, or without one, the loaded base's own."""
    name, is_promised = base.name_or_path, bool(declared_layers(base.config.to_dict()))

    def read(checkpoint: Checkpoint) -> Layout:
        try:
            return fitted(checkpoint)
        except NoHeadError:
            is_lost = is_promised or bool(declared_layers(checkpoint.config))
            raise no_head(checkpoint.source, is_lost, name or "MODEL") from None

    if source is not None:
        return find_head(source, revision, read, **hub)
    revision = revision or getattr(base.config, "_commit_hash", None)
    # The weights in memory tell this even if the base's checkpoint is gone, or out of reach.
    if not is_promised and embeddings is not None and (shipped := head_for_embeddings(embeddings)):
        own = None
        if name and not head_for_name(name):
            with suppress(CheckpointError):
                own = Checkpoint(name, revision, **hub)
        return read((own and _bundled(own)) or Checkpoint(shipped))
    if not name:
        raise no_head("this model", is_promised, "MODEL")
    if hasattr(base, SOURCE_ATTRIBUTE):
        return read(head_of_base(base, revision, **hub))
    own = None
    try:
        own = Checkpoint(name, revision, **hub)
        return find_head(name, revision, read, **hub) if own.adapter else _in_model(own, read)
    except CheckpointError as error:
        if own is not None and not isinstance(error, NoWeightsError):
            raise
        if isinstance(error, GgufError) or any(models_at_hand(name, revision, **hub)):
            return read(head_of_base(base, revision, **hub))
        # Nothing suggests that there is a head to miss, unless the config declares one.
        raise (CheckpointError if is_promised else NoHeadError)(
            f"can't look for a head in the model's own checkpoint: {error}. Or name a head with "
            "mtp.load_head(model, HEAD), which `mtp train` can make"
        ) from error


def _in_model(checkpoint: Checkpoint, read: Reader) -> Layout:
    if bundled := _bundled(checkpoint):
        return read(bundled)
    try:
        return read(checkpoint)
    except NoHeadError:
        if declared_layers(checkpoint.config) or not (shipped := head_for_checkpoint(checkpoint)):
            raise
        return read(Checkpoint(shipped))


def bundle_format(checkpoint: Checkpoint) -> int | None:
    folder = checkpoint.folder
    found = folder.has(HOOK_FILE) and _BUNDLE_FORMAT.search(folder.fetch(HOOK_FILE).read_bytes())
    return int(found[1]) if found else None


def _bundled(checkpoint: Checkpoint) -> Checkpoint | None:
    folder = checkpoint.folder
    if checkpoint.is_one_file:
        return None
    if not folder.has(f"{BUNDLED_HEAD}/{CONFIG_FILE}"):
        if (format := bundle_format(checkpoint)) is None:
            return None
        if format > 2:
            raise CheckpointError(
                f"{checkpoint.source} is a bundle of format {format}; upgrade fused-mtp"
            )
        if format == 2 and [folder.fetch(name) for name in folder.names(BUNDLED_DRAFTER)]:
            raise BundledDrafterError(checkpoint.source, folder.path / BUNDLED_DRAFTER)
        raise CheckpointError(
            f"{checkpoint.source} is a bundle that has lost its head, "
            f"{BUNDLED_DRAFTER if format == 2 else BUNDLED_HEAD}/; download or copy it again, or "
            "name another head"
        )
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        folder.fetch(f"{BUNDLED_HEAD}/{name}")
    return Checkpoint(folder.path / BUNDLED_HEAD)
