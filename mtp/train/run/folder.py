"""A run's folder: what it takes to resume the run, and which of the files there are its own."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from filelock import FileLock, Timeout

from mtp.files import contents, write_text, writing
from mtp.head.folder import CONFIG_FILE, WEIGHTS_FILE

RUN_FORMAT_VERSION = 3
HEAD_FILES = (WEIGHTS_FILE, CONFIG_FILE)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / "run"
        self.corpus, self.state = self.work / "corpus", self.work / "state.pt"
        self.manifest = self.work / "run.json"
        self._lock = self.work / "lock"

    def check_usable(self) -> None:
        """Make sure that the folder holds a run or nothing."""
        if self.path.is_file():
            raise FileExistsError(f"{self.path} is a file; give a folder as --out")
        if self.path.exists() and not self.manifest.exists() and not self._is_unused():
            raise FileExistsError(
                f"{self.path} is not empty and holds no run; choose another --out"
            )
        if self.manifest.exists():
            self.read()  # Another program's run.json is refused before anything is made.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of a usable folder."""
        self.check_usable()
        self.corpus.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self._lock).acquire(timeout=0)
        except Timeout:
            raise FileExistsError(
                f"another `mtp train` is running in {self.path}; stop it, or choose another --out"
            ) from None
        with held:
            yield

    def read(self) -> dict[str, Any]:
        """Return the manifest: what the run was started with, and how far it has come."""
        try:
            stored: dict[str, Any] = json.loads(self.manifest.read_bytes())
            is_newer = stored["format_version"] > RUN_FORMAT_VERSION
            if not is_newer:
                _ = stored["base_fingerprint"], stored["tokens"], stored["epochs"]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.manifest} is damaged; restore it, or choose another --out"
            ) from error
        if is_newer:
            raise ValueError(f"{self.path} holds a run from a newer release; upgrade fused-mtp")
        return stored

    def note(self, **changes: Any) -> None:
        stored = self.read() if self.manifest.exists() else {}
        write_text(self.manifest, json.dumps(stored | changes, indent=2) + "\n")

    def amounts_in_training(self) -> dict[str, Any]:
        """Return the tokens and epochs of a run whose training has begun."""
        if not (self.state.exists() and self.manifest.exists()):
            return {}
        return {name: self.read()[name] for name in ("tokens", "epochs")}

    def has_fp32_base(self) -> bool:
        return self.manifest.exists() and self.read().get("precision") == "float32"

    def read_state(self) -> dict[str, Any] | None:
        if not self.state.exists():
            return None
        try:
            return dict(torch.load(self.state, map_location="cpu", weights_only=True))
        except (EOFError, OSError, RuntimeError, UnpicklingError) as error:
            raise ValueError(
                f"{self.state} is damaged; delete it to train again on the corpus"
            ) from error

    def write_state(self, state: dict[str, Any]) -> None:
        # Through a Python file, a failure keeps its cause.
        with writing(self.state) as staged, staged.open("wb") as file:
            torch.save(state, file)

    def is_finished(self) -> bool:
        """Whether the run has ended, and the folder still has a head, whoever saved it."""
        has_files = all(path.exists() for path in (self.state, self.path / WEIGHTS_FILE))
        return has_files and bool(self.read()["is_finished"])

    def check_head_is_ours(self) -> None:
        if names := [name for name in HEAD_FILES if self._is_foreign(name)]:
            raise FileExistsError(
                f"{self.path} has a {' and a '.join(names)} that this run is not known to have "
                "written; move the head there to another folder, and run the same command"
            )

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yield a folder whose files then go into the run's, replacing only those that it wrote."""
        with writing(self.path, "folder") as staged:
            yield staged
            digests = self.read()["outputs"]
            for file in contents(staged):
                if not self._is_foreign(file.name):
                    # Both are noted, as a kill may come before the new one is in place.
                    old = self.path / file.name
                    digests[file.name] = [digest(path) for path in (old, file) if path.exists()]
                    continue
                if file.name in HEAD_FILES:
                    self.check_head_is_ours()
                warnings.warn(
                    f"{self.path / file.name} may have been edited, so it is kept, and describes "
                    "the earlier head; rename it to have it written anew.",
                    stacklevel=1,
                )
                file.unlink()
            self.note(outputs=digests)

    def _is_foreign(self, name: str) -> bool:
        path, ours = self.path / name, self.read()["outputs"].get(name, ())
        return path.exists() and not (path.is_file() and digest(path) in ours)

    def _is_unused(self) -> bool:
        """A run that was stopped before it had a manifest leaves its lock and an empty corpus."""

        def is_empty(path: Path) -> bool:
            return not (contents(path) if path.is_dir() else path.stat().st_size)

        if not self.work.is_dir():
            return not contents(self.path)
        inside = all(p in (self.corpus, self._lock) and is_empty(p) for p in contents(self.work))
        return inside and contents(self.path) == [self.work]


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
