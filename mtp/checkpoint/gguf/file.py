"""One model's metadata and tensors, from a file or from the parts of a split one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from mtp.checkpoint.gguf.header import StoredTensor, damaged, read_header
from mtp.errors import CheckpointError

T = TypeVar("T")

LARGEST_SIZE = 1 << 28  # Products of larger ones overflow in torch, even on the meta device.


class GgufFile:
    def __init__(self, paths: Sequence[Path]) -> None:
        headers = [read_header(path) for path in paths]
        self.path, self.metadata = paths[0], headers[0][0]
        self.tensors: dict[str, StoredTensor] = {}
        for number, (path, (metadata, tensors)) in enumerate(zip(paths, headers, strict=True)):
            place = metadata.get("split.no", 0), metadata.get("split.count") or 1
            if place != (number, len(paths)):
                raise CheckpointError(
                    f"{path} has split.no {place[0]} and split.count {place[1]}, against its name; "
                    "keep all parts in one folder, named as NAME-00001-of-00002.gguf is"
                )
            for tensor in tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise damaged(path, f"{tensor.name} is stored twice")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a value, which must be there unless it has a default."""
        value: Any = self.metadata.get(self._full(key), default)
        if value is None:
            raise self.invalid(f"{self._full(key)} is missing")
        if kind in (float, bool) and isinstance(value, int):
            value = float(value) if kind is float else bool(value)
        if not isinstance(value, kind):
            raise self.invalid(f"{self._full(key)} is not of type {kind.__name__}")
        return value

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self.get(key, list)
        if values and not isinstance(values[0], kind):
            raise self.invalid(f"{self._full(key)} is not an array of {kind.__name__}")
        if length not in (None, len(values)):
            raise self.invalid(f"{self._full(key)} has {len(values)} items, not {length}")
        return values

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        if not least <= (value := self.get(key, int, default)) < LARGEST_SIZE:
            raise self.invalid(f"its {key[1:]} is {value}")
        return value

    @property
    def base_layers(self) -> int:
        """An MTP head's layers follow them, and count as blocks."""
        return self.size(".block_count") - self.size(".nextn_predict_layers", 0, least=0)

    @property
    def has_head(self) -> bool:
        prefix = f"blk.{self.base_layers}.nextn."
        return any(name.startswith(prefix) for name in self.tensors)

    @property
    def has_only_head(self) -> bool:
        return self.has_head and not any(name.startswith("blk.0.") for name in self.tensors)

    def has(self, key: str) -> bool:
        return self._full(key) in self.metadata

    def invalid(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {cause}; download the file or convert it again")

    def unsupported(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path}: {cause}; load the original checkpoint instead, quantised if need be"
        )

    def _full(self, key: str) -> str:
        """A key that starts with a dot lies under the architecture's name."""
        return self.get("general.architecture", str) + key if key.startswith(".") else key
