"""Reading one file: JSON, safetensors, or PyTorch's pickle without running its code."""

import json
import math
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mtp.errors import CheckpointError

_MAX_JSON_BYTES = 2**28
_LFS_POINTER = b"version https://git-lfs"
# Under safetensors' names. Any other type holds quantised values, or token ids.
FLOAT_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str
    blocks: tuple[str, int] | None = None  # If it is decoded from a GGUF's: their type and bytes.

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def read_json(path: Path) -> dict[str, Any]:
    _refuse_pointer(path)
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of 256 MiB; copy it again")
    try:
        contents = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); copy it again") from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} does not hold a JSON object; copy it again")
    return contents


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            self.is_mlx = (file.metadata() or {}).get("format") == "mlx"
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            self.header = {
                name: TensorInfo(tuple(part.get_shape()), part.get_dtype())
                for name, part in parts.items()
            }

    def read(self, name: str) -> Tensor:
        """Map a tensor. Each has its own mapping, so its pages are released with it."""
        return self.read_all([name])[name]

    def read_all(self, names: Iterable[str]) -> dict[str, Tensor]:
        with self._open() as file:
            return {name: file.get_tensor(name) for name in names}

    def _open(self) -> Any:
        try:
            return safe_open(self._path, "pt")
        except SafetensorError as error:
            if self._path.suffix not in (".safetensors", ""):  # The hub's blobs have no suffix.
                raise CheckpointError(
                    f"{self._path} is not a safetensors, .bin, .pt or .pth file; give one of "
                    "those, or the checkpoint's folder"
                ) from error
            raise CheckpointError(
                f"{self._path} is truncated or not a safetensors file ({error}); "
                "download or copy it again"
            ) from error


class PickleFile:
    is_mlx = False

    def __init__(self, path: Path) -> None:
        try:
            stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{path} holds more than plain tensors, and reading it could run code; if you "
                "trust it, load it yourself and save its tensors as safetensors"
            ) from error
        except Exception as error:  # A damaged pickle can raise anything.
            raise CheckpointError(
                f"{path} is truncated or not a PyTorch file; download or copy it again"
            ) from error
        if not isinstance(stored, Mapping):
            raise CheckpointError(f"{path} does not hold named tensors; save a state_dict")
        self._tensors = _flatten(stored)
        types = {dtype: name for name, dtype in FLOAT_TYPES.items()}
        self.header = {
            name: TensorInfo(tuple(tensor.shape), types.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._tensors.items()
        }

    def read(self, name: str) -> Tensor:
        return self._tensors[name].detach()

    def read_all(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.read(name) for name in names}


WeightsFile = SafetensorsFile | PickleFile


def is_pickle(name: str) -> bool:
    return name.endswith((".bin", ".pt", ".pth"))


def open_weights(path: Path) -> WeightsFile:
    _refuse_pointer(path)
    return PickleFile(path) if is_pickle(path.name) else SafetensorsFile(path)


def _flatten(stored: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Find the tensors, which a training script may have put one level down."""
    tensors = {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}
    for key in ("state_dict", "model", "module"):
        if not tensors and isinstance(inner := stored.get(key), Mapping):
            tensors = {str(n): value for n, value in inner.items() if isinstance(value, Tensor)}
    return tensors


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(
                f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull` there"
            )
