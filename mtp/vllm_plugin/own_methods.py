"""vLLM's own methods, for the drafters that aren't MTP heads. The plugin plays no part in them."""

import re
from typing import Any

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.gguf.checkpoint import family_for
from mtp.checkpoint.settings import declared_layers, model_type_of
from mtp.draft.stored import StoredDrafter
from mtp.draft.stored_model import StoredModel
from mtp.errors import CheckpointError
from mtp.model.spec import ModelSpec

# vLLM goes by these in a draft model's name, whatever method it is told.
_METHOD_IN_A_NAME = re.compile("eagle-|eagle3|dflash|dspark", re.IGNORECASE)


def own_method(drafter: StoredDrafter | StoredModel, base: ModelSpec) -> dict[str, Any]:
    if isinstance(drafter, StoredDrafter):
        return drafter.vllm_method() | {"model": drafter.checkpoint.address}
    files, remedy = drafter.files, "or serve both with `mtp serve`"
    if not isinstance(files, Checkpoint) or drafter.is_adapter:
        raise CheckpointError(
            f"{drafter.spec.source} is a GGUF or an adapter; give vLLM a whole checkpoint to draft "
            f"with, {remedy}"
        )
    if declared_layers(files.config) or family_for(model_type_of(files.config)):
        raise CheckpointError(
            f"vLLM would take the MTP head of {files.source}, and not the model, as it does for "
            f"any of that family; give a head for the model, {remedy}"
        )
    if word := _METHOD_IN_A_NAME.search(files.address):
        raise CheckpointError(
            f"vLLM would choose another method for the {word[0]!r} in {files.address}; give the "
            "model under another path"
        )
    method: dict[str, Any] = {"method": "draft_model", "model": files.address}
    stored = StoredModel.find(base)
    if stored and stored.settings.get("vocab_size") != drafter.settings.get("vocab_size"):
        method["use_heterogeneous_vocab"] = True  # Without it, vLLM refuses even other padding.
    return method
