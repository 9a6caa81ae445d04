"""Collecting what the rows have gained since a head last ran for them."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from mtp.draft.proposer import Text
from mtp.draft.step import MAX_GRAPHED_ENTRIES, Entries

_PIECE = 1024  # entries, with padding


def older_entries(rows: Mapping[int, Text]) -> Iterator[Entries]:
    """Yield the starts of long prompts in pieces, which a head need only store.

    Padded to the longest at once, a batch of them would take hundreds of megabytes.
    """
    width = max(_PIECE // (max(rows) + 1), MAX_GRAPHED_ENTRIES)
    while spans := {
        number: range(row.observed, row.observed + width)
        for number, row in rows.items()
        if row.observed + width < len(row.states)
    }:
        yield _take(rows, spans, max(spans) + 1)


def unread_entries(rows: Mapping[int, Text], batch: int, layers: int = 1) -> Entries:
    """Return all the rest."""
    spans = {}
    for number, row in rows.items():
        # A row with nothing new drafts from its newest entry again. In further layers the
        # newest entries held drafts in place of tokens, which are known by now.
        first = min(row.observed - layers + 1, len(row.states) - 1)
        spans[number] = range(max(first, 0), len(row.states))
    return _take(rows, spans, batch)


def _take(rows: Mapping[int, Text], spans: Mapping[int, range], batch: int) -> Entries:
    states = {n: torch.stack(rows[n].states[span.start : span.stop]) for n, span in spans.items()}
    like = max(states.values(), key=len)
    hidden = like[None] if batch == 1 else like.new_zeros(batch, *like.shape)
    table = np.zeros((2, batch, len(like)), np.int64)
    table[1] = -1
    for n, span in spans.items():
        row, count = rows[n], len(span)
        end = span.stop + len(row.tokens) - len(row.states)  # The states may begin later.
        table[:, n, -count:], row.observed = (row.tokens[end - count : end], span), span.stop
        if batch > 1:
            hidden[n, -count:] = states[n]
    return Entries(torch.from_numpy(table[0]), hidden, torch.from_numpy(table[1]))
