"""The head's guesses at the nodes of one round's trees."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mtp.block.graphs import Capture
from mtp.block.saved import SavedCache
from mtp.draft.calibration import Guesses
from mtp.draft.step import DraftSampling, Entries, Levels, Step, graphs_for, search

Branch = tuple[int, ...]  # the drafts from a tree's root to a node


class History(Protocol):
    """What the head needs to know of a sequence."""

    tokens: list[int]
    states: list[Tensor]  # The base's. The last gave the newest token, and so on backwards.
    states_in_head: int  # how many of them the head holds, each with the right token


class HeadProposer:
    """Has a row for each sequence. With graphs it guesses a whole beam at once, else on demand."""

    def __init__(self, step: Step, capture: Capture | None, key: Hashable = None) -> None:
        """A later call with the same `key` can use its graphs again."""
        self._step, self._graphs, self.key = step, graphs_for(step, capture), key
        self._warned = False
        self.forget()

    @torch.inference_mode()
    def save(self, row: int, length: int, prefix: SavedCache | None) -> SavedCache:
        """`prefix` is what the row was restored from."""
        # The newest entries of that were written again.
        settled = prefix and prefix.cut(max(prefix.length - self._step.layers, 0))
        return SavedCache.of(self._step.entries(row), length, settled)

    @torch.inference_mode()
    def restore(self, row: int, saved: SavedCache) -> None:
        self._step.reserve(saved.length, row + 1)
        saved.copy_to(self._step.entries(row))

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

    def start(
        self, rows: Mapping[int, History], sampling: DraftSampling, depth: int, width: int
    ) -> None:
        """Guess at those rows' roots. With graphs, go on to `depth` depths of `width` nodes."""
        self._longest = max(len(row.states) for row in rows.values()) + depth * width
        self._step.reserve(self._longest, max(rows) + 1)
        self.batch = self._step.cache.rows if self._graphs else max(rows) + 1
        entries = self._unread_entries(rows)
        if self._graphs is not None:
            beam = search(self._step, self._graphs, entries, sampling, depth, width)
            table = torch.cat([beam[0], beam[1].double(), beam[2][..., None]], 2).tolist()
            for row in rows:
                self._read_beam(row, table[row])
            return
        device = self._step.cache.entries.device
        self._levels = Levels(self._step, Entries(*(t.to(device) for t in entries)), sampling)
        branches: dict[int, Branch] = dict.fromkeys(rows, ())
        for _, tokens, probabilities in (*self._levels.early, self._levels.picks):
            self._deepest = dict.fromkeys(branches.items(), 0)
            best = self._read_level(tokens, probabilities)
            branches = {row: (*branch, best[row][0][0]) for row, branch in branches.items()}

    def descend(self, nodes: Sequence[tuple[int, Branch]]) -> None:
        """Guess at some rows' nodes of one depth, which `can_guess` must allow."""
        branches: list[list[Branch]] = [[] for _ in range(self.batch)]
        for row, branch in nodes:
            branches[row].append(branch)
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

    def _read_beam(self, row: int, nodes: list[list[float]]) -> None:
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

    def _unread_entries(self, rows: Mapping[int, History]) -> Entries:
        """Collect what the rows have gained since the head last ran for them."""
        firsts = {}
        for number, row in rows.items():
            # A row with nothing new drafts from its newest entry again. In further layers the
            # newest entries held drafts in place of tokens, which are known by now.
            first = min(row.states_in_head - self._step.layers + 1, len(row.states) - 1)
            firsts[number], row.states_in_head = max(first, 0), len(row.states)
        states = {n: torch.stack(row.states[firsts[n] :]) for n, row in rows.items()}
        like = max(states.values(), key=len)
        hidden = like[None] if self.batch == 1 else like.new_zeros(self.batch, *like.shape)
        table = np.zeros((2, self.batch, len(like)), np.int64)
        table[1] = -1
        for n, row in rows.items():
            count = len(states[n])
            table[:, n, -count:] = row.tokens[-count:], range(firsts[n], len(row.states))
            if self.batch > 1:
                hidden[n, -count:] = states[n]
        return Entries(torch.from_numpy(table[0]), hidden, torch.from_numpy(table[1]))
