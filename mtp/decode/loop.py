"""The loop: draft, check in one pass of the base, keep what the base would have written."""

from collections.abc import Iterator
from dataclasses import dataclass

from transformers import LogitsProcessor, PreTrainedModel

from mtp.decode.batch import Batch
from mtp.decode.experience import borrowed_drafter, experience_of
from mtp.decode.forecast import Forecaster
from mtp.decode.lookup import Lookup
from mtp.decode.prompt import Prompt
from mtp.decode.proposer import Plan, Proposer
from mtp.decode.row import Row
from mtp.decode.stats import Stats, count_draft, timing
from mtp.decode.text import Text
from mtp.head.module import Head

_MAX_LEAD = 16  # A row holds logits over the whole vocabulary for each token of its lead.


@dataclass(frozen=True)
class Drafting:
    head: Head
    depth: int | None  # None: whatever pays
    lookup: bool


class Loop:
    """Completes `text`, whose rows gain their tokens together, as in plain decoding.

    Rows accept different numbers of drafts. One that has logits to spare runs on from a forecast
    of its tokens, and goes back if the text then chooses otherwise.
    """

    def __init__(
        self,
        base: PreTrainedModel,
        drafting: Drafting,
        prompt: Prompt,
        text: Text,
        fills_cache: bool,
        stats: Stats,
    ) -> None:
        """With `fills_cache`, the prompt's cache is left as plain decoding would leave it."""
        self._drafting, self._prompt, self._text, self._stats = drafting, prompt, text, stats
        self._fills_cache = fills_cache
        self._experience = experience = experience_of(drafting.head, base)
        self._record = experience.sampled if text.samples else experience.greedy
        self._batch = Batch(base, experience.tuner, prompt, text.room)
        length = prompt.mask.shape[1]
        self._rows = [
            Row(ids[padding - length :], Lookup() if drafting.lookup else None)
            for ids, padding in zip(text.ids.tolist(), prompt.padding, strict=True)
        ]
        self._live = list(range(len(self._rows)))  # the rows that the base still computes
        # The logits of a row that has ended can be skipped only if nobody can see them.
        is_stock = all(type(p).__module__ == LogitsProcessor.__module__ for p in text.processors)
        self._drops_rows = (
            is_stock and not fills_cache and (text.scores, text.logits) == (None,) * 2
        )
        self._forecaster = Forecaster(text, self._rows, len(drafting.head.output))

    def run(self) -> Iterator[list[list[int]]]:
        """Yield the tokens [count, batch] that the text gains from each pass."""
        text, stats, head = self._text, self._stats, self._drafting.head
        with timing(stats, "prompt"):
            results = self._batch.read_prompt()
        for row, (logits, states) in zip(self._rows, results, strict=True):
            row.add_prompt(logits, states)
        stats.passes += len(self._rows)
        start = text.ids.shape[1]
        yield self._write()
        shares_noise = text.samples and text.ids.device == head.output.device
        sampler = self._forecaster.sample_drafts if shares_noise else None
        with borrowed_drafter(head) as drafter:
            device = head.output.device
            proposer = Proposer(drafter, device, self._drafting.depth, self._record, sampler)
            while not all(text.has_ended):
                yield self._one_pass(proposer)
        if self._fills_cache and self._prompt.cache is not None:
            for row in self._rows:
                row.discard_from(0)
            self._forget_stale()
            count = self._prompt.inputs.shape[1] + text.ids.shape[1] - start - 1
            self._batch.append_to(self._prompt.cache, count)

    def _one_pass(self, proposer: Proposer) -> list[list[int]]:
        stats = self._stats
        self._forecaster.settle_rows()
        self._forget_stale()
        self._drop_ended_rows()
        control = self._experience.control(len(self._live))
        rooms = dict(zip(self._live, self._batch.context_room(), strict=True))
        plans = [
            Plan(row, self._draft_room(row, rooms[number]) if number in rooms else -1)
            for number, row in enumerate(self._rows)
        ]
        with timing(stats, "draft"):
            # One wrong forecast makes the whole text wait for another pass.
            proposer.propose(plans, control, self._forecaster.accuracy ** (len(self._live) - 1))
        before = stats.seconds["verify"]
        with timing(stats, "verify"):
            self._verify(plans)
        gained = self._write()
        depth = max(plan.depth for plan in plans)
        control.record_pass(depth, stats.seconds["verify"] - before, len(gained))
        return gained

    def _draft_room(self, row: Row, context_room: int) -> int:
        """Return the most drafts that the row may have, or -1 if it must wait for the text."""
        lead = len(row.pending)
        # Past its context a base may fail, where plain decoding would have ended first.
        room = min(self._text.room - lead, context_room) - 1
        if not lead:
            return max(room, 0)
        seems_ended = row.filler is None and not self._text.end_tokens.isdisjoint(row.ahead)
        return -1 if seems_ended or lead >= _MAX_LEAD else max(room, -1)

    def _verify(self, plans: list[Plan]) -> None:
        live = [plans[number] for number in self._live]
        fed = [[] if plan.room < 0 else plan.row.last_tokens(1) + plan.drafts for plan in live]
        logits, states = self._batch.extend(fed)
        for index, (number, plan) in enumerate(zip(self._live, live, strict=True)):
            if plan.room >= 0:
                plan.row.add_pass(logits[index], states[index], plan.weighed, plan.depth)
                self._stats.passes += not self._text.has_ended[number]

    def _write(self) -> list[list[int]]:
        """Choose tokens for as long as every row has logits for them."""
        text, rows, gained = self._text, self._rows, []
        while not all(text.has_ended) and all(row.pending for row in rows if self._is_needed(row)):
            had_ended = text.has_ended
            # A dropped row is given another's logits, as its token is padding anyway.
            spare = next(row.pending for row in rows if row.pending)
            tokens = text.append([(row.pending or spare)[0].logits for row in rows])
            self._forecaster.observe(tokens)
            for number, (row, token) in enumerate(zip(rows, tokens, strict=True)):
                if not had_ended[number]:
                    self._learn(row, token)
                if row.pending:
                    row.confirm(token)
                if text.has_ended[number]:
                    row.filler = text.pad
            gained.append(tokens)
        return gained

    def _learn(self, row: Row, token: int) -> None:
        entry = row.pending[0]
        self._stats.new_tokens += 1
        for candidate in entry.candidates:
            self._record.record(candidate, token)
        if entry.was_drafted:
            draft = entry.candidates[0]
            count_draft(self._stats, entry.position, draft.kind[0], draft.token == token)

    def _is_needed(self, row: Row) -> bool:
        return row.filler is None or not self._drops_rows

    def _forget_stale(self) -> None:
        live = [self._rows[number] for number in self._live]
        self._batch.forget([row.stale for row in live])
        for row in live:
            row.stale = 0

    def _drop_ended_rows(self) -> None:
        kept = [i for i, number in enumerate(self._live) if self._is_needed(self._rows[number])]
        if len(kept) < len(self._live):
            self._batch.keep(kept)
            self._live = [self._live[index] for index in kept]
