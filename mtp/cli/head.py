"""Finding the head that a command drafts with, if the model has one."""

import argparse
import shlex
import warnings
from collections.abc import Callable
from functools import partial

from transformers import PreTrainedModel

from mtp.checkpoint.gguf.finding import DroppedHeadError
from mtp.checkpoint.gguf_names import names_a_gguf
from mtp.checkpoint.layout import LostHeadError, NoHeadError
from mtp.cli.options import NO_HEAD, base_option_words
from mtp.draft.head import AnyHead
from mtp.draft.loading import Loader

OTHER_KINDS = "With no training, --head takes a smaller model of its family, or a published drafter"


def drafting_head(base: PreTrainedModel, arguments: argparse.Namespace) -> AnyHead | None:
    """Load the head that the options ask for, or say how to get one."""
    advise = partial(suggest_training, arguments)
    return head_if_any(base, arguments.head, arguments, arguments.draft_vocab, advise)


def head_if_any(
    base: PreTrainedModel,
    source: str | None,
    arguments: argparse.Namespace,
    draft_vocab: int | None = None,
    on_missing: Callable[[NoHeadError], None] | None = None,
) -> AnyHead | None:
    """Return None for --head none, or if none was asked for and the model has and promises none."""
    if source == NO_HEAD:
        if draft_vocab:
            raise ValueError(f"--draft-vocab is for a head; leave it out, or --head {NO_HEAD}")
        return None
    trust = arguments.trust_remote_code
    try:
        return Loader(source, arguments.backend, None, draft_vocab, trust_remote_code=trust)(base)
    except NoHeadError as error:
        if source is not None or draft_vocab or isinstance(error, LostHeadError):
            raise
        if on_missing:
            on_missing(error)
        return None


def suggest_training(arguments: argparse.Namespace, error: NoHeadError | None = None) -> None:
    if arguments.head == NO_HEAD:
        return
    if isinstance(error, DroppedHeadError):
        warnings.warn(f"{error}. For now it runs without one.", stacklevel=1)
        return
    original = "give --head ORIGINAL if its original checkpoint has a head, or "
    warnings.warn(
        f"{arguments.model} has no MTP head, so it runs without one. For more speed, "
        f"{original * names_a_gguf(arguments.model)}{how_to_train(arguments)}. {OTHER_KINDS}.",
        stacklevel=1,
    )


def how_to_train(arguments: argparse.Namespace) -> str:
    command = shlex.join(["mtp", "train", arguments.model, *base_option_words(arguments)])
    return f"train one with `{command} --out DIR`, and give --head DIR"
