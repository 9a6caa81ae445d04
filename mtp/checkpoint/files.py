"""Which file of a checkpoint holds which tensor. Files are fetched and opened only when needed."""

import os
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any, Unpack

from torch import Tensor

from mtp.checkpoint.formats import TensorInfo, WeightsFile, is_pickle, open_weights, read_json
from mtp.checkpoint.location import (
    ADAPTER_FILE,
    GgufError,
    HubOptions,
    NoWeightsError,
    Repository,
    locate,
)
from mtp.errors import CheckpointError
from mtp.head.folder import CONFIG_FILE, WEIGHTS_FILE

INDEX_SUFFIX = ".index.json"
_PICKLE_FILE = "pytorch_model.bin"
# In the order in which transformers looks for them.
_ENTRY_FILES = (
    WEIGHTS_FILE,
    WEIGHTS_FILE + INDEX_SUFFIX,
    _PICKLE_FILE,
    _PICKLE_FILE + INDEX_SUFFIX,
)


class Checkpoint:
    """A folder, a single file or a hub id."""

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None = None, **hub: Unpack[HubOptions]
    ) -> None:
        self.source = os.fspath(source)
        self.folder, self._only_file = locate(source, revision, **hub)
        self.is_one_file = self._only_file is not None
        # The name under which transformers and vLLM load the whole model.
        is_local = not isinstance(self.folder, Repository)
        self.model = str(self.folder.path) if is_local else self.source
        # The same, but good from any working directory.
        self.address = str(self.folder.path.absolute()) if is_local else self.source
        self._opened: dict[str, WeightsFile] = {}
        self._remote_headers: dict[str, dict[str, TensorInfo]] = {}

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of `config.json`, or nothing if there is none."""
        folder = self.folder
        return read_json(folder.fetch(CONFIG_FILE)) if folder.has(CONFIG_FILE) else {}

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The config of a PEFT adapter that is stored without its base."""
        if not self.folder.is_local(ADAPTER_FILE) or (self.config and self.entry_file):
            return None
        path = self.folder.fetch(ADAPTER_FILE)
        adapter = read_json(path)
        if not adapter.get("base_model_name_or_path"):
            raise CheckpointError(f"{path} names no base; set its base_model_name_or_path")
        return adapter

    @cached_property
    def entry_file(self) -> str | None:
        """The weights file or the index that transformers would start from."""
        if self._only_file:
            return self._only_file
        cached = filter(self.folder.is_local, _ENTRY_FILES[:2])
        return next(cached, None) or next(filter(self.folder.has, _ENTRY_FILES), None)

    @cached_property
    def listed(self) -> dict[str, str]:
        """The file of each tensor, according to `entry_file`."""
        entry = self.entry_file
        if entry is None:
            if self.adapter:
                raise CheckpointError(
                    f"{self.source} is a PEFT adapter, without its base's weights or head; give "
                    f"its base, {self.adapter['base_model_name_or_path']}, or a merged model"
                )
            if not self._safetensors_files():
                raise self._no_weights()
            return {}
        if not entry.endswith(INDEX_SUFFIX):
            return dict.fromkeys(self.header(entry), entry)
        index = self.folder.fetch(entry)
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(p, str) for p in places.values()):
            raise CheckpointError(f"{index} has no weight_map of file names; copy it again")
        for file in set(places.values()):
            path = PureWindowsPath(file)  # It knows both separators, and drives.
            if path.anchor or ".." in path.parts:
                raise CheckpointError(
                    f"{index} names {file!r}, which is outside its folder; "
                    "move the file beside the index and name it there"
                )
        return places

    def is_one_shard(self) -> bool:
        """Tell whether the source is a single file out of several that an index lists."""
        if not self._only_file or self._only_file.endswith(INDEX_SUFFIX):
            return False
        files = set(Checkpoint(self.folder.path).listed.values()) if self._has_index() else set()
        return self._only_file in files and len(files) > 1

    def unlisted(self) -> list[tuple[str, str]]:
        """Return the name and file of each stored tensor that `listed` leaves out."""
        return [
            (name, file)
            for file in self._safetensors_files()
            for name in self.header(file)
            if name not in self.listed
        ]

    def header(self, file: str) -> dict[str, TensorInfo]:
        folder = self.folder
        if not isinstance(folder, Repository) or folder.is_local(file) or is_pickle(file):
            return self._open(file).header
        if file not in self._remote_headers:
            self._remote_headers[file] = {
                name: TensorInfo(tuple(info.shape), info.dtype)
                for name, info in folder.header(file).tensors.items()
            }
        return self._remote_headers[file]

    def describe(self, name: str, file: str) -> TensorInfo:
        if not isinstance(self.folder, Repository) and not self.folder.has(file):
            raise CheckpointError(
                f"{self.source}: the index puts tensor {name!r} in {file}, which is absent; "
                "download or copy the checkpoint again"
            )
        if name not in self.header(file):
            raise CheckpointError(
                f"{self.source}: tensor {name!r} is not in {file}, where the index puts it; "
                "download or export the checkpoint again"
            )
        return self.header(file)[name]

    def is_mlx(self, file: str) -> bool:
        return self._open(file).is_mlx

    def read(self, name: str, file: str) -> Tensor:
        """Return a tensor that may be mapped from its file: copy what is to be kept."""
        return self._open(file).read(name)

    def read_all(self, names: list[str]) -> dict[str, Tensor]:
        """Map listed tensors, with one mapping for each file: a model may have many thousands."""
        by_file: dict[str, list[str]] = {}
        for name in names:
            self.describe(name, self.listed[name])
            by_file.setdefault(self.listed[name], []).append(name)
        mapped = (self._open(file).read_all(some) for file, some in by_file.items())
        return {name: tensor for tensors in mapped for name, tensor in tensors.items()}

    def _has_index(self) -> bool:
        return any(self.folder.has(name) for name in _ENTRY_FILES if name.endswith(INDEX_SUFFIX))

    def _open(self, file: str) -> WeightsFile:
        if file not in self._opened:
            self._opened[file] = open_weights(self.folder.fetch(file))
        return self._opened[file]

    def _safetensors_files(self) -> list[str]:
        names = [] if self._only_file else self.folder.names()
        # macOS writes a "._" twin of each file on some disks.
        return [name for name in names if name.endswith(".safetensors") and name[0] != "."]

    def _no_weights(self) -> CheckpointError:
        if isinstance(self.folder, Repository) and not self.folder.is_reachable:
            return NoWeightsError(
                f"{self.source}: the weights are not cached and the hub can't be reached; "
                "connect to the network, or give a local folder"
            )
        if any(name.lower().endswith(".gguf") for name in self.folder.names()):
            return GgufError(self.source)
        return NoWeightsError(
            f"{self.source} has no {WEIGHTS_FILE}, {_PICKLE_FILE} or index of shards; "
            "give a folder with the weights in it, or the weights file itself"
        )
