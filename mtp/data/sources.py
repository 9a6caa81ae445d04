"""Streaming the records that `--data` names: files, or data sets of the `datasets` library."""

import hashlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from mtp.data.files import read_values
from mtp.data.records import BlankRecordError, Record, record_from

_TABLE_SUFFIXES = (".arrow", ".parquet")
_FILE_SUFFIXES = (
    *(*_TABLE_SUFFIXES, ".csv", ".json", ".jsonl", ".ndjson", ".tsv", ".txt", ".yaml", ".yml"),
    *(".bz2", ".gz", ".xz", ".zst"),
)
_NAME = re.compile(r"(?P<name>.+?)(?::(?P<subset>[^:@/\\]+))?(?:@(?P<split>\w+))?", re.DOTALL)
_END_BYTES = 1 << 24


def address(source: str) -> str:
    """Return a name for the data that is good from any working directory."""
    name = _parts(source)[0]
    path = Path(name).expanduser()
    return str(path.resolve()) + source[len(name) :] if path.exists() else source


def fingerprint(source: str) -> str | None:
    """Know a local file or folder wherever it lies: by its sizes, and its largest file's ends."""
    name = _parts(source)[0]
    path = Path(name).expanduser()
    files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    if not files:
        return None
    sizes = [file.stat().st_size for file in files]
    digest = hashlib.sha256(repr((sizes, source[len(name) :])).encode())
    with files[sizes.index(max(sizes))].open("rb") as largest:
        for start in (0, max(max(sizes) - _END_BYTES, 0)):
            largest.seek(start)
            digest.update(largest.read(_END_BYTES))
    return digest.hexdigest()


def is_local_file(source: str) -> bool:
    return Path(_parts(source)[0]).expanduser().is_file()


def read_data(sources: Sequence[str]) -> Iterator[Record]:
    """Take a record of each source in turn, so that a corpus that ends early has some of each."""
    return filter(None, chain.from_iterable(zip_longest(*map(_records, sources))))


def _records(source: str) -> Iterator[Record]:
    """Skip blank ones: a run may reach the first only after hours."""
    has_blank = has_text = False
    for where, value in _read(source):
        try:
            yield record_from(value, where)
            has_text = True
        except BlankRecordError:
            if not has_blank:
                warnings.warn(f"{where}, has no text. All such records are skipped.", stacklevel=1)
            has_blank = True
    if has_blank and not has_text:
        raise ValueError(f"every record of {source} is blank; check the names of its fields")


def _parts(source: str) -> tuple[str, str | None, str | None]:
    match = _NAME.fullmatch(source)
    if match is None or Path(source).expanduser().exists():
        return source, None, None
    return match["name"], match["subset"], match["split"]


def _read(source: str) -> Iterator[tuple[str, object]]:
    name, subset, split = _parts(source)
    path = Path(name).expanduser()
    looks_local = path.suffix.lower() in _FILE_SUFFIXES or name.startswith((".", "/", "~"))
    if not name or (looks_local and not path.exists()):
        raise FileNotFoundError(f"--data {source} does not exist; check its spelling")
    if path.is_file() and path.suffix.lower() not in _TABLE_SUFFIXES:
        return read_values(path, running_text=True)  # Lines are too short to learn from.
    if find_spec("datasets") is None:
        raise ValueError(
            f"--data {source} is no text, CSV or JSON file, and a data set needs the datasets "
            "package; install fused-mtp with its `datasets` extra"
        )
    rows = _rows(source, path if path.exists() else name, subset, split)
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _rows(source: str, name: Path | str, subset: str | None, split: str | None) -> Iterator[Any]:
    try:
        yield from _load(name, subset, split)
    except Exception as error:  # Each of the library's formats has errors of its own.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise ValueError(
            f"can't read the data set {source}: {cause}. Give NAME, NAME:SUBSET or "
            "NAME:SUBSET@SPLIT, or export it as JSON lines"
        ) from error


def _load(name: Path | str, subset: str | None, split: str | None) -> Iterable[Any]:
    import datasets

    markers = ("dataset_dict.json", "state.json")  # of `save_to_disk`
    loaded: Any
    if isinstance(name, Path) and name.is_file():
        kind = name.suffix.lower()[1:]
        loaded = datasets.load_dataset(kind, data_files=str(name), streaming=True)
    elif isinstance(name, Path) and any((name / marker).exists() for marker in markers):
        loaded = datasets.load_from_disk(str(name))
    else:
        loaded = datasets.load_dataset(str(name), subset, streaming=True)
    splits: Mapping[str, Iterable[Any]] = loaded if isinstance(loaded, dict) else {"train": loaded}
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise ValueError(f"it has no split {split!r}, only {', '.join(splits)}")
    return splits[split]
