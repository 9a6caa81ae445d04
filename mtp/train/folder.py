"""A run's folder: whose it is, and what it would take to resume it."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from transformers import PreTrainedModel

from mtp.checkpoint.identity import same_fingerprint
from mtp.data.sources import address
from mtp.head.config import HeadConfig
from mtp.train.settings import Settings
from mtp.train.storage import write_json
from mtp.train.team import Team

RUN_FORMAT_VERSION = 2
_NEW_IN_FORMAT_2: dict[str, Any] = {"data": [], "init": None, "shards": None}
_DECIDE_THE_TEXT = ("seed", "data")
_DECIDE_THE_TRAINING = ("tokens", "epochs", "init")
# How far the same base's states may be apart on two devices.
_FP32_ROUNDING, _HALF_ROUNDING = 0.01, 0.1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / "run"
        self.corpus, self.state = self.work / "corpus", self.work / "state.pt"
        self._identity = self.work / "run.json"

    @contextmanager
    def claimed(
        self,
        base: PreTrainedModel,
        config: HeadConfig,
        signature: list[float],
        settings: Settings,
        team: Team,
    ) -> Iterator[None]:
        """Keep other runs out, after making sure that no other work would be overwritten.

        `signature` is a sample of the base's states.
        """
        lock = FileLock(self.work / "lock")
        try:
            if team.leads:
                self._lock(lock)
                self._claim(base, config, signature, settings)
            team.gather(None)
            if not self._identity.exists():
                raise FileNotFoundError(
                    f"this machine can't see the run in {self.path}; give an --out on a disk "
                    "that all machines share"
                )
            yield
        finally:
            lock.release()

    def shards_in_training(self) -> list[int] | None:
        """Return the corpus's shards once training has begun, after which it must not grow."""
        shards: list[int] | None = self._read()["shards"]
        return shards if self.state.exists() else None

    def amounts_in_training(self) -> dict[str, Any]:
        """Return the tokens and epochs of a run whose training has begun."""
        stored = self._read() if self.state.exists() and self._identity.exists() else {}
        return {name: stored[name] for name in ("tokens", "epochs") if name in stored}

    def note_shards(self, shards: list[int]) -> None:
        write_json(self._identity, self._read() | {"shards": shards})

    def _lock(self, lock: FileLock) -> None:
        if self.path.is_file():
            raise FileExistsError(f"{self.path} is a file; give a folder as --out")
        has_others = self.path.exists() and any(p != self.work for p in self.path.iterdir())
        if has_others and not self._identity.exists():
            raise FileExistsError(
                f"{self.path} is not empty and holds no run; choose another --out"
            )
        self.corpus.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise FileExistsError(
                f"another `mtp train` is running in {self.path}; stop it, or choose another --out"
            ) from None

    def _claim(
        self, base: PreTrainedModel, config: HeadConfig, signature: list[float], settings: Settings
    ) -> None:
        dtype = str(base.dtype).removeprefix("torch.")
        is_quantised = getattr(base.config, "quantization_config", None)
        wanted = {
            "format_version": RUN_FORMAT_VERSION,
            "base_fingerprint": config.base_fingerprint,
            "base_signature": signature,
            "precision": f"quantised {dtype}" if is_quantised else dtype,
            "tokens": settings.tokens,
            "epochs": settings.epochs,
            "seed": settings.seed,
            "data": [address(source) for source in settings.data],
            "init": settings.init and address(settings.init),
            "shards": None,
        }
        if self._identity.exists():
            stored = self._read()
            has_text = self.state.exists() or any(self.corpus.glob("*.safetensors"))
            if has_text:  # A run that failed at once, as from a mistyped --data, binds nothing.
                self._compare(stored, wanted)
            wanted["shards"] = stored["shards"]
        write_json(self._identity, wanted)
        for leftover in (*self.corpus.glob("*.partial"), *self.corpus.glob(".tmp*")):
            leftover.unlink()

    def _compare(self, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
        def refuse(what: str, remedy: str = "") -> FileExistsError:
            return FileExistsError(f"{self.path} holds a run {what}; {remedy}choose another --out")

        def flags(names: tuple[str, ...]) -> str:
            return " ".join(_flag(n, stored[n]) for n in names if stored[n] != wanted[n])

        if not same_fingerprint(stored["base_fingerprint"], wanted["base_fingerprint"]):
            raise refuse("for another model")
        if stored["precision"] != wanted["precision"]:
            raise refuse(
                f"with a {stored['precision']} base, and this one is {wanted['precision']}",
                "load it in the same way to resume, or ",
            )
        ours = wanted["base_signature"]
        rounding = _FP32_ROUNDING if wanted["precision"] == "float32" else _HALF_ROUNDING
        if math.dist(stored.get("base_signature", ours), ours) > rounding * math.hypot(*ours):
            raise refuse("for another fine-tune of this model", "to repair its head with --init, ")
        if others := flags(_DECIDE_THE_TEXT):
            raise refuse(f"with {others}", "pass the same to resume it, or ")
        if self.state.exists() and (others := flags(_DECIDE_THE_TRAINING)):
            raise refuse(
                f"with {others}",
                f"pass the same to resume it, delete {self.state} to train anew on its corpus, or ",
            )

    def _read(self) -> dict[str, Any]:
        try:
            stored: dict[str, Any] = _NEW_IN_FORMAT_2 | json.loads(self._identity.read_text())
            is_newer = stored["format_version"] > RUN_FORMAT_VERSION
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self._identity} is damaged; restore it, or choose another --out"
            ) from error
        if is_newer:
            raise ValueError(f"{self.path} holds a run from a newer release; upgrade fused-mtp")
        return stored


def _flag(name: str, value: Any) -> str:
    if value is None or value == []:
        return f"no --{name}"
    return f"--{name} {' '.join(value) if isinstance(value, list) else value}"
