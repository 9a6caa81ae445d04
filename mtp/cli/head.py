"""Finding the head that a command drafts with, if the model has one."""

import argparse
import shlex
import warnings

from transformers import PreTrainedModel

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.layout import NoHeadError
from mtp.checkpoint.loading import load_head
from mtp.checkpoint.settings import declared_layers
from mtp.cli.options import base_option_words
from mtp.head.module import Head


def head_if_any(base: PreTrainedModel, arguments: argparse.Namespace) -> Head | None:
    """Return None only if no head was named, and the model neither has nor promises one."""
    try:
        return load_head(base, arguments.head, arguments.backend)
    except NoHeadError:
        if arguments.head is not None or _promises_a_head(base):
            raise
        return None


def suggest_training(arguments: argparse.Namespace) -> None:
    warnings.warn(
        f"{arguments.model} has no MTP head, so it runs without one. For more speed, "
        f"{how_to_train(arguments)}.",
        stacklevel=1,
    )


def how_to_train(arguments: argparse.Namespace) -> str:
    command = shlex.join(["mtp", "train", arguments.model, *base_option_words(arguments)])
    return f"train one with `{command} --out DIR`, and give --head DIR"


def _promises_a_head(base: PreTrainedModel) -> bool:
    stored = Checkpoint(str(base.name_or_path), base.config._commit_hash).config
    return bool(declared_layers(base.config.to_dict()) or declared_layers(stored))
