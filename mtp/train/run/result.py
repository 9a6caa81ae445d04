"""Choosing the head that a run ends with, and saving it with its record and its card."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mtp.data.sources import is_local_file, read_data
from mtp.head.module import Head
from mtp.head.sharing import CARD_FILE
from mtp.head.vocabulary import most_frequent
from mtp.train.corpus.shards import NO_RECORD, Microbatch, Shard
from mtp.train.objective.held_out import measure, verdict
from mtp.train.run.folder import RunFolder
from mtp.train.run.loop import SAVED_DTYPE, TrainingLoop
from mtp.train.run.report import RECORD_FILE, Invocation, model_card
from mtp.train.start import trainable_head

_COUNTING_SECONDS = 2.0  # for the records that the corpus had no use for


def draft_vocab(
    counts: Tensor, size: int, always: Iterable[int], initial: dict[str, Any] | None
) -> Tensor | None:
    """An adapted head's keeps its size, and those of its tokens that there is room for."""
    if initial is not None:
        if (old := initial["draft_vocab"]) is None:
            return None
        counts, size = 2 * counts, len(old)
        counts[old] += 1
    return most_frequent(counts, size, always).token_ids if size < len(counts) else None


def choose_head(
    head: Head, loop: TrainingLoop, held_out: list[Microbatch], deadline: float
) -> tuple[Head, dict[str, Any]]:
    """Return the best head and its figures. That is the initial one, unless the other beats it."""
    head.load_state_dict(loop.best)
    heads, step = [head], loop.best_step
    adaptation: dict[str, Any] | None = None
    if loop.initial is not None:
        heads.append(trainable_head(head.config, head.embeddings, head.output))
        heads[1].load_state_dict(loop.initial["weights"])
        heads[1].set_draft_vocab(loop.initial["draft_vocab"])
    head.set_draft_int8(True)
    score, *initial = measure(heads, held_out, deadline)
    for before in initial:
        adaptation = {"before": before.tokens_per_pass, "after": score.tokens_per_pass}
        adaptation["verdict"] = verdict(before, score)
        if adaptation["verdict"] == "none":
            head, score, step = heads[1], before, 0
    head.config = replace(head.config, acceptance=score.acceptance)
    return head, {
        "best_step": step,
        "held_out_texts": len(score.passes),
        "held_out_acceptance": score.acceptance,
        "tokens_per_pass": score.tokens_per_pass,
        "adaptation": adaptation,
    }


def data_used(shards: list[Shard], sources: tuple[str, ...]) -> dict[str, int | None] | None:
    """Count the records that are in the corpus, and all records, if that is quick."""
    records = [shard.records() for shard in shards]
    if NO_RECORD in (used := torch.cat(records).unique()):
        return None
    held = torch.cat([r[shard.first_held_out :] for r, shard in zip(records, shards, strict=True)])
    return {"used": len(used), "held_out": len(held.unique()), "records": _count(sources)}


def _count(sources: tuple[str, ...]) -> int | None:
    count, deadline = 0, time.monotonic() + _COUNTING_SECONDS
    if all(map(is_local_file, sources)):
        with suppress(OSError, ValueError):  # A fault beyond what was used is no fault of the run.
            for _ in read_data(sources):
                if time.monotonic() > deadline:
                    return None
                count += 1
            return count
    return None


def save(head: Head, record: dict[str, Any], invocation: Invocation, folder: RunFolder) -> None:
    for parameter in head.parameters():
        parameter.data = parameter.data.to(SAVED_DTYPE)
    with folder.publishing() as staged:
        head.save_pretrained(staged)
        (staged / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
        card = model_card(head, record, invocation)
        (staged / CARD_FILE).write_text(card, encoding="utf-8", errors="backslashreplace")
