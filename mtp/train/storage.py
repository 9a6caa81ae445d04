"""Writing a run's files so that a kill, a power cut or a full disk leaves each one whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mtp.head.folder import replacing


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    """torch and safetensors each report a full disk with an error of their own."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"can't write {path} ({cause}); nothing saved is lost, so make room and run the "
            "same command to resume"
        ) from error


@contextmanager
def durably(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` once its bytes are on the disk."""
    with explaining_failure(path), replacing(path) as partial:
        yield partial
        _sync(partial, os.O_RDWR)
    with suppress(OSError):  # Windows and some network disks can't sync a folder.
        _sync(path.parent, os.O_RDONLY)


def write_text(path: Path, text: str) -> None:
    with durably(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, contents: dict[str, Any]) -> None:
    write_text(path, json.dumps(contents, indent=2) + "\n")


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
