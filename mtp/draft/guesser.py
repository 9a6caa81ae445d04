"""The head's guesses at the nodes of one round's trees."""

import math
import warnings
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mtp.block.graphs import Capture
from mtp.draft.calibration import Guesses
from mtp.draft.levels import Entries, Levels, Picking, search
from mtp.draft.lookup import Lookup
from mtp.draft.step import Step, graphs_for

Branch = tuple[int, ...]  # the drafts from a tree's root to a node


class History(Protocol):
    """What drafting needs to know of one row."""

    lookup: Lookup | None
    states: list[Tensor]  # The base's. The last gave the newest token, and so on backwards.
    states_in_head: int  # how many of them the head holds, each with the right token
    filler: int | None  # the only token that can follow, once the row has ended

    @property
    def ahead(self) -> list[int]:
        """The tokens that the row assumes beyond what `lookup` holds."""

    def last_tokens(self, count: int) -> list[int]: ...


class Guesser:
    """Follows one batch. With graphs it guesses a whole beam at once, and otherwise on demand."""

    def __init__(self, step: Step, capture: Capture | None) -> None:
        self._step, self._graphs = step, graphs_for(step, capture)
        self._warned = False
        self.forget()

    @property
    def guesses_at_once(self) -> bool:
        return self._graphs is not None

    def forget(self) -> None:
        """Start a new round."""
        self.known: dict[tuple[int, Branch], Guesses] = {}  # by row and node
        self._levels: Levels | None = None
        self._deepest: dict[tuple[int, Branch], int] = {}  # their places in their level

    def can_guess(self, row: int, branch: Branch) -> bool:
        """Say whether `descend` can reach a node: the head must have its parent's state."""
        return bool(branch) and (row, branch[:-1]) in self._deepest

    def start(self, rows: Sequence[History], picking: Picking, depth: int, width: int) -> None:
        """Guess at the roots. With graphs, go on to `depth` depths of up to `width` nodes."""
        entries = self._unread_entries(rows)
        self._longest = max(len(row.states) for row in rows) + depth * width
        self._step.reserve(self._longest)
        if self._graphs is not None:
            beam = search(self._step, self._graphs, entries, picking, depth, width)
            self._read_beam(torch.cat([beam[0], beam[1].double(), beam[2][..., None]], 2).tolist())
            return
        device = self._step.cache.entries.device
        self._levels = Levels(self._step, Entries(*(t.to(device) for t in entries)), picking)
        branches: list[Branch] = [()] * len(rows)
        for _, tokens, probabilities in (*self._levels.early, self._levels.picks):
            self._deepest = dict.fromkeys(enumerate(branches), 0)
            best = self._read_level(tokens, probabilities)
            branches = [
                (*branch, nodes[0][0]) for branch, nodes in zip(branches, best, strict=True)
            ]

    def descend(self, branches: Sequence[Sequence[Branch]]) -> None:
        """Guess at each row's nodes of one depth, which `can_guess` must allow."""
        assert self._levels is not None
        width = max(map(len, branches))
        self._longest += width
        self._step.reserve(self._longest)
        table = [
            [(branch[-1], self._deepest[row, branch[:-1]]) for branch in some]
            + [(0, 0)] * (width - len(some))
            for row, some in enumerate(branches)
        ]
        self._levels.descend(*torch.tensor(table, device=self._step.cache.entries.device).unbind(2))
        self._deepest = {
            (row, branch): place
            for row, some in enumerate(branches)
            for place, branch in enumerate(some)
        }
        self._read_level(*self._levels.picks[1:])

    def _read_level(self, tokens: Tensor, probabilities: Tensor) -> list[list[list[int]]]:
        ids, chances = tokens.tolist(), probabilities.tolist()
        for (row, branch), place in self._deepest.items():
            self._note(row, branch, ids[row][place], chances[row][place])
        return ids

    def _read_beam(self, table: list[list[list[float]]]) -> None:
        for row, nodes in enumerate(table):
            picked: list[Branch] = []
            for *values, origin in nodes:
                branch, k = picked[int(origin)] if picked else (), len(values) // 2
                tokens = list(map(int, values[:k]))
                picked += [(*branch, token) for token in tokens]
                self._note(row, branch, tokens, values[k:])

    def _note(self, row: int, branch: Branch, tokens: list[int], chances: list[float]) -> None:
        is_finite = math.isfinite(chances[0])
        self.known[row, branch] = list(zip(tokens, chances, strict=True)) if is_finite else ()
        if not (is_finite or self._warned):
            self._warned = True
            warnings.warn(
                "The head's logits are not finite, so its drafts are skipped. The text is "
                "unaffected. If the model is in float16, load it in bfloat16.",
                stacklevel=1,
            )

    def _unread_entries(self, rows: Sequence[History]) -> Entries:
        """Collect what the rows have gained since the head last ran."""
        tokens, states, positions = [], [], []
        for row in rows:
            # A row with nothing new drafts from its newest entry again. In further layers the
            # newest entries held drafts in place of tokens, which are known by now.
            count = len(row.states)
            first = max(min(row.states_in_head - self._step.layers + 1, count - 1), 0)
            # A row that has ended needs no drafts. It must leave no gap in its cache all the same.
            end = count if row.filler is None else first + 1
            tokens.append(row.last_tokens(count - first)[: end - first])
            states.append(torch.stack(row.states[first:end]))
            positions.append(list(range(first, end)))
            row.states_in_head = end
        width = max(map(len, tokens))
        hidden = (
            pad_sequence(states, True, padding_side="left") if len(rows) > 1 else states[0][None]
        )
        return Entries(
            torch.tensor([[0] * (width - len(ids)) + ids for ids in tokens]),
            hidden,
            torch.tensor([[-1] * (width - len(places)) + places for places in positions]),
        )
