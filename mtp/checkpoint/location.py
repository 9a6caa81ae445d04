"""Where a checkpoint's files are: in a folder, or in one commit of a hub repository."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import (  # type: ignore[attr-defined]
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,  # of whichever HTTP library this release of the client uses
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
    SafetensorsParsingError,
)
from huggingface_hub.utils import SafetensorsFileMetadata  # type: ignore[attr-defined]

from mtp.errors import CheckpointError
from mtp.head.folder import CONFIG_FILE

ADAPTER_FILE = "adapter_config.json"
_HUB_ERRORS = (
    EntryNotFoundError,
    HFValidationError,
    HTTPError,
    OfflineModeIsEnabled,
    SafetensorsParsingError,
)


class Folder:
    """Files on this machine. They may be links, as in the hub's cache."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir() if path.is_file())

    def is_local(self, name: str) -> bool:
        return (self.path / name).is_file()

    def has(self, name: str) -> bool:
        return self.is_local(name)

    def fetch(self, name: str) -> Path:
        if not self.is_local(name):
            raise CheckpointError(f"{self.path} has no file {name}; download or copy it again")
        return self.path / name


class Repository(Folder):
    """A hub repository. `path` is its snapshot in the cache, which fills as files are fetched."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self.is_reachable = True
        with self._explained(CONFIG_FILE, revision):
            super().__init__(_first_download(name, revision).parent)
        self.commit = self.path.name  # A branch may move between two downloads.

    def names(self) -> list[str]:
        return [name for name in self._listing if "/" not in name]

    def has(self, name: str) -> bool:
        return self.is_local(name) or name in self._listing

    def fetch(self, name: str) -> Path:
        with self._explained(name, self.commit):
            return Path(hf_hub_download(self._name, name, revision=self.commit))

    def header(self, name: str) -> SafetensorsFileMetadata:
        """Read a safetensors file's header without downloading the file."""
        with self._explained(name, self.commit):
            return HfApi().parse_safetensors_file_metadata(self._name, name, revision=self.commit)

    @cached_property
    def _listing(self) -> list[str]:
        with self._explained("its list of files", self.commit):
            try:
                return sorted(HfApi().list_repo_files(self._name, revision=self.commit))
            except _HUB_ERRORS as error:
                if not _is_unreachable(error):
                    raise
                self.is_reachable = False
                return super().names()

    @contextmanager
    def _explained(self, what: str, revision: str | None) -> Iterator[None]:
        try:
            yield
        except _HUB_ERRORS as error:
            raise CheckpointError(self._explain(error, what, revision)) from error

    def _explain(self, error: BaseException, what: str, revision: str | None) -> str:
        name = self._name
        if isinstance(error.__cause__, HfHubHTTPError):  # The client wraps some of the answers.
            error = error.__cause__
        if _is_unreachable(error):
            # The config is asked for first, when the name may still be a mistyped path.
            where = f"{name} is not a local path, and as a hub id" if what == CONFIG_FILE else name
            return (
                f"{where}: {what} is not cached and the hub can't be reached; "
                "connect to the network, or give a local folder"
            )
        if isinstance(error, RevisionNotFoundError):
            return f"{name} has no revision {revision!r}; give a branch, a tag or a commit"
        if isinstance(error, EntryNotFoundError):
            return f"{name} has no file {what}; give a complete transformers checkpoint"
        if isinstance(error, SafetensorsParsingError):
            return f"{name}: {what} is not a whole safetensors file; try another revision"
        if isinstance(error, HfHubHTTPError) and error.response.status_code not in (401, 403, 404):
            return f"{name}: the hub answered {error.response.status_code} for {what}; try again"
        return (
            f"{name} is neither a folder nor a hub model that you can read; check its spelling, "
            "and run `hf auth login` if it is private or gated"
        )


def _is_unreachable(error: BaseException) -> bool:
    is_failure = isinstance(error, HTTPError | LocalEntryNotFoundError | OfflineModeIsEnabled)
    return is_failure and not isinstance(error, HfHubHTTPError)  # That is an answer.


def _first_download(name: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(name, CONFIG_FILE, revision=revision))
    except EntryNotFoundError:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(name, ADAPTER_FILE, revision=revision))
        raise


def locate(source: str | os.PathLike[str], revision: str | None) -> tuple[Folder, str | None]:
    """Return the place of a folder, a file or a hub id, and for a file, its name."""
    path = Path(source).expanduser()
    if path.is_file():
        return Folder(path.parent), path.name
    if path.is_dir():
        return Folder(path), None
    if isinstance(source, os.PathLike):
        raise CheckpointError(f"{path} does not exist; check its spelling")
    return Repository(source, revision), None
