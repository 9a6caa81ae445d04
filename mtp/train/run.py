"""A training run from start to finish, in a folder that it can resume from."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.checkpoint.identity import same_fingerprint
from mtp.head.folder import replacing
from mtp.head.module import Head
from mtp.head.vocabulary import most_frequent
from mtp.train.corpus import end_token_ids, plan_shards, write_corpus
from mtp.train.start import new_head
from mtp.train.trainer import Trainer

RUN_FORMAT_VERSION = 1
RECORD_FILE = "training.json"
DRAFT_VOCAB_SIZE = 16384
_SECONDS_BETWEEN_SAVES = 60


@dataclass(frozen=True)
class Settings:
    tokens: int
    epochs: int
    seed: int


def train(
    base: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    settings: Settings,
    command: str,
    progress: Progress,
) -> dict[str, Any]:
    """Write a corpus, train a head on it, save that in `folder`, and return the run's record."""
    with torch.random.fork_rng([base.device] if base.device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        head = new_head(base)
    work = _claim(folder, settings, head, _precision(base))

    plan = plan_shards(settings.tokens, head.config.max_position_embeddings)
    corpus_tokens = sum(rows * length for rows, length in plan)
    writing = progress.add_task("Writing the corpus", total=corpus_tokens)
    shards = write_corpus(
        base,
        tokenizer,
        work / "corpus",
        plan,
        settings.seed,
        lambda tokens: progress.advance(writing, tokens),
    )
    trainer = Trainer(head, shards, settings.epochs, settings.seed)
    _fit(trainer, work / "state.pt", progress)

    record = {
        "command": command,
        "corpus_tokens": corpus_tokens,
        "steps": trainer.total_steps,
        "held_out_acceptance": trainer.held_out_acceptance(),
    }
    if head.config.vocab_size > DRAFT_VOCAB_SIZE:
        vocab = most_frequent(trainer.token_counts, DRAFT_VOCAB_SIZE, end_token_ids(base))
        head.set_draft_vocab(vocab.token_ids)
    head.set_draft_int8(True)
    for parameter in head.parameters():
        parameter.data = parameter.data.bfloat16()
    head.save_pretrained(folder)
    _write_json(folder / RECORD_FILE, record)
    return record


def _fit(trainer: Trainer, state: Path, progress: Progress) -> None:
    if state.exists():
        trainer.load(state)
    task = progress.add_task("Training", total=trainer.total_steps, completed=trainer.steps_done)
    saved = time.monotonic()
    while trainer.steps_done < trainer.total_steps:
        loss = trainer.step()
        progress.update(task, advance=1, description=f"Training, loss {loss:.2f}")
        if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
            trainer.save(state)
            saved = time.monotonic()
    trainer.save(state)


def _precision(base: PreTrainedModel) -> str:
    dtype = str(base.dtype).removeprefix("torch.")
    return f"quantised {dtype}" if getattr(base.config, "quantization_config", None) else dtype


def _claim(folder: Path, settings: Settings, head: Head, precision: str) -> Path:
    """Return the run's work folder, after making sure that no other work would be overwritten."""
    work = folder / "run"
    identity = work / "run.json"
    wanted = {
        "format_version": RUN_FORMAT_VERSION,
        "base_fingerprint": head.config.base_fingerprint,
        "precision": precision,
        **asdict(settings),
    }
    if not identity.exists():
        if folder.exists() and any(path != work for path in folder.iterdir()):
            raise FileExistsError(f"{folder} is not empty and holds no run; choose another --out")
        work.mkdir(parents=True, exist_ok=True)
        _write_json(identity, wanted)
        return work
    stored = json.loads(identity.read_text())
    if stored["format_version"] != RUN_FORMAT_VERSION:
        raise ValueError(f"{folder} holds a run from a newer release; upgrade fused-mtp")
    if not same_fingerprint(stored["base_fingerprint"], head.config.base_fingerprint):
        raise FileExistsError(f"{folder} holds a run for another model; choose another --out")
    if stored["precision"] != precision:
        raise FileExistsError(
            f"{folder} holds a run with a {stored['precision']} base, and this one is "
            f"{precision}; load it in the same way to resume, or choose another --out"
        )
    flags = [
        f"--{name} {stored[name]}" for name in asdict(settings) if stored[name] != wanted[name]
    ]
    if flags:
        raise FileExistsError(
            f"{folder} holds a run with {' '.join(flags)}; pass the same to resume it, "
            "or choose another --out"
        )
    return work


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(contents, indent=2) + "\n")
