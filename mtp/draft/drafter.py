"""Drafting chains for a decoding loop of the caller's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mtp.block.host import on_host
from mtp.draft.head import MtpDraft
from mtp.draft.model import DraftSampling
from mtp.draft.step import Entries, drafting_mode
from mtp.draft.stepwise import StepProposer
from mtp.head.module import Head


@dataclass(frozen=True)
class Draft:
    tokens: Tensor  # [batch, k]
    confidence: Tensor  # [batch, k]: the head's probability for each, to steer depth with
    probs: Tensor | None = None  # None: the drafts are argmaxes, so verify them with q = 1


class _Rows:
    """What a drafter knows of its texts."""

    def __init__(self, proposer: StepProposer, batch: int) -> None:
        self.proposer, self.step = proposer, proposer.step
        self.lengths = self.step.cache.entries.new_zeros(batch, 1, dtype=torch.long)
        self.longest = 0  # A bound that the host knows without asking the device.
        self.newest: Entries | None = None


class Drafter:
    """Drafts tokens for a batch of growing texts. Threads may share a head, but not a drafter.

    It uses the head as it was when the drafter was made.
    """

    @on_host()
    def __init__(self, head: Head) -> None:
        if not isinstance(head, Head):
            raise TypeError(
                f"Drafter takes an MTP head, got {type(head).__name__}; give other kinds to "
                "mtp.enable or mtp.generate"
            )
        self._head, self._model = head, MtpDraft(head)
        self._rows: _Rows | None = None

    @on_host()
    def propose(
        self, next_token_ids: Tensor, base_hidden: Tensor, k: int, mask: Tensor | None = None
    ) -> Draft:
        """Forget the last drafts, append newly verified entries, and draft `k` tokens, or 0.

        Entry `i` of `next_token_ids` [batch, seq] and `base_hidden` [batch, seq, H] is token
        `t[i+1]` and the model's state `h[i]`. `mask` [batch, seq] selects the entries to append;
        by default, all. The draft's `tokens` and `confidence` are [batch, k]. On a GPU, a call
        with up to 16 entries for each row replays a CUDA graph.
        """
        if type(k) is not int or k < 0:
            raise ValueError(f"k must be an integer, 0 or more, got {k!r}")
        if next_token_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"next_token_ids must be integers, got {next_token_ids.dtype}")
        with drafting_mode(base_hidden.device):
            rows, entries = self._append(next_token_ids, base_hidden, k, mask)
            beam = rows.proposer.beam(entries, DraftSampling(1), max(k, 1), 1)
        return Draft(beam.tokens[:, :k, 0].clone(), beam.probabilities[:, :k, 0].clone())

    @on_host()
    def reset(self, rows: Sequence[int] | Tensor | None = None) -> None:
        """Empty the given rows for new texts. With `None`, the batch size may change too."""
        state = self._rows
        if state is None:
            return
        chosen = torch.arange(len(state.lengths))
        if rows is None:
            state.longest, state.newest = 0, None
        else:
            try:
                chosen = chosen[rows.cpu() if torch.is_tensor(rows) else list(rows)]
            except IndexError as error:
                raise ValueError(f"rows must be from 0 to {len(chosen) - 1}") from error
        with torch.inference_mode():
            state.lengths[chosen] = 0
            if state.newest is not None:
                state.newest.positions[chosen] = -1

    def _append(
        self, tokens: Tensor, hidden: Tensor, k: int, mask: Tensor | None
    ) -> tuple[_Rows, Entries]:
        """Give the new entries their positions, and return all the entries to compute."""
        self._head.check_entries(hidden, next_token_ids=tokens, mask=mask)
        batch, count = tokens.shape
        if tokens.is_cpu:  # On a GPU, looking would be a synchronisation.
            _check_ids(tokens if mask is None else tokens[mask.bool()], len(self._head.embeddings))
        rows = self._rows_for(batch, count)
        self._reserve(rows, count + k)
        if mask is None:
            positions = rows.lengths + torch.arange(count, device=tokens.device)
            rows.lengths += count
        else:
            selected = mask.bool()
            positions = (rows.lengths + selected.cumsum(1) - 1).where(selected, -1)
            rows.lengths += selected.sum(1, keepdim=True)
        rows.longest += count

        # A row with nothing new drafts from its newest entry again. In further layers the newest
        # entries held drafts in place of tokens, and are computed again now that those are known.
        entries = Entries(tokens.long(), hidden, positions)
        layers = len(self._head.layers)
        if rows.newest is not None and (mask is not None or layers > 1 or count == 0):
            entries = _join(rows.newest, entries)
        if mask is not None:
            entries = _pad_on_the_left(entries)
        kept = max(1, layers - 1)
        rows.newest = Entries(*(values[:, -kept:].clone() for values in entries))
        return rows, entries

    def _rows_for(self, batch: int, count: int) -> _Rows:
        rows = self._rows
        is_fresh = rows is None or rows.newest is None
        if batch == 0 or (is_fresh and count == 0):
            raise ValueError("there is nothing to draft from; pass at least one entry")
        if rows is None or batch != len(rows.lengths):
            if rows is not None and not is_fresh:
                raise ValueError(
                    f"this drafter holds {len(rows.lengths)} rows and was given {batch}; "
                    "call reset() before changing the batch size"
                )
            rows = self._rows = _Rows(self._model.proposer(batch, True, None), batch)
        return rows

    def _reserve(self, rows: _Rows, more: int) -> None:
        if rows.longest + more > rows.step.cache.capacity:
            rows.longest = int(rows.lengths.max()) if rows.longest else 0
            rows.step.reserve(rows.longest + more)


def _check_ids(tokens: Tensor, limit: int) -> None:
    if not all(0 <= token < limit for token in tokens.flatten().tolist()):
        raise ValueError(f"next_token_ids must be from 0 to {limit - 1}; use the model's tokenizer")


def _join(first: Entries, second: Entries) -> Entries:
    return Entries(*(torch.cat(pair, 1) for pair in zip(first, second, strict=True)))


def _pad_on_the_left(entries: Entries) -> Entries:
    """Put each row's newest entry last, and clear the padding, which may hold anything."""
    positions, order = entries.positions.sort(dim=1, stable=True)
    row = torch.arange(len(order), device=order.device)[:, None]
    padding = positions < 0
    tokens = entries.tokens[row, order].masked_fill(padding, 0)
    return Entries(tokens, entries.hidden[row, order].masked_fill(padding[..., None], 0), positions)
