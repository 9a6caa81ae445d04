"""The model that `mtp bundle` puts in a folder, and its head."""

import warnings
from dataclasses import replace
from pathlib import Path

import torch

from mtp.bundle import model_files
from mtp.bundle.merging import merge_adapter
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.finding import HOOK_FILE, bundle_format
from mtp.checkpoint.layout import Layout, NoHeadError
from mtp.checkpoint.loading import check_base
from mtp.checkpoint.location import ADAPTER_FILE
from mtp.checkpoint.reading import stored_embeddings
from mtp.checkpoint.settings import declared_layers, text_settings
from mtp.draft.loading import find_drafter, require_a_model
from mtp.draft.stored import StoredDrafter
from mtp.draft.stored_model import StoredModel
from mtp.head.folder import CONFIG_FILE
from mtp.model.loading import load_model
from mtp.model.pretrained import stored_dtype
from mtp.model.spec import ModelSpec


class WholeModel:
    def __init__(self, spec: ModelSpec) -> None:
        require_a_model(spec)
        self._spec = spec
        named, self.base = spec.checkpoints()
        self.is_adapter = named.folder.has(ADAPTER_FILE)
        if self.is_adapter and "quantization_config" in self.base.config:
            raise ValueError(
                f"an adapter can't be merged into {self.base.source}, which is quantised; name the "
                f"unquantised model as base_model_name_or_path in {ADAPTER_FILE}"
            )
        tokenizer = model_files.tokenizer_files(named)
        if not tokenizer.keys() & {"tokenizer_config.json", "tokenizer.json"}:
            tokenizer = model_files.tokenizer_files(self.base)
        if not tokenizer:
            raise ValueError(
                f"{named.source} has no tokenizer; copy the model's files for it there"
            )
        self._small_files = model_files.setting_files(self.base) | tokenizer
        self.code_request = model_files.code_request(self._small_files)
        if self.base.folder.has(HOOK_FILE) and bundle_format(self.base) is None:
            warnings.warn(f"The model's own {HOOK_FILE} gives way to ours.", stacklevel=1)

    def head(self, source: str | None) -> Layout | StoredDrafter | StoredModel | None:
        """Return None only if no head was named, and the model neither has nor promises one."""
        if source is not None:
            return find_drafter(self._spec, source)
        model_files.fetch_weights(self.base)  # A model whose head we ship is known by them.
        try:
            return find_drafter(self._spec, None)
        except NoHeadError:
            if declared_layers(self.base.config):
                raise
            return None

    def write(self, folder: Path, merged_dtype: str) -> None:
        """Fill an empty folder. An adapter is merged, and the result stored in `merged_dtype`."""
        small_files = dict(self._small_files)
        if self.is_adapter:
            base, _ = load_model(replace(self._spec, device="cpu", dtype=torch.float32))
            is_auto = merged_dtype == "auto"
            merge_adapter(
                base, stored_dtype(self.base) if is_auto else getattr(torch, merged_dtype)
            )
            base.save_pretrained(folder)
            del small_files[CONFIG_FILE]
        else:
            model_files.place(model_files.fetch_weights(self.base), folder)
        model_files.place(small_files, folder)
        model_files.drop_local_paths(folder)


def check_fit(head: Layout, folder: Path) -> None:
    """Make `load_head`'s checks of the model in `folder`, without loading it."""
    model = Checkpoint(folder)
    hidden_size = text_settings(model.config).get("hidden_size", head.config.hidden_size)
    if (embeddings := stored_embeddings(model, model.listed, hidden_size)) is not None:
        check_base(head, embeddings, embeddings)
