"""Telling whether a source is a GGUF model, and which files are its."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Unpack

from mtp.checkpoint.gguf.hub import GgufRepository
from mtp.checkpoint.gguf_names import (
    choose,
    exists,
    has_checkpoint,
    heads_among,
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
    listing: tuple[str, ...] = ()  # of all the files in a repository

    @cached_property
    def paths(self) -> list[Path]:
        """The files on this machine. The first use downloads any that are on the hub."""
        if isinstance(self.place, Path):
            return [self.place / part for part in self.parts]
        return self.place.fetch(self.parts)

    @property
    def address(self) -> str:
        """A name for it that is good from any working directory."""
        return str(self.paths[0].absolute()) if isinstance(self.place, Path) else self.name

    def pinned(self, **hub: Unpack[HubOptions]) -> "GgufSource":
        """Return the same files, whatever becomes of the working directory or of a branch."""
        if isinstance(place := self.place, Path):
            return replace(self, place=place.absolute())
        kept = place.hub | {"token": None, "force_download": False}  # A model may get pickled.
        commit = place.commit_of(self.paths[0], self.parts[0])
        return replace(self, place=GgufRepository(place.name, commit, kept | hub))

    def heads_beside(self) -> Iterator["GgufSource"]:
        """Yield the `mtp-*.gguf` files of its place, the likeliest to be its own first."""
        if isinstance(place := self.place, Path):
            paths = (p for above in ("", "*/") for p in place.glob(f"{above}[mM][tT][pP]-*"))
            names = [path.relative_to(place).as_posix() for path in paths]
            for name in heads_among(names, self.parts[0]):
                yield _local(str(place / name), place, name)
        else:
            for name in heads_among(self.listing, self.parts[0]):
                yield GgufSource(f"{place.name}/{name}", place, parts_of(name))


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


def models_at_hand(
    name: str, revision: str | None = None, **hub: Unpack[HubOptions]
) -> Iterator[GgufSource]:
    """Yield each model of a folder, or of a repository if it is in the cache."""
    if (path := Path(name).expanduser()).is_dir():
        models = models_in(path / (hub.get("subfolder") or ""), None)
    else:
        models = models_among(GgufRepository(name, revision, hub).cached_names())
    for source in [name] if path.is_file() else [f"{name}:{model}" for model in models]:
        with suppress(CheckpointError):
            if found := find_gguf(source, revision, **hub):
                yield replace(found, name=name)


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
        return GgufSource(name, repository, parts_of(first), tuple(cached))
    if kind is None and (has_checkpoint(names) or not models_among(names)):
        return None
    parts = parts_of(choose(models_among(names), kind, repository.name))
    if missing := [part for part in parts if part not in names]:
        raise CheckpointError(
            f"{repository.name}: {missing[0]} is missing; choose another kind or revision"
        )
    return GgufSource(name, repository, parts, tuple(names))
