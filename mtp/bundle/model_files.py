"""The files that make a model run, as against those that its training left beside them."""

import json
import re
import shutil
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import read_json
from mtp.errors import CheckpointError
from mtp.head.folder import CONFIG_FILE
from mtp.head.sharing import hub_name

_TEMPLATES = "additional_chat_templates"
_TOKENIZER = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "tokenizer.model.v*", "*.tiktoken"),
    *("chat_template.*", f"{_TEMPLATES}/*.jinja"),
)
_SETTINGS = (
    *(CONFIG_FILE, "config.*.json", "generation_config.json", "*processor_config.json"),
    *("quantize_config.json", "*quant_config.json"),
)
_LICENCES = ("licen[sc]e*", "notice*", "use_policy*", "copying*")
_NAMES_A_PLACE = re.compile(r"(?:^|_)(?:path|file|dir)$")


def fetch_weights(checkpoint: Checkpoint) -> dict[str, Path]:
    """Return the files that transformers would read the weights from."""
    names = set(checkpoint.listed.values())
    if not names or checkpoint.entry_file is None or "transformers_weights" in checkpoint.config:
        raise CheckpointError(
            f"{checkpoint.source} keeps its weights under unusual names; load the model, and save "
            "it with save_pretrained"
        )
    files = {name: checkpoint.folder.fetch(name) for name in names | {checkpoint.entry_file}}
    for name, file in checkpoint.listed.items():
        checkpoint.describe(name, file)
    return files


def tokenizer_files(checkpoint: Checkpoint) -> dict[str, Path]:
    return _with_code(checkpoint, _fetch(checkpoint, _TOKENIZER))


def setting_files(checkpoint: Checkpoint) -> dict[str, Path]:
    return _with_code(checkpoint, _fetch(checkpoint, _SETTINGS)) | licence_files(checkpoint)


def licence_files(checkpoint: Checkpoint) -> dict[str, Path]:
    return _fetch(checkpoint, _LICENCES)


def code_request(files: dict[str, Path]) -> str | None:
    """Name a file that makes transformers run Python code when it is told to trust the model."""
    for name, path in files.items():
        if name.lower().endswith(".json") and any(_auto_maps(read_json(path))):
            return name
    return None


def place(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def drop_local_paths(folder: Path) -> None:
    """transformers notes in some configs where it had loaded from, and never reads that back."""
    for path in folder.glob("*config*.json"):
        if (kept := _without_paths(stored := read_json(path))) != stored:
            path.write_text(json.dumps(kept, indent=2) + "\n")


def _fetch(checkpoint: Checkpoint, patterns: tuple[str, ...]) -> dict[str, Path]:
    folder = checkpoint.folder
    return {
        name: folder.fetch(name)
        for name in folder.names() + folder.names(_TEMPLATES)
        if not name.startswith(".") and any(fnmatch(name.lower(), form) for form in patterns)
    }


def _with_code(checkpoint: Checkpoint, files: dict[str, Path]) -> dict[str, Path]:
    """Add the modules that the configs name, and those that these import, but no other script."""
    configs = [read_json(path) for name, path in files.items() if fnmatch(name, "*config*.json")]
    wanted = set(re.findall(r'"(\w+)\.\w+"', json.dumps(list(_auto_maps(configs)))))
    while wanted:
        name = f"{wanted.pop()}.py"
        if name not in files and checkpoint.folder.has(name):
            files[name] = checkpoint.folder.fetch(name)
            code = files[name].read_text(encoding="utf-8", errors="replace")
            wanted |= set(re.findall(r"(?:from|import)\s+\.(?:\s+import\s+)?(\w+)", code))
    return files


def _auto_maps(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        if isinstance(value.get("auto_map"), dict | list):  # In a vocabulary, it is a token.
            yield value["auto_map"]
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            if isinstance(inner, dict | list):
                yield from _auto_maps(inner)


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(inner) for key, inner in value.items() if not _is_path(key, inner)}


def _is_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not _NAMES_A_PLACE.search(key):
        return False
    has_folder = bool(re.search(r"[/\\]", value))
    # A model's own code may name a part of the model, such as a vision tower, by its hub id.
    is_part = key.endswith("path") and hub_name(value)
    return key.endswith("name_or_path") or (has_folder and not is_part)
