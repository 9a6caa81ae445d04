"""Finding a head for a base model, and fitting it to that base."""

import os
import warnings
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from mtp.checkpoint.base import fields_from_base, final_norm, shared_matrices
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.identity import Kinship, compare, fingerprint
from mtp.checkpoint.layout import Layout, NoHeadError, empty_head, find_layout, no_head
from mtp.checkpoint.reading import read_layout, stored_embeddings
from mtp.checkpoint.settings import declared_layers, folder_config
from mtp.checkpoint.shipped import head_for_embeddings
from mtp.errors import CheckpointError
from mtp.head.module import Head
from mtp_kernels.backend import Backend, resolve_backend


def load_head(
    base: PreTrainedModel,
    source: str | os.PathLike[str] | None = None,
    backend: Backend = "auto",
    convention: str | None = None,
    *,
    revision: str | None = None,
) -> Head:
    """Load a head that shares the storage of `base`'s embeddings and output layer.

    `source` is a head folder, or a checkpoint with a head in it: a folder, a file or a hub id,
    at `revision`. Without it, the head comes from the base's own checkpoint, or else from this
    package. `convention` is "ernie" or "vllm-legacy", and overrides what the head's config says.
    """
    embeddings, output = (matrix.detach() for matrix in shared_matrices(base))
    if backend != "auto":  # That can't fail, and would compile kernels that may not be needed.
        resolve_backend(backend, output)
    if len(embeddings) < len(output):
        raise CheckpointError(
            f"the base has {len(embeddings)} embeddings and {len(output)} logits; "
            "make them agree with base.resize_token_embeddings"
        )
    layout = _find(base, (embeddings, output), source, revision)
    where = layout.checkpoint.source
    _check_base(layout, embeddings, output)
    config = replace(layout.config.with_convention(convention), vocab_size=len(output))
    stored = read_layout(layout, output)
    _warn_of_adapters(base)
    if config.vocab_size != layout.config.vocab_size:  # The rows to sample follow the size.
        config = replace(config, base_fingerprint=fingerprint(embeddings, len(output)))

    state = stored.state
    if "final_gain" not in state:
        state["final_gain"] = _base_norm(where, base).to(output, copy=True)
    head = empty_head(config)
    head.load_state_dict(state, assign=True)
    head.embeddings, head.output, head.backend = embeddings, output, backend
    if stored.draft_vocab is not None:
        kept = stored.draft_vocab[stored.draft_vocab < len(output)]
        head.set_draft_vocab(kept if len(kept) else None)
    return head


def _find(
    base: PreTrainedModel,
    matrices: tuple[Tensor, Tensor],
    source: str | os.PathLike[str] | None,
    revision: str | None,
) -> Layout:
    is_promised = bool(declared_layers(base.config.to_dict()))
    if source is None and not is_promised:
        source = head_for_embeddings(matrices[0])
    if source is None:
        checkpoint = _own_checkpoint(base, revision, is_promised)
    else:
        checkpoint = Checkpoint(source, revision)
    try:
        return find_layout(checkpoint, fields_from_base(base, matrices), base.config.model_type)
    except NoHeadError:
        is_promised = is_promised or bool(declared_layers(checkpoint.config))
        raise no_head(checkpoint.source, is_promised, base.name_or_path or "MODEL") from None


def _own_checkpoint(base: PreTrainedModel, revision: str | None, is_promised: bool) -> Checkpoint:
    if not (name := base.name_or_path):
        raise no_head("this model", is_promised, "MODEL")
    try:
        return Checkpoint(name, revision or getattr(base.config, "_commit_hash", None))
    except CheckpointError as error:
        raise CheckpointError(
            f"can't look for a head in the base's own checkpoint: {error}. Or name a head with "
            "mtp.load_head(base, HEAD), which `mtp train` can make"
        ) from error


def _kinship(layout: Layout, embeddings: Tensor) -> tuple[Kinship, int]:
    """Compare the base with the one that the head was made for, and give that one's vocabulary."""
    config = layout.config
    if folder_config(layout.checkpoint) is not None:
        return compare(config.base_fingerprint, embeddings, config.vocab_size), config.vocab_size
    # The config of a head inside a checkpoint describes the loaded base, so it is no evidence.
    stored = stored_embeddings(layout.checkpoint, layout.files, config.hidden_size)
    if stored is None:
        return "unknown", config.vocab_size
    common = min(len(stored), len(embeddings))
    return compare(fingerprint(stored, common), embeddings, common), len(stored)


def _check_base(layout: Layout, embeddings: Tensor, output: Tensor) -> None:
    where, config = layout.checkpoint.source, layout.config
    kinship, made_for = _kinship(layout, embeddings)
    vocab_size, hidden_size = output.shape
    # No tensor of a head depends on the vocabulary, so the same base may be padded or extended.
    is_resized = made_for not in (vocab_size, len(embeddings))
    if hidden_size != config.hidden_size or (is_resized and kinship in ("other", "unknown")):
        name = config.base_model if folder_config(layout.checkpoint) else ""
        remedy = "use that base, or train a head for this one with `mtp train`"
        if hidden_size == config.hidden_size and kinship == "unknown":
            remedy += ". If this is that base resized, give the checkpoint that the head came from"
        raise CheckpointError(
            f"{where} was made for {name or 'a base'} with a vocabulary of {made_for} and hidden "
            f"size {config.hidden_size}, but this base has {vocab_size} and {hidden_size}; {remedy}"
        )
    if kinship in ("tuned", "other"):
        differ = "differ" if kinship == "tuned" else "differ entirely"
        warnings.warn(
            f"{where} was made for a base whose weights {differ} from this one's. The text will "
            "be the same, but a head trained for this base with `mtp train` may be faster.",
            stacklevel=3,
        )


def _warn_of_adapters(base: PreTrainedModel) -> None:
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    if any(hasattr(layer, "base_layer") and not layer.merged for layer in layers):
        warnings.warn(
            "An adapter changes the base's embeddings or lm_head, and the head shares them "
            "without it. The text will be the same, but more drafts may be accepted after "
            "merge_and_unload().",
            stacklevel=3,
        )


def _base_norm(where: str, base: PreTrainedModel) -> Tensor:
    gain = final_norm(base)
    if gain is None:
        raise CheckpointError(
            f"{where}: tensor 'model.norm.weight' is missing, and the base has no such norm to "
            "share; give the whole checkpoint that the head came with"
        )
    return gain.detach()
