"""A transformers batch on the engine: its texts gain their tokens together, as in plain decoding.

Its sequences accept different numbers of drafts. One that has logits to spare runs on from a
forecast of its tokens, and goes back if the texts then choose otherwise.
"""

from collections import abc
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor

from mtp.draft.constraint import Constraint
from mtp.draft.proposer import Branch
from mtp.draft.tree import Node
from mtp.engine.request import Request, count_token
from mtp.engine.sequence import Sequence
from mtp.engine.stats import Stats
from mtp.generation.forecast import Forecaster, Question
from mtp.generation.texts import Texts
from mtp.target.prompts import PromptBatch

_MAX_LEAD = 16  # A row holds logits over the whole vocabulary for each token of its lead.
_LEAD_THAT_HALVES_WEIGHT = 3
_MEMORY = 0.97


class _Choice(NamedTuple):
    """One that the texts have yet to make for a row."""

    logits: Tensor
    node: Node  # that gave them
    token: int  # as it is forecast


class _Padding(NamedTuple):
    """The constraint on a row that has ended."""

    token: int

    def mask(self, tokens: abc.Sequence[int], scores: Tensor) -> Tensor:
        return scores

    def allowed(self, tokens: abc.Sequence[int], candidates: abc.Sequence[int]) -> list[bool]:
        return [candidate == self.token for candidate in candidates]

    def forced(self, tokens: abc.Sequence[int]) -> int:
        return self.token


class _Row:
    """Guides one sequence's drafts, and holds the choices by which that leads its text."""

    needs_logits = True

    def __init__(self, texts: Texts, number: int, temperature: float) -> None:
        self._texts, self.number, self.temperature, self.weight = texts, number, temperature, 1.0
        self.constraint: Constraint | None = texts.constraint()
        self.padding: int | None = None  # once it has ended
        self.lead: list[_Choice] = []

    @property
    def revocable(self) -> int:
        return len(self.lead)

    @property
    def ahead(self) -> list[int]:
        return [choice.token for choice in self.lead]

    @property
    def tokens(self) -> list[int]:
        return self._texts.ids[self.number, self._texts.prompt_length :].tolist() + self.ahead

    def noise(self, depth: int) -> Tensor:
        return self._texts.noise.at(len(self.lead) + depth)[self.number]

    def question(self, branches: list[Branch], logits: Tensor) -> Question:
        return Question(self.number, self.ahead, branches, logits, self.constraint)


class LockStep(Request):
    def __init__(
        self,
        prompt: PromptBatch,
        texts: Texts,
        stats: Stats,
        fills_cache: bool,
        states: Tensor | None,
    ) -> None:
        """`states` [batch, seq, H] are the base's, for the last of the cached tokens."""
        super().__init__(prompt, ())
        self.stats, self.fills_cache, self._states = stats, fills_cache, states
        self._texts, self._start, self._forecaster = texts, texts.ids.shape[1], Forecaster(texts)
        temperature = self._forecaster.temperature
        self._rows = [_Row(texts, number, temperature) for number in range(len(texts.ids))]
        self._accuracy = 1.0  # of the forecasts, lately
        self.news: list[list[int]] = []  # the tokens [count, batch] that the last pass gave
        # The logits of a row that has ended can be skipped only if nobody can see them.
        self._drops_rows = (
            all(type(p).__module__ == LogitsProcessor.__module__ for p in texts.processors)
            and not fills_cache
            and (texts.scores, texts.logits) == (None, None)
        )
        is_argmax = self._forecaster.is_argmax and self._rows[0].constraint is None
        # On a GPU, forecasting at every node spares a wait at each one that is reached.
        is_worth_it = len(self._rows) > 1 and texts.device.type != "cpu"
        self._forecasts_trees = not is_argmax and (texts.is_foreseeable or is_worth_it)
        self._is_predicted = is_argmax or self._forecasts_trees

    @property
    def room(self) -> int:
        return self._texts.room

    @property
    def gained(self) -> int:
        return self._texts.ids.shape[1] - self._start

    @property
    def is_open(self) -> bool:
        return self.error is None and self._texts.is_open

    def start(self, vocabulary: int) -> None:
        self._make_sequences(self._texts.ids, self._rows, vocabulary)
        self._pairs = list(zip(self._rows, self.sequences, strict=True))
        if self._states is not None:
            for sequence, states in zip(self.sequences, self._states, strict=True):
                sequence.states = list(states.unbind())

    def max_depths(self, limits: dict[int, int]) -> dict[int, int]:
        depths, texts = {}, self._texts
        for number, limit in limits.items() if self.gained else ():
            row = self._rows[number]
            # Past its context a base may fail, where plain decoding would have ended first.
            depth = min(texts.room - len(row.lead) - 1, limit)
            seems_ended = row.padding is None and not texts.end_tokens.isdisjoint(row.ahead)
            if not row.lead or (depth >= 0 and len(row.lead) < _MAX_LEAD and not seems_ended):
                depths[number] = max(depth, 0)
        # A batch ends when its slowest row does, so a row counts for less the further it leads.
        # And one wrong forecast makes the whole batch wait for another pass.
        weights = {n: 0.5 ** (len(self._rows[n].lead) / _LEAD_THAT_HALVES_WEIGHT) for n in depths}
        total, usable = sum(weights.values()), self._accuracy ** (len(limits) - 1)
        for number, weight in weights.items():
            self._rows[number].weight = usable * len(weights) * weight / total
        return depths

    def predict(self, indices: list[int]) -> Tensor:
        pairs = [self._pairs[index] for index in indices]
        self._texts.noise.expect(len(self._rows), pairs[0][1].output.logits.shape[1])
        if not self._forecasts_trees:
            return super().predict(indices)
        return self._forecaster.forecast(
            [row.question([node.branch for node in s.tree], s.output.logits) for row, s in pairs]
        )

    def accept(self) -> None:
        texts = self._texts
        self.stats.passes += sum(not texts.has_ended[r.number] for r, s in self._pairs if s.node)
        while texts.is_open and all(
            row.lead or s.node for row, s in self._pairs if self._needs(row)
        ):
            self._choose_together()
        if texts.is_open:
            self._run_ahead()
            return
        for row, sequence in self._pairs:
            if row.lead:
                sequence.rewind(len(row.lead), sequence.tokens[-len(row.lead) - 1])

    def _needs(self, row: _Row) -> bool:
        return row.padding is None or not self._drops_rows

    def _choose_together(self) -> None:
        texts, had_ended = self._texts, self._texts.has_ended
        known = [row.lead[0] if row.lead else _choice_at(s) for row, s in self._pairs]
        # A dropped row is given another's logits, as its token is padding anyway.
        spare = next(filter(None, known))
        choices = [choice or spare for choice in known]
        if texts.is_foreseeable:
            tokens = texts.append([choice.token for choice in choices])
        else:
            tokens = texts.append(texts.choose([choice.logits for choice in choices]))
        self.news.append(tokens)
        for (row, sequence), choice, token in zip(self._pairs, choices, tokens, strict=True):
            if not had_ended[row.number]:
                count_token(self.stats, choice.node, token)
            if row.lead:
                self._confirm(row, sequence, token)
            elif sequence.node:
                sequence.append(token)
            if texts.has_ended[row.number] and texts.pad is not None:
                row.padding, row.constraint = texts.pad, _Padding(texts.pad)
            if not self._needs(row):
                row.lead, sequence.node, sequence.is_decoding = [], None, False

    def _confirm(self, row: _Row, sequence: Sequence, token: int) -> None:
        was_right = row.lead.pop(0).token == token
        if row.padding is None:
            self._accuracy += (1 - _MEMORY) * (was_right - self._accuracy)
        if not was_right:
            sequence.rewind(len(row.lead), token)
            row.lead = []

    def _run_ahead(self) -> None:
        """Follow each tree for as long as the forecasts do."""
        while pairs := [(row, sequence) for row, sequence in self._pairs if sequence.node]:
            if self._is_predicted:
                tokens = [sequence.predicted for _, sequence in pairs]
            else:
                questions = [row.question([()], sequence.logits[None]) for row, sequence in pairs]
                tokens = self._forecaster.forecast(questions).tolist()
            for (row, sequence), forecast in zip(pairs, tokens, strict=True):
                assert sequence.node is not None
                token = forecast if row.padding is None else row.padding
                # The next pass overwrites them.
                logits = torch.empty(0) if self._texts.is_foreseeable else sequence.logits.clone()
                row.lead.append(_Choice(logits, sequence.node, token))
                sequence.append(token)


def _choice_at(sequence: Sequence) -> _Choice | None:
    node = sequence.node
    return _Choice(sequence.logits, node, sequence.predicted) if node else None
