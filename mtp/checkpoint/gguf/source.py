"""Telling whether a source is a GGUF model, and which files are its."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Unpack

from mtp.checkpoint.gguf.hub import GgufRepository
from mtp.checkpoint.gguf_names import (
    choose,
    exists,
    has_checkpoint,
    is_gguf_file,
    models_among,
    models_in,
    parts_of,
    split_kind,
)
from mtp.checkpoint.location import HubOptions
from mtp.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_HOST = re.compile(r"^(?:hf|huggingface)\.co/")  # as ollama spells a repository


@dataclass(frozen=True)
class GgufSource:
    name: str  # as it was given
    place: Path | GgufRepository
    parts: tuple[str, ...]  # the files' names there

    @cached_property
    def paths(self) -> list[Path]:
        """The files on this machine. The first use downloads any that are on the hub."""
        if isinstance(self.place, Path):
            return [self.place / part for part in self.parts]
        return self.place.fetch(self.parts)


def find_gguf(
    source: str | os.PathLike[str], revision: str | None = None, **hub: Unpack[HubOptions]
) -> GgufSource | None:
    """Return None for anything but a GGUF model. Nothing is downloaded.

    `source` is a file, a folder or a hub id. The last two may end in `:KIND`, such as `:Q4_K_M`.
    """
    name = os.fspath(source)
    place, kind = split_kind(name)
    path = Path(place).expanduser()
    if not exists(place):
        is_file_name = kind is None and name.lower().endswith(".gguf")
        hub_id = place if kind is None else _HUB_HOST.sub("", place)
        if isinstance(source, str) and _HUB_ID.fullmatch(hub_id) and not is_file_name:
            return _on_hub(name, GgufRepository(hub_id, revision, hub), kind)
        if is_file_name or kind is not None:
            raise CheckpointError(
                f"{place} does not exist; check its spelling, or for the hub give OWNER/REPO:KIND. "
                "For a model of ollama's, give the file that `ollama show --modelfile` names"
            )
        return None
    if path.is_dir():
        folder = path / (hub.get("subfolder") or "")
        if not (models := models_in(folder, kind)) and kind is None:
            return None
        return _local(name, folder, choose(models, kind, str(folder)))
    if kind is not None:
        raise CheckpointError(f"{place} is one file, so there is nothing to choose; drop :{kind}")
    return _local(name, path.parent, path.name) if is_gguf_file(path) else None


def _local(name: str, folder: Path, file: str) -> GgufSource:
    parts = parts_of(file)
    for part in parts:
        if not (folder / part).is_file():
            raise CheckpointError(f"{folder / part} is missing; download it into that folder")
    return GgufSource(name, folder, parts)


def _on_hub(name: str, repository: GgufRepository, kind: str | None) -> GgufSource | None:
    cached = repository.cached_names()
    if kind is None and has_checkpoint(cached):
        return None
    try:
        names = repository.names()
    except CheckpointError as error:
        if not models_among(cached):
            if kind is None:
                return None  # The loader of ordinary checkpoints will say what is wrong.
            raise
        try:
            first = choose(models_among(cached), kind, repository.name)
        except CheckpointError as unchosen:
            raise CheckpointError(f"{error}. In the cache, {unchosen}") from error
        return GgufSource(name, repository, parts_of(first))
    if kind is None and (has_checkpoint(names) or not models_among(names)):
        return None
    parts = parts_of(choose(models_among(names), kind, repository.name))
    if missing := [part for part in parts if part not in names]:
        raise CheckpointError(
            f"{repository.name}: {missing[0]} is missing; choose another kind or revision"
        )
    return GgufSource(name, repository, parts)
