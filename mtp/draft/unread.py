"""Collecting what the rows have gained since a head last ran for them.

What is collected counts as `observed`.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from mtp.draft.proposer import Text
from mtp.draft.step import MAX_GRAPHED_ENTRIES, Entries

_PIECE = 1024  # entries, with padding


def older_entries(rows: Mapping[int, Text], batch: int) -> Iterator[Entries]:
    """Yield the starts of long prompts in pieces, until the rest is small when padded to `batch`.

    A head need only store them. At once, they would take hundreds of megabytes.
    """
    most = max(_PIECE // batch, MAX_GRAPHED_ENTRIES)
    while long := {n: row for n, row in rows.items() if len(row.states) - row.observed > most}:
        width = max(_PIECE // (max(long) + 1), most)
        spans = {n: range(row.observed, len(row.states) - 1)[:width] for n, row in long.items()}
        yield _take(rows, spans, max(long) + 1)


def unread_entries(rows: Mapping[int, Text], batch: int, layers: int = 1) -> Entries:
    """Return every entry that the head lacks, and at least each row's newest."""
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
        table[:, n, -count:] = row.tokens[end - count : end], span
        row.observed = span.stop
        if batch > 1:
            hidden[n, -count:] = states[n]
    return Entries(torch.from_numpy(table[0]), hidden, torch.from_numpy(table[1]))
