"""Telling a GGUF model without the network, and choosing one among a place's files."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath

from mtp.errors import CheckpointError

MAGIC = b"GGUF"
_HEAD = "mtp-"
_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_KIND = re.compile(r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d_\w+|B?F16|F32|[A-Z]+FP4\w*)(?![A-Z\d])")
_TRANSFORMERS_WEIGHTS = re.compile(r"[^/]*(\.safetensors|model[^/]*\.bin)(\.index\.json)?")


def names_a_gguf(source: str | os.PathLike[str]) -> bool:
    """Only the hub can tell it of an id that has no `:KIND`."""
    place, kind = split_kind(os.fspath(source))
    if kind is None and (path := Path(place).expanduser()).is_dir():
        return bool(models_in(path, None))
    return kind is not None or is_gguf_file(Path(place).expanduser())


def split_kind(name: str) -> tuple[str, str | None]:
    """Part `PLACE:KIND`, unless something here has that whole name."""
    split = None if exists(name) else re.fullmatch(r"(.{2,}):([^:/][^:]*)", name)
    return (split[1], split[2]) if split else (name, None)


def exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (Path's can raise.)


def is_gguf_file(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    with suppress(OSError):
        if path.is_file():  # ollama's files have no suffix.
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def models_in(folder: Path, kind: str | None) -> list[str]:
    """Name a folder's models. Unless a kind is asked for, a checkpoint there hides them."""

    def names(pattern: str) -> list[str]:
        return [p.relative_to(folder).as_posix() for p in folder.glob(pattern) if not p.is_dir()]

    if kind is None and has_checkpoint(names("*")):
        return []
    own = names("*")
    # Repositories give a split model a folder of its own.
    return models_among(own if kind is None and any(map(_is_model, own)) else own + names("*/*"))


def has_checkpoint(names: Iterable[str]) -> bool:
    """A config is not enough: many repositories of GGUF files keep the original's."""
    names = set(names)
    has_config = not names.isdisjoint({"config.json", "adapter_config.json"})
    return has_config and any(map(_TRANSFORMERS_WEIGHTS.fullmatch, names))


def parts_of(name: str) -> tuple[str, ...]:
    """Name every part of the model that a file belongs to."""
    if (part := _PART.search(name)) is None or not int(part[1]):
        return (name,)
    numbers = range(1, int(part[1]) + 1)
    return tuple(f"{name[: part.start()]}-{n:05}-of-{part[1]}{part[2]}" for n in numbers)


def models_among(names: Collection[str]) -> list[str]:
    """Name each model's first file. A place that has only heads stands for those."""
    return sorted(
        {parts_of(name)[0] for name in names if _is_model(name)} or heads_among(names, "")
    )


def heads_among(names: Iterable[str], model: str) -> list[str]:
    """Name each head's first file: the nearest to the model's name first, then to its kind."""
    own = PurePosixPath(model).name.lower()

    def rank(name: str) -> tuple[int, bool, bool, str]:
        stem = PurePosixPath(name).name.lower().removeprefix(_HEAD)
        pairs = zip(_without_kind(stem), _without_kind(own), strict=False)
        common = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
        return -len(common), _kind_of(stem) != _kind_of(own), _kind_of(stem) != "Q8_0", name

    heads = (name for name in names if PurePosixPath(name).name.lower().startswith(_HEAD))
    return sorted({parts_of(name)[0] for name in heads if name.lower().endswith(".gguf")}, key=rank)


def choose(models: list[str], kind: str | None, place: str) -> str:
    """`kind` is one such as Q4_K_M, or else a file's name or some whole words of it."""
    if not models:
        raise CheckpointError(f"{place} has no GGUF model; check its name, or leave out :{kind}")
    matches = models if kind is None else _matching(models, kind)
    if len(matches) == 1:
        return matches[0]
    listed = matches or models
    kinds = list(filter(None, map(_kind_of, listed)))
    choices = sorted(kinds) if len(set(kinds)) == len(listed) else listed
    problem = f"holds {len(matches)} GGUF models" if matches else f"has no {kind} file"
    raise CheckpointError(
        f"{place} {problem}; choose among {', '.join(choices)}, as in {place}:{choices[0]}"
    )


def _matching(models: list[str], wanted: str) -> list[str]:
    if wanted in models:
        return [wanted]
    if _KIND.fullmatch(kind := wanted.upper()):
        exact = [name for name in models if _kind_of(name) == kind]
        return exact or [name for name in models if _kind_of(name) == f"UD-{kind}"]
    words = re.compile(rf"(?<![^-./]){re.escape(wanted)}(?![^-./])", re.IGNORECASE)
    return list(filter(words.search, models))


def _without_kind(name: str) -> str:
    return _KIND.sub("", name.upper())


def _kind_of(name: str) -> str | None:
    kinds: list[str] = _KIND.findall(name.upper())
    return kinds[-1] if kinds else None


def _is_model(name: str) -> bool:
    own = PurePosixPath(name).name.lower()
    # A model that was quantised with an importance matrix may say so, beside its kind.
    is_imatrix = own.startswith("imatrix") or own.endswith(".imatrix.gguf")
    is_imatrix |= "imatrix" in own and "Q" not in (_kind_of(own) or "")
    is_companion = own.startswith(("._", _HEAD)) or "mmproj" in own or is_imatrix
    return own.endswith(".gguf") and not is_companion
