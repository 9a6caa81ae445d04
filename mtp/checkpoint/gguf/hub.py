"""A hub repository of GGUF files, which need have no config.json."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import (  # type: ignore[attr-defined]
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,  # of whichever HTTP library this release of the client uses
    OfflineModeIsEnabled,
)

from mtp.checkpoint.location import HubOptions, explain_refusal
from mtp.errors import CheckpointError

_HUB_ERRORS = EntryNotFoundError, HFValidationError, HTTPError, OfflineModeIsEnabled


@dataclass(frozen=True, repr=False)  # The options may hold a token.
class GgufRepository:
    name: str
    revision: str | None
    hub: HubOptions

    def cached_names(self) -> list[str]:
        cache = Path(self.hub.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        root, revision = cache / f"models--{self.name.replace('/', '--')}", self.revision or "main"
        ref = root / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        folder = root / "snapshots" / commit / self._subfolder
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def names(self) -> list[str]:
        """Ask the hub for its list of files."""
        if self.hub.get("local_files_only"):
            raise CheckpointError(self._not_cached("the model"))
        try:
            info = HfApi(token=self.hub.get("token")).model_info(
                self.name, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except _HUB_ERRORS as error:
            raise CheckpointError(self._explain(error, "the model")) from error
        paths, folder = (PurePosixPath(f.rfilename) for f in info.siblings or ()), self._subfolder
        return [str(path.relative_to(folder)) for path in paths if folder in path.parents]

    def fetch(self, names: tuple[str, ...]) -> list[Path]:
        paths, revision, cache = [], self.revision, self.hub.get("cache_dir")
        for name in names:
            whole = self._subfolder / name
            try:
                path = hf_hub_download(
                    self.name,
                    str(whole),
                    revision=revision,
                    token=self.hub.get("token"),
                    cache_dir=None if cache is None else Path(cache),
                    local_files_only=self.hub.get("local_files_only", False),
                    force_download=self.hub.get("force_download", False),
                )
            except _HUB_ERRORS as error:
                raise CheckpointError(self._explain(error, name)) from error
            paths.append(Path(path))
            revision = self.commit_of(paths[-1], name)  # A branch may move meanwhile.
        return paths

    def commit_of(self, fetched: Path, name: str) -> str:
        return fetched.parts[-1 - len((self._subfolder / name).parts)]

    @property
    def _subfolder(self) -> PurePosixPath:
        return PurePosixPath(self.hub.get("subfolder") or "")

    def _not_cached(self, what: str) -> str:
        if self.hub.get("local_files_only"):
            return (
                f"{self.name}: {what} is not cached; leave out local_files_only, or give cache_dir"
            )
        return (
            f"{self.name}: {what} is not cached and the hub can't be reached; "
            "connect to the network, or give a local file"
        )

    def _explain(self, error: BaseException, what: str) -> str:
        if isinstance(error.__cause__, HfHubHTTPError):  # The client wraps some of the answers.
            error = error.__cause__
        if not isinstance(error, HfHubHTTPError | HFValidationError):
            return self._not_cached(what)
        if isinstance(error, EntryNotFoundError):
            return f"{self.name} has no file {what}; choose another kind or revision"
        return explain_refusal(error, self.name, self.revision, what)
