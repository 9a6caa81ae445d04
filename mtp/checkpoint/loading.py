"""Finding a head for a base model, and fitting it to that base."""

import os
import warnings
from dataclasses import replace
from functools import partial
from typing import Unpack

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mtp.checkpoint.base import (
    draft_format_for,
    end_tokens,
    fields_from_base,
    final_norm,
    input_embeddings,
    shared_matrices,
)
from mtp.checkpoint.finding import find_for_base
from mtp.checkpoint.following import Follower
from mtp.checkpoint.identity import Kinship, compare, fingerprint
from mtp.checkpoint.layout import Layout, LoadedBase, empty_head, find_layout
from mtp.checkpoint.location import HubOptions
from mtp.checkpoint.reading import read_layout, stored_embeddings
from mtp.checkpoint.settings import folder_config
from mtp.errors import CheckpointError
from mtp.head.folder import BASE_GAIN
from mtp.head.layer_reader import drafts_eagerly
from mtp.head.module import Head
from mtp.head.vocabulary import by_rank
from mtp_kernels.backend import Backend, resolve_backend


def load_head(
    base: PreTrainedModel,
    source: str | os.PathLike[str] | None = None,
    backend: Backend = "auto",
    convention: str | None = None,
    *,
    draft_vocab: int | None = None,
    revision: str | None = None,
    **hub: Unpack[HubOptions],
) -> Head:
    """Load an MTP head, which shares the storage of `base`'s embeddings and output layer.

    The arguments are those of `mtp.load_head`.
    """
    check_arguments(base, draft_vocab)
    try:
        embeddings, output = (matrix.detach() for matrix in shared_matrices(base))
    except CheckpointError:
        if source is None:  # If it has no head anyway, that is the error.
            find_for_base(base, input_embeddings(base), None, revision, find_layout, **hub)
        raise
    if backend != "auto":  # That can't fail, and would compile kernels that may not be needed.
        resolve_backend(backend, output)
    if len(embeddings) < len(output):
        raise CheckpointError(
            f"the model has {len(embeddings)} embeddings and {len(output)} logits; "
            "make them agree with model.resize_token_embeddings"
        )
    fields = fields_from_base(base, (embeddings, output))
    read = partial(find_layout, base=LoadedBase(base.config.to_dict(), fields))
    layout = find_for_base(base, embeddings, source, revision, read, **hub)
    where = layout.checkpoint.source
    check_base(layout, embeddings, output)
    config = replace(layout.config.with_convention(convention), vocab_size=len(output))
    format = draft_format_for(base)
    # Drafting then reads only copies, so the head's own matrices needn't be widened.
    is_copied = format is not None and not drafts_eagerly(config)
    stored = read_layout(layout, output, is_copied and output.dtype == torch.float32)
    _warn_of_adapters(base)
    if config.vocab_size != layout.config.vocab_size:  # The rows to sample follow the size.
        config = replace(config, base_fingerprint=fingerprint(embeddings, len(output)))

    state = stored.state
    if "final_gain" not in state:
        state["final_gain"] = base_norm(where, base).to(output, copy=True)
    if config.hidden_before_norm:
        state[BASE_GAIN] = base_norm(where, base).to(output)
    head = empty_head(config)
    head.load_state_dict(state, assign=True)
    head.embeddings, head.output, head.backend = embeddings, output, backend
    head.follow, head.draft_format = Follower(base), format
    if draft_vocab is not None:
        head.set_draft_vocab(by_rank(draft_vocab, len(output), end_tokens(base)))
    elif stored.draft_vocab is not None:
        kept = stored.draft_vocab[stored.draft_vocab < len(output)]
        head.set_draft_vocab(kept if len(kept) else None)
    return head


def check_arguments(base: object, draft_vocab: int | None) -> None:
    if draft_vocab is not None and (type(draft_vocab) is not int or draft_vocab < 1):
        raise ValueError(
            f"draft_vocab must be a number of tokens, 1 or more, got {draft_vocab!r}; give a list "
            "of ids to head.set_draft_vocab"
        )
    if not isinstance(base, nn.Module):
        shown = repr(os.fspath(base)) if isinstance(base, str | os.PathLike) else "HEAD"
        raise TypeError(
            f"load_head takes the loaded model first, got {type(base).__name__}; call "
            f"mtp.load_head(AutoModelForCausalLM.from_pretrained(MODEL), {shown})"
        )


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


def check_base(layout: Layout, embeddings: Tensor, output: Tensor) -> None:
    where, config = layout.checkpoint.source, layout.config
    kinship, made_for = _kinship(layout, embeddings)
    vocab_size, hidden_size = output.shape
    # No tensor of a head depends on the vocabulary, so the same base may be padded or extended.
    is_resized = made_for not in (vocab_size, len(embeddings))
    if hidden_size != config.hidden_size or (is_resized and kinship in ("other", "unknown")):
        name = config.base_model if folder_config(layout.checkpoint) else ""
        remedy = "use that model, or train a head for this one with `mtp train`"
        if hidden_size == config.hidden_size and kinship == "unknown":
            remedy += ". If this is that model resized, give the checkpoint that the head came from"
        raise CheckpointError(
            f"{where} was made for {name or 'a model'} with a vocabulary of {made_for} and hidden "
            f"size {config.hidden_size}, but this one has {vocab_size} and {hidden_size}; {remedy}"
        )
    if kinship in ("tuned", "other"):
        differ = "differ" if kinship == "tuned" else "differ entirely"
        warnings.warn(
            f"{where} was made for a model whose weights {differ} from this one's. The text will "
            "be the same, but a head trained for this model with `mtp train` may be faster.",
            stacklevel=5,
        )


def _warn_of_adapters(base: PreTrainedModel) -> None:
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    if any(hasattr(layer, "base_layer") and not layer.merged for layer in layers):
        warnings.warn(
            "An adapter changes the model's embeddings or lm_head, and the head shares them "
            "without it. The text will be the same, but more drafts may be accepted after "
            "merge_and_unload().",
            stacklevel=5,
        )


def base_norm(where: str, base: PreTrainedModel) -> Tensor:
    gain = final_norm(base)
    if gain is None:
        raise CheckpointError(
            f"{where}: the head needs tensor 'model.norm.weight', and the model has no such norm "
            "to share; give the whole checkpoint that the head came with, or the model it is for"
        )
    return gain.detach()
