"""`mtp.load_head`: telling which kind of drafter a source holds, and loading it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Unpack

from transformers import PreTrainedModel

from mtp.block.host import on_host
from mtp.checkpoint import loading as mtp_heads
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.finding import BundledDrafterError, find_head
from mtp.checkpoint.layout import Layout, NoHeadError
from mtp.checkpoint.location import HubOptions, check_hub_options
from mtp.checkpoint.shipped import head_for_name
from mtp.draft.dflash import StoredDFlash, StoredDSpark
from mtp.draft.eagle3 import StoredEagle3
from mtp.draft.head import AnyHead
from mtp.draft.model import DraftModel
from mtp.draft.stored import StoredDrafter
from mtp.draft.stored_model import Shape, StoredModel, loaded_model
from mtp.errors import CheckpointError
from mtp.model.spec import ModelSpec
from mtp_kernels.backend import Backend

Source = str | os.PathLike[str]

# Those that are known by their files. A model is a drafter only by being smaller than the base.
KINDS: tuple[type[StoredDrafter], ...] = (StoredEagle3, StoredDFlash, StoredDSpark)


def load_head(
    base: PreTrainedModel,
    source: Source | PreTrainedModel | None = None,
    backend: Backend = "auto",
    convention: str | None = None,
    *,
    draft_vocab: int | None = None,
    revision: str | None = None,
    **hub: Unpack[HubOptions],
) -> AnyHead:
    """Load what drafts for `base`: an MTP head, a published drafter, or a smaller model.

    `source` is a folder, a file or a hub id, at `revision`. A model, a bundle or an adapter stands
    for its MTP head if that fits the base, and otherwise drafts as a smaller model, which may also
    be one that is loaded. Without `source`, the head is the base's own, or else one that we ship.
    `convention` is "ernie", "paddle" or "vllm-legacy", and overrides an MTP head's config. With
    `draft_vocab`, a head drafts only so many of the first token ids, and the special tokens.
    `token`, `cache_dir`, `local_files_only`, `force_download` and `subfolder` are as in
    `from_pretrained`.
    """
    return Loader(source, backend, convention, draft_vocab, revision, hub)(base)


def published_drafter(
    source: Source, revision: str | None = None, **hub: Unpack[HubOptions]
) -> StoredDrafter | None:
    """Return None for anything that isn't one of `KINDS`."""
    if head_for_name(source):  # That needs no network.
        return None
    if hub.get("force_download"):  # Another kind's loader will download its config again.
        with suppress(CheckpointError):
            if not published_drafter(source, revision, **hub | {"force_download": False}):
                return None
    try:
        checkpoint = Checkpoint(source, revision, **hub)
        if not checkpoint.config:
            return None
    except CheckpointError:  # It may be a GGUF. If not, looking for a head explains the fault.
        return None
    return next(filter(None, (kind.recognise(checkpoint) for kind in KINDS)), None)


def bundled_drafter(folder: Path) -> StoredDrafter | StoredModel:
    if stored := published_drafter(folder) or StoredModel.find(ModelSpec(str(folder))):
        return stored
    raise CheckpointError(
        f"{folder} holds no drafter that is known here; download or copy the bundle again, or "
        "upgrade fused-mtp"
    )


def find_drafter(model: ModelSpec, source: Source | None) -> Layout | StoredDrafter | StoredModel:
    """Choose as `load_head` will for that model, without loading either."""
    if source is not None and (published := published_drafter(source)):
        if base := StoredModel.find(model):
            base.check_drafter(published)
        return published
    spec = ModelSpec(os.fspath(source or ""), trust_remote_code=model.trust_remote_code)
    small = StoredModel.find(spec) if source else None
    base = StoredModel.find(model) if small else None
    try:
        head = find_head(source) if source else find_head(model.source, model.revision)
    except CheckpointError as error:
        if not (small and base) or _stands_for_its_head(small, base.shape, error):
            if not isinstance(error, BundledDrafterError):
                raise
            return bundled_drafter(error.folder)
    else:
        if not (small and base) or _stands_for_its_head(small, base.shape, None):
            return head
    small.check_against(base)
    return small


def require_mtp_head(source: Source, revision: str | None, command: str) -> None:
    """Looking for an MTP head in a published drafter would end in advice to train one."""
    if stored := published_drafter(source, revision):
        raise CheckpointError(
            f"{stored.checkpoint.source} is a drafter of the kind {stored.kind!r}, and {command} "
            "takes only an MTP head; to draft with it, give it to --head as it is"
        )


def require_a_model(spec: ModelSpec) -> None:
    if stored := published_drafter(spec.source, spec.revision, **spec.hub):
        raise CheckpointError(
            f"{spec.source} is a drafter of the kind {stored.kind!r}, and no whole model; give it "
            "to --head, and the model that it was made for as MODEL"
        )


@contextmanager
def expecting_a_model(spec: ModelSpec) -> Iterator[None]:
    """`require_a_model`, but only after a failure, which saves a request to the hub."""
    try:
        yield
    except ValueError:
        require_a_model(spec)
        raise


@dataclass(frozen=True)
class Loader:
    """The arguments of `load_head`, for any base."""

    source: Source | PreTrainedModel | None = None
    backend: Backend = "auto"
    convention: str | None = None
    draft_vocab: int | None = None
    revision: str | None = None
    hub: HubOptions = field(default_factory=HubOptions)
    trust_remote_code: bool = False  # which only the commands offer

    @on_host()
    def __call__(self, base: PreTrainedModel) -> AnyHead:
        mtp_heads.check_arguments(base, self.draft_vocab)
        check_hub_options(self.hub)
        source = self.source
        if isinstance(source, PreTrainedModel):
            name = source.name_or_path or f"the {type(source).__name__}"
            self._refuse(name, StoredModel.kind, "convention", "draft_vocab", "backend", "revision")
            return loaded_model(source, base, self._spec(name))
        if not isinstance(source, str | os.PathLike | None):
            raise TypeError(
                "source must be a path, a hub id or a transformers model, got "
                f"{type(source).__name__}; of the pair that mtp.load returns, pass the first"
            )
        if source is not None and (stored := published_drafter(source, self.revision, **self.hub)):
            self._refuse(stored.checkpoint.source, stored.kind, "convention")
            return self._following(stored.load(base, self.backend, self.draft_vocab))
        shape = Shape.of(base)
        find = cache(lambda: None if source is None else StoredModel.find(self._spec(source)))
        # A dense sibling's head may have the right width, and so would load.
        if shape.has_experts and (model := find()) and not _stands_for_its_head(model, shape, None):
            return self._smaller(model, base)
        try:
            return mtp_heads.load_head(
                base,
                source,
                self.backend,
                self.convention,
                draft_vocab=self.draft_vocab,
                revision=self.revision,
                **self.hub,
            )
        except CheckpointError as error:
            if (model := find()) is None or _stands_for_its_head(model, shape, error):
                if not isinstance(error, BundledDrafterError):
                    raise
                return replace(self, source=error.folder, revision=None, hub={})(base)
        return self._smaller(model, base)

    def _smaller(self, model: StoredModel, base: PreTrainedModel) -> DraftModel:
        self._refuse(model.spec.source, model.kind, "convention", "draft_vocab", "backend")
        return self._following(model.load(base))

    def _spec(self, source: Source) -> ModelSpec:
        spec = ModelSpec(os.fspath(source), revision=self.revision, hub=self.hub)
        return replace(spec, trust_remote_code=self.trust_remote_code)

    def _refuse(self, name: str, kind: str, *settings: str) -> None:
        for setting in settings:
            if getattr(self, setting) != getattr(Loader, setting):
                raise ValueError(
                    f"{name} is a drafter of the kind {kind!r}, to which {setting} doesn't apply; "
                    "leave that out"
                )

    def _following(self, drafter: DraftModel) -> DraftModel:
        # A drafter may get pickled with its base, and its files are cached by now.
        drafter.reload = replace(self, hub=self.hub | {"token": None, "force_download": False})
        return drafter


def _stands_for_its_head(model: StoredModel, base: Shape, fault: CheckpointError | None) -> bool:
    """Say whether a model was named for its head, whose `fault` is then the thing to report."""
    if model.shape == base:
        return True
    if base.has_experts and not model.shape.has_experts:  # a dense sibling, however wide
        return False
    # A head of another width can't be the base's, whatever else is wrong with it.
    return model.shape.hidden in (None, base.hidden) and not isinstance(fault, NoHeadError)
