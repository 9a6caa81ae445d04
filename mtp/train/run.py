"""A training run from start to finish, in a folder that it can resume from."""

import math
import shutil
import time
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.checkpoint.base import fields_from_base
from mtp.head.config import STATIC_ROPE_TYPES, HeadConfig
from mtp.head.folder import CONFIG_FILE, WEIGHTS_FILE
from mtp.head.module import Head
from mtp.head.vocabulary import most_frequent
from mtp.train.author import Author
from mtp.train.fitting import SAVED_DTYPE, Fitting, read_state
from mtp.train.folder import RunFolder
from mtp.train.hardware import free_bytes
from mtp.train.held_out import acceptance
from mtp.train.pieces import Pieces
from mtp.train.repair import continued_head
from mtp.train.report import CARD_FILE, RECORD_FILE, Invocation, model_card
from mtp.train.settings import Settings
from mtp.train.start import new_head
from mtp.train.storage import durably, explaining_failure, write_json, write_text
from mtp.train.team import Team
from mtp.train.trainer import Trainer
from mtp.train.writing import CorpusWriter

DRAFT_VOCAB_SIZE = 16384
CORPUS_SHARE = 0.45  # of the time that is left once the base has loaded
_EXIT_SECONDS = 5.0  # for Python to unload torch, on a busy machine too
_ALONE = Team()


@dataclass(frozen=True)
class Outcome:
    record: dict[str, Any]  # as in RECORD_FILE
    was_finished: bool  # before this command


def train(
    base: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    path: Path,
    settings: Settings,
    invocation: Invocation,
    progress: Progress,
    team: Team = _ALONE,
) -> Outcome | None:
    """Write a corpus, train a head on it, and save that in `path`. The leader gets the outcome."""
    folder, deadline = RunFolder(path), settings.deadline - _EXIT_SECONDS
    with torch.random.fork_rng([base.device] if base.device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        head = new_head(base)
        if settings.init is not None and not folder.state.exists():
            head = continued_head(base, head, settings.init)
    _warn_of_bias(base)
    author = Author(base, free_bytes(base.device, team.on_this_machine))
    writer = CorpusWriter(author, tokenizer, head.config, settings, folder.corpus)

    with folder.claimed(base, head.config, author.signature(), settings, team):
        state = read_state(folder.state)
        if state is not None:
            head = Head(_config_at_start(base, head, state), head.embeddings, head.output)
        now = time.monotonic()
        until = now + CORPUS_SHARE * (deadline - now)
        numbers = writer.write(until, team, progress, folder.shards_in_training())
        shards = writer.open(numbers)
        pieces = Pieces(shards, settings.seed, head.output.device)
        if not (held_out := pieces.held_out()):
            raise _too_little_text(settings)
        if team.leads:
            folder.note_shards(numbers)

        is_repair = settings.init is not None
        trainer = Trainer(head, pieces, settings.epochs, settings.seed, team, is_repair)
        fitting = Fitting(trainer, held_out, folder, team)
        fitting.begin(state, deadline)
        del state
        was_finished = trainer.share_done >= 1
        fitting.run(deadline, progress)
        if not team.leads:
            return None

        if not trainer.steps_done:
            warnings.warn(
                "The time was up before the first step, so this head has its starting weights. "
                "Run the command again with more --minutes to train it.",
                stacklevel=1,
            )
        head.load_state_dict(fitting.best)
        record = {
            "command": invocation.command,
            "corpus_tokens": sum(sum(shard.lengths()) for shard in shards),
            "steps": trainer.steps_done,
            "best_step": fitting.best_step,
            "precision": str(trainer.dtype).removeprefix("torch."),
            "held_out_acceptance": acceptance(head, held_out, deadline - fitting.saving_seconds),
            "curve": [asdict(point) for point in fitting.curve],
        }
        if head.config.vocab_size > DRAFT_VOCAB_SIZE:
            vocab = most_frequent(trainer.token_counts, DRAFT_VOCAB_SIZE, author.end_ids)
            head.set_draft_vocab(vocab.token_ids)
        _save_head(head, folder)
        write_json(path / RECORD_FILE, record)
        write_text(path / CARD_FILE, model_card(head, record, invocation))
        return Outcome(record, was_finished)


def _config_at_start(base: PreTrainedModel, fresh: Head, state: dict[str, Any]) -> HeadConfig:
    """A run goes on with the head that it began with, whatever a new head would be today."""
    if "config" in state:
        return replace(HeadConfig(**state["config"]), base_model=fresh.config.base_model)
    fields = fields_from_base(base)  # In run format 1, it was shaped like the base's blocks.
    rope = fields["rope_parameters"]
    if rope.get("rope_type") not in STATIC_ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        del fields["rope_parameters"]
    return HeadConfig(**fields)


def _too_little_text(settings: Settings) -> ValueError:
    remedies = ["more --minutes"] * (settings.deadline < math.inf)
    remedies += ["more or shorter records in --data"] * bool(settings.data)
    return ValueError(
        "the corpus has too little text both to train on and to hold out; give "
        + " or ".join(remedies or ["more --tokens"])
    )


def _warn_of_bias(base: PreTrainedModel) -> None:
    bias = getattr(base.get_output_embeddings(), "bias", None)
    if bias is not None and bias.any():
        warnings.warn(
            "The base's output layer has a bias, which a head leaves out. The text will be the "
            "same, but fewer drafts may be accepted than the held-out figures say.",
            stacklevel=1,
        )


def _save_head(head: Head, folder: RunFolder) -> None:
    head.set_draft_int8(True)
    for parameter in head.parameters():
        parameter.data = parameter.data.to(SAVED_DTYPE)
    staged = folder.work / "head"
    shutil.rmtree(staged, ignore_errors=True)
    with explaining_failure(staged):
        head.save_pretrained(staged)
    for name in (WEIGHTS_FILE, CONFIG_FILE):
        with durably(folder.path / name) as partial:
            (staged / name).replace(partial)
    staged.rmdir()
