"""The rounds of one call: draft, verify in one pass, accept what the base would have written."""

import math
import time
from collections.abc import Iterator
from itertools import islice

import torch
from transformers import LogitsProcessor

from mtp.draft.budget import Budget
from mtp.draft.drafter import drafting_mode
from mtp.draft.guesser import Guesser
from mtp.draft.levels import Picking
from mtp.draft.tree import GUESSES, Node, Shape, TreeBuilder
from mtp.engine.experience import Experience
from mtp.engine.forecast import Forecaster
from mtp.engine.request import Request
from mtp.engine.row import Row
from mtp.engine.sequences import best_tokens
from mtp.engine.stats import count_draft, timing
from mtp.target.interface import Target, Tree

_MAX_LEAD = 16  # A row holds logits over the whole vocabulary for each token of its lead.


class Rounds:
    """Completes sequences whose rows gain their tokens together, as in plain decoding.

    Rows accept different numbers of drafts. One that has logits to spare runs on from a forecast
    of its tokens, and goes back if the sequences then choose otherwise.
    """

    def __init__(
        self,
        request: Request,
        rows: list[Row],
        target: Target,
        guesser: Guesser | None,
        experience: Experience,
        is_accelerated: bool,
    ) -> None:
        self._request, self._target, self._guesser = request, target, guesser
        self._experience, self._is_accelerated = experience, is_accelerated
        self._sequences = sequences = request.sequences
        self._stats, self._rows = request.stats, rows
        self._calibration = experience.sampled if sequences.samples else experience.greedy
        # The logits of a row that has ended can be skipped only if nobody can see them.
        self._drops_rows = (
            all(type(p).__module__ == LogitsProcessor.__module__ for p in sequences.processors)
            and not request.fills_cache
            and (sequences.scores, sequences.logits) == (None, None)
        )

    def run(self) -> Iterator[list[list[int]]]:
        """Yield the tokens [count, batch] that the sequences gain from each pass."""
        sequences, prompt = self._sequences, self._request.prompt
        start = sequences.ids.shape[1]
        with timing(self._stats, "prompt"):
            self._read_prompt()
        yield self._accept()
        while sequences.is_open:
            yield self._round()
        if self._request.fills_cache and prompt.cache is not None:
            for row in self._rows:
                row.finish()
            self._keep_paths()
            count = prompt.inputs.shape[1] + sequences.ids.shape[1] - start - 1
            self._target.append_to(prompt.cache, count)

    def _round(self) -> list[list[int]]:
        stats, started = self._stats, time.perf_counter()
        self._forecaster.settle_rows(self._is_accelerated)
        self._keep_paths()
        self._target.retire([n for n, row in enumerate(self._rows) if not self._is_needed(row)])
        rows = sum(map(self._is_needed, self._rows))
        budget = self._experience.budget(self._target, not self._is_accelerated, rows)

        with timing(stats, "draft"):
            trees = self._draft(budget, rows)
        before = stats.seconds["verify"]
        with timing(stats, "verify"):
            self._verify(trees)
        gained = self._accept()

        drafts = [len(tree) - 1 for tree in trees if tree]
        seconds = stats.seconds["verify"] - before, time.perf_counter() - started
        budget.record_round(drafts, *seconds, rows * len(gained))
        return gained

    def _read_prompt(self) -> None:
        readings, drafting = self._target.read_prompt(), self._request.drafting
        for row, reading in zip(self._rows, readings, strict=True):
            row.add_prompt(reading)
        self._stats.passes += self._sequences.has_ended.count(False)
        self._forecaster = Forecaster(self._sequences, self._rows, readings[0].logits.shape[1])
        self._device, picking = readings[0].logits.device, Picking(GUESSES)
        if drafting.head is not None:
            picking = self._forecaster.picking(
                drafting.head.draft_vocab, drafting.head.output.device
            )
        branches = drafting.branches and self._target.takes_trees
        shape = Shape(drafting.size, branches)
        self._builder = TreeBuilder(self._rows, shape, self._guesser, picking, self._calibration)
        self._await_pass()

    def _draft(self, budget: Budget, rows: int) -> list[list[Node]]:
        depths = list(map(self._max_depth, self._rows, self._target.max_depths()))
        with drafting_mode(self._device):
            # One wrong forecast makes the whole batch wait for another pass.
            return self._builder.build(depths, budget, self._forecaster.accuracy ** (rows - 1))

    def _max_depth(self, row: Row, limit: int) -> int:
        """Return how deep the row's tree may be, or -1 if it must sit the pass out."""
        lead, sequences = len(row.pending), self._sequences
        if not self._is_needed(row):
            return -1
        # Past its context a base may fail, where plain decoding would have ended first.
        depth = min(sequences.room - lead - 1, limit)
        if not lead:
            return max(depth, 0)
        seems_ended = row.filler is None and not sequences.end_tokens.isdisjoint(row.ahead)
        return -1 if seems_ended or lead >= _MAX_LEAD else max(depth, -1)

    def _verify(self, trees: list[list[Node]]) -> None:
        readings = self._target.verify(list(map(_flattened, self._rows, trees)))
        leads = [len(row.pending) for row in self._rows]
        for number, row in enumerate(self._rows):
            row.add_pass(trees[number], readings[number])
            self._stats.passes += bool(trees[number]) and not self._sequences.has_ended[number]
        if max(map(len, trees)) == 1:
            self._await_pass()
            return
        total = torch.cat([reading.states for reading in readings]).sum(dtype=torch.float32)
        total = total.to("cpu", non_blocking=True)  # It arrives before the tokens do.
        self._await_pass()
        if not math.isfinite(total):
            # Attention multiplies what it hides by zero, so a draft that overflows spoils them all.
            for row, lead in zip(self._rows, leads, strict=True):
                row.discard_from(lead)
            self._keep_paths()
            self._verify([[Node(tree[0].row, (), 0.0)] if tree else [] for tree in trees])

    def _await_pass(self) -> None:
        """Wait for the device once, for the best token at every node. That also times the pass."""
        rows = self._rows
        if self._sequences.is_foreseeable:
            known = self._forecaster.settle_rows(at_once=True)
            answers = iter([known[n, node] for n, row in enumerate(rows) for node in row.tree])
        else:
            answers = iter(best_tokens(torch.cat([row.reading.logits for row in rows])).tolist())
        for row in rows:
            row.recycle(list(islice(answers, len(row.tree))))

    def _accept(self) -> list[list[int]]:
        """Choose tokens for as long as every row has logits for them."""
        sequences, rows, gained = self._sequences, self._rows, []
        while sequences.is_open and all(row.pending for row in rows if self._is_needed(row)):
            had_ended = sequences.has_ended
            # A dropped row is given another's logits, as its token is padding anyway.
            spare = next(row.pending for row in rows if row.pending)
            entries = [(row.pending or spare)[0] for row in rows]
            if sequences.is_foreseeable:
                tokens = sequences.append([entry.token or 0 for entry in entries])
            else:
                tokens = sequences.append(sequences.choose([entry.logits for entry in entries]))
            self._forecaster.observe(tokens)
            for number, (row, token) in enumerate(zip(rows, tokens, strict=True)):
                if not had_ended[number]:
                    self._learn(number, row.pending[0].node, token)
                if sequences.has_ended[number]:
                    row.filler = sequences.pad
                if row.pending:
                    row.confirm(token)
            gained.append(tokens)
        return gained

    def _learn(self, number: int, node: Node, token: int) -> None:
        self._stats.new_tokens += 1
        self._calibration.learn(node.candidates, token)
        is_root = self._rows[number].tree[:1] == [node]
        guesses = self._guesser and is_root and self._guesser.known.get((number, ()))
        if guesses and not self._sequences.samples:
            self._experience.scorecard.record(guesses[0][0] == token)
        if node.children:
            judged = node.children.get(token) or next(iter(node.children.values()))
            count_draft(self._stats, len(node.branch), judged.source, token in node.children)

    def _is_needed(self, row: Row) -> bool:
        return row.filler is None or not self._drops_rows

    def _keep_paths(self) -> None:
        paths, stale = zip(*(row.close_pass() for row in self._rows), strict=True)
        self._target.keep(paths, stale)


def _flattened(row: Row, nodes: list[Node]) -> Tree:
    tokens = [node.branch[-1] if node.branch else row.last_tokens(1)[0] for node in nodes]
    return Tree(tokens, [-1 if node.parent is None else node.parent.index for node in nodes])
