"""Where a checkpoint's files are: in a folder, or in one commit of a hub repository."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from typing import TypedDict, Unpack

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

from mtp.checkpoint.gguf_names import names_a_gguf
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


class NoWeightsError(CheckpointError):
    """There are no tensors to read there."""


class GgufError(NoWeightsError):
    def __init__(self, source: str) -> None:
        super().__init__(
            f"{source} is a GGUF, and this takes a transformers checkpoint; give the one that it "
            "was converted from"
        )


class HubOptions(TypedDict, total=False):
    """These mean what they do to `from_pretrained`."""

    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool
    force_download: bool
    subfolder: str | None


class Folder:
    """Files on this machine. They may be links, as in the hub's cache."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self, subfolder: str = "") -> list[str]:
        """List the files of the folder, or of one inside it, as `fetch` takes them."""
        files = filter(Path.is_file, (self.path / subfolder).glob("*"))
        return sorted(path.relative_to(self.path).as_posix() for path in files)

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

    def __init__(self, name: str, revision: str | None, **hub: Unpack[HubOptions]) -> None:
        self._name, self.hub = name, hub
        self._subfolder = PurePosixPath(hub.get("subfolder") or "")
        self._api = HfApi(token=hub.get("token"))
        self._fetched: set[str] = set()
        self.is_reachable = not hub.get("local_files_only")
        with self._explained(CONFIG_FILE, revision):
            super().__init__(self._first_download(revision).parent)
        # A branch may move between two downloads.
        self.commit = self.path.parts[-1 - len(self._subfolder.parts)]

    def names(self, subfolder: str = "") -> list[str]:
        wanted = PurePosixPath(subfolder)
        return [name for name in self._listing if PurePosixPath(name).parent == wanted]

    def has(self, name: str) -> bool:
        return self.is_local(name) or name in self._listing

    def fetch(self, name: str) -> Path:
        with self._explained(name, self.commit):
            return self._download(name, self.commit)

    def header(self, name: str) -> SafetensorsFileMetadata:
        """Read a safetensors file's header without downloading the file."""
        with self._explained(name, self.commit):
            if self.hub.get("local_files_only"):
                raise LocalEntryNotFoundError(name)
            return self._api.parse_safetensors_file_metadata(
                self._name, str(self._subfolder / name), revision=self.commit
            )

    @cached_property
    def _listing(self) -> list[str]:
        with self._explained("its list of files", self.commit):
            try:
                if self.is_reachable:
                    listed = self._api.list_repo_files(self._name, revision=self.commit)
                    return _below(self._subfolder, map(PurePosixPath, listed))
            except _HUB_ERRORS as error:
                if not _is_unreachable(error):
                    raise
                self.is_reachable = False
        return _below(self.path, (path for path in self.path.rglob("*") if path.is_file()))

    def _first_download(self, revision: str | None) -> Path:
        try:
            return self._download(CONFIG_FILE, revision)
        except EntryNotFoundError:
            with suppress(EntryNotFoundError):
                return self._download(ADAPTER_FILE, revision)
            raise

    def _download(self, name: str, revision: str | None) -> Path:
        hub, cache = self.hub, self.hub.get("cache_dir")
        path = hf_hub_download(
            self._name,
            str(self._subfolder / name),
            revision=revision,
            token=hub.get("token"),
            cache_dir=None if cache is None else Path(cache),
            local_files_only=hub.get("local_files_only", False),
            force_download=hub.get("force_download", False) and name not in self._fetched,
        )
        self._fetched.add(name)
        return Path(path)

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
            if self.hub.get("local_files_only"):
                return (
                    f"{where}: {what} is not cached; leave out local_files_only, or give cache_dir"
                )
            return (
                f"{where}: {what} is not cached and the hub can't be reached; "
                "connect to the network, or give a local folder"
            )
        if isinstance(error, EntryNotFoundError):
            return f"{name} has no file {what}; give a complete transformers checkpoint"
        if isinstance(error, SafetensorsParsingError):
            return f"{name}: {what} is not a whole safetensors file; try another revision"
        return explain_refusal(error, name, revision, what)


def explain_refusal(error: BaseException, name: str, revision: str | None, what: str) -> str:
    """Say why the hub gave nothing of a repository, when asked for `what`."""
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no revision {revision!r}; give a branch, a tag or a commit"
    if isinstance(error, HfHubHTTPError) and error.response.status_code not in (401, 403, 404):
        return f"{name}: the hub answered {error.response.status_code} for {what}; try again"
    return (
        f"{name} is neither a folder nor a hub model that you can read; check its spelling, "
        "and run `hf auth login` if it is private or gated"
    )


def _is_unreachable(error: BaseException) -> bool:
    is_failure = isinstance(error, HTTPError | LocalEntryNotFoundError | OfflineModeIsEnabled)
    return is_failure and not isinstance(error, HfHubHTTPError)  # That is an answer.


def _below(folder: PurePath, files: Iterable[PurePath]) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in files if folder in file.parents)


def check_hub_options(hub: HubOptions) -> None:
    if unknown := hub.keys() - HubOptions.__optional_keys__:
        known = ", ".join(sorted(HubOptions.__optional_keys__))
        raise TypeError(f"unexpected argument {min(unknown)!r}; the hub's are revision, {known}")


def locate(
    source: str | os.PathLike[str], revision: str | None, **hub: Unpack[HubOptions]
) -> tuple[Folder, str | None]:
    """Return the place of a folder, a file or a hub id, and for a file, its name."""
    check_hub_options(hub)
    path = Path(source).expanduser()
    if names_a_gguf(source) and not any(path.glob("*.safetensors")):  # Those may be a head's.
        raise GgufError(os.fspath(source))
    if path.is_file():
        return Folder(path.parent), path.name
    if not path.is_dir() and isinstance(source, str):
        return Repository(source, revision, **hub), None
    if not (path := path / (hub.get("subfolder") or "")).is_dir():
        raise CheckpointError(f"{path} does not exist; check its spelling")
    return Folder(path), None
