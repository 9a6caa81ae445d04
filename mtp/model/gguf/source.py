"""Telling whether a source is a GGUF model, and which files are its."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Unpack

from mtp.checkpoint.location import HubOptions
from mtp.errors import CheckpointError
from mtp.model.gguf.header import MAGIC
from mtp.model.gguf.hub import GgufRepository
from mtp.model.gguf.names import choose, has_checkpoint, models_among, parts_of

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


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
    place, kind = name, None
    if not _exists(name) and (split := re.fullmatch(r"(.{2,}):([^:]+)", name)):
        place, kind = split.groups()
    path = Path(place).expanduser()
    if not _exists(place):
        is_file_name = kind is None and name.lower().endswith(".gguf")
        if isinstance(source, str) and _HUB_ID.fullmatch(place) and not is_file_name:
            return _on_hub(name, GgufRepository(place, revision, hub), kind)
        if name.lower().endswith(".gguf"):
            raise CheckpointError(
                f"{name} does not exist; check its spelling, or for the hub give OWNER/REPO:KIND"
            )
        return None
    if path.is_dir():
        return _in_folder(name, path / (hub.get("subfolder") or ""), kind)
    return _local(name, path.parent, path.name) if kind is None and _is_gguf(path) else None


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (Path's can raise.)


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    with suppress(OSError), path.open("rb") as file:  # ollama's files have no suffix.
        return file.read(len(MAGIC)) == MAGIC
    return False


def _in_folder(name: str, folder: Path, kind: str | None) -> GgufSource | None:
    def names(pattern: str) -> list[str]:
        return [p.relative_to(folder).as_posix() for p in folder.glob(pattern) if not p.is_dir()]

    if kind is None and has_checkpoint(names("*")):
        return None
    models = models_among(names("*"))
    if kind is not None or not models:  # Repositories give a split model a folder of its own.
        models += models_among(names("*/*"))
    if kind is None and not models:
        return None
    return _local(name, folder, choose(models, kind, str(folder)))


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
