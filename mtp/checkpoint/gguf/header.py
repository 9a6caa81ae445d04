"""The start of one GGUF file: its metadata, and where its tensors lie.

`gguf.GGUFReader` takes many seconds over a large vocabulary, transformers' reader refuses Q5_0,
and both trust the counts in a damaged file.
"""

import mmap
import struct
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp.checkpoint.gguf_names import MAGIC
from mtp.errors import CheckpointError

# `struct`'s codes, by the number of a value's type.
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order
    path: Path
    offset: int
    nbytes: int

    def read(self, start: int = 0, stop: int = 1) -> NDArray[np.uint8]:
        """Return the bytes of some rows; a vector is one row. A mapping would stay resident."""
        width = self.nbytes // prod(self.shape[:-1])
        rows = np.empty((stop - start, width), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * width)
            if file.readinto(rows.data) != rows.nbytes:
                raise damaged(self.path, f"it ends within {self.name}")
        return rows

    def part(self, name: str, start: int, stop: int) -> "StoredTensor":
        """Take a range of its first axis."""
        step, shape = self.nbytes // self.shape[0], (stop - start, *self.shape[1:])
        offset, nbytes = self.offset + start * step, (stop - start) * step
        return replace(self, name=name, shape=shape, offset=offset, nbytes=nbytes)

    def as_matrix(self) -> "StoredTensor":
        return replace(self, shape=(prod(self.shape[:-1]), self.shape[-1]))


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is cut or damaged: {cause}; download or copy it again")


def read_header(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise CheckpointError(
            f"{path} can't be read ({error.strerror}); check its path and permissions"
        ) from error


def _check_start(path: Path, start: bytes) -> None:
    version = int.from_bytes(start[4:8], "little")
    if start.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the model; run `git lfs pull` in its repository"
    elif start.lstrip().startswith(b"<"):
        problem = "is a web page, not the model; download the file itself, as `hf download` does"
    elif len(start) < 24:
        raise damaged(path, f"it has only {len(start)} bytes")
    elif not start.startswith(MAGIC):
        problem = f"is not a GGUF file, as it starts with {start[:4]!r}; download or convert again"
    elif version in (2 << 24, 3 << 24):
        problem = "is big-endian; use a little-endian file, or `gguf-convert-endian FILE little`"
    elif version not in (2, 3):
        problem = f"is GGUF version {version}, and only 2 and 3 can be read; convert it again"
    else:
        return
    raise CheckpointError(f"{path} {problem}")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, 8

    def header(self) -> tuple[dict[str, Any], list[StoredTensor]]:
        try:
            tensors, keys = self._count(), self._count()
            metadata = {self._string(): self._value(self._number("I")) for _ in range(keys)}
            entries = [self._entry() for _ in range(tensors)]
        except (struct.error, OverflowError) as error:
            raise damaged(self._path, "its header runs past its end") from error
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise damaged(self._path, f"its alignment is {alignment!r}")
        start = self._at + -self._at % alignment
        located = [self._locate(name, shape, kind, start + at) for name, shape, kind, at in entries]
        if (end := max((t.offset + t.nbytes for t in located), default=0)) > len(self._data):
            raise damaged(self._path, f"it has {len(self._data):,} of its {end:,} bytes")
        return metadata, located

    def _entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, shape = self._string(), self._numbers("Q", self._number("I"))[::-1]
        return name, shape, self._number("I"), self._number("Q")

    def _locate(self, name: str, shape: tuple[int, ...], number: int, offset: int) -> StoredTensor:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if number not in GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{self._path}: {name} has type {number}, which the gguf package doesn't know; "
                "upgrade that package, or use another kind of file, such as Q4_K_M"
            )
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if not 1 <= len(shape) <= 4 or 0 in shape or shape[-1] % block:
            raise damaged(self._path, f"{name} can't be {kind.name} of shape {list(shape[:5])}")
        nbytes = prod(shape) // block * block_bytes
        return StoredTensor(name, kind.name, shape, self._path, offset, nbytes)

    def _value(self, kind: int) -> Any:
        if kind == _FLOAT32:  # The shortest decimal: 1e-05, and not 9.99999974e-06.
            return float(str(np.float32(self._number("f"))))
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number("I"), self._count())

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise damaged(self._path, f"its metadata has a value of type {kind}")
        return list(self._numbers(_NUMBERS[kind], count))

    def _count(self) -> int:
        count: int = self._number("Q")
        if count > len(self._data) - self._at:
            raise damaged(self._path, f"its header counts {count:,} items, more than it can hold")
        return count

    def _string(self) -> str:
        start = self._at + _LENGTH.size
        self._at = start + _LENGTH.unpack_from(self._data, self._at)[0]
        if self._at > len(self._data):
            raise damaged(self._path, "its header runs past its end")
        return self._data[start : self._at].decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        numbers = struct.unpack_from(f"<{count}{code}", self._data, self._at)
        self._at += count * struct.calcsize(f"<{code}")
        return numbers
