"""How often a head's drafts are right on text that it doesn't train on."""

import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from mtp.checkpoint.layout import empty_head
from mtp.head.module import Head
from mtp.train.corpus import Rows
from mtp.train.loss import count_right_drafts

QUICK_PIECES = 4


def tokens_per_pass(acceptance: list[float]) -> float:
    return 1.0 + sum(accumulate(acceptance, mul))


def acceptance(head: Head, pieces: list[Rows], deadline: float) -> list[float]:
    """Return how often each draft is right, given that the earlier ones were.

    After the first, it leaves out the pieces for which there is no time.
    """
    counts, started = [], time.monotonic()
    for rows in pieces:
        counts.append(count_right_drafts(head, rows))
        now = time.monotonic()
        if now + (now - started) / len(counts) > deadline:
            break
    return _shares(counts)


def quick_acceptance(head: Head, pieces: list[Rows], frequent: Tensor) -> list[float]:
    """Estimate `acceptance` from a few pieces, choosing among their tokens and `frequent` ones."""
    pieces = pieces[:QUICK_PIECES]
    ids = torch.cat([frequent, *(rows.tokens.flatten() for rows in pieces)]).unique()
    narrow = empty_head(replace(head.config, vocab_size=len(ids)))
    narrow.load_state_dict(head.state_dict(), assign=True)
    narrow.embeddings, narrow.output = head.embeddings[ids], head.output[ids]
    renumbered = (replace(rows, tokens=torch.searchsorted(ids, rows.tokens)) for rows in pieces)
    return _shares(count_right_drafts(narrow, rows) for rows in renumbered)


def _shares(counts: Iterable[tuple[Tensor, Tensor]]) -> list[float]:
    tried, right = (torch.stack(column).sum(0) for column in zip(*counts, strict=True))
    return [round(share, 4) for share in (right / tried.clamp(min=1)).tolist()]
